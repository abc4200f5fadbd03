"""Open a quantized decoder's graphs on the reference CPU, over one copy of their weights.

ONNX Runtime keeps one packed copy of a matrix within a session, and Python cannot share that between sessions. So the
graphs that read the same matrices become the branches of one model, and an input chooses between them.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper

from inlay import resources
from inlay.backends.cpu.integer_form import UnsignedMatrix, compute_in_integers
from inlay.backends.cpu.onnx_session import GraphSession, OnnxSession, session_options
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.builder import CONTRIB_DOMAIN
from inlay.graph.values import name_of
from inlay.models import interface

# A step is hundreds of short products. Waking a sleeping thread for each would cost as much as the thread saves.
_SETTINGS = {"session.force_spinning_stop": "1"}
# A branch may not use a name of the graph around it, and one graph's output can be another's input.
_IN = "in/"
_OUT = "out/"
_CHOICE = "choice"


def open_sharing_weights(paths: Sequence[Path]) -> list[GraphSession]:
    """Open the graphs of one part of a decoder. They hold the same matrices, or some of them."""
    with resources.without_garbage_collection():
        branches = _open(paths)
    resources.release_memory()
    return branches


class _Branch:
    """One graph of a merged model."""

    def __init__(self, number: int, graph: ir.Graph) -> None:
        self.input_shapes = {name_of(value): list(value.shape or ()) for value in graph.inputs}
        self.output_names = [name_of(value) for value in graph.outputs]
        self._number = number

    def join(self, merged: OnnxSession, unread: Mapping[str, Array]) -> None:
        self._merged = merged
        self._fixed = {**unread, _CHOICE: np.array(self._number)}

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        feeds = dict(self._fixed)
        for name in self.input_shapes:
            feeds[_IN + name] = tensors[name]
        results = self._merged.run(feeds)
        return {name: results[f"{_OUT}{self._number}/{name}"] for name in self.output_names}

    def close(self) -> None:
        self._merged.close()


def _open(paths: Sequence[Path]) -> list[GraphSession]:
    matrices: dict[str, UnsignedMatrix] = {}
    branches = []
    graphs = []
    for number, path in enumerate(paths):
        try:
            model = ir.load(path)
        except Exception as error:  # Protobuf's errors and the IR's have no common base.
            raise InputError(f"{path} is not a graph: {error}", "build the bundle again") from None
        branches.append(_Branch(number, model.graph))
        is_prefill = interface.PREFILL in str(model.graph.name)
        compute_in_integers(model.graph, matrices, with_cache=not is_prefill)
        ir.external_data.load_to_model(model)  # Only vectors are left.
        for value in model.graph.inputs:
            value.name = _IN + name_of(value)
        for node in model.graph:  # The session would keep several copies of each.
            node.name = None
            node.metadata_props.clear()
        graphs.append(ir.to_proto(model.graph))

    merged = _merged(graphs, matrices)
    versions = {**model.opset_imports, CONTRIB_DOMAIN: 1}
    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    content = helper.make_model(merged, opset_imports=opsets, ir_version=model.ir_version).SerializeToString()
    options = session_options(_SETTINGS)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # Fusions would change the rounding.
    if matrices:
        given = [ort.OrtValue.ortvalue_from_numpy(matrix.codes) for matrix in matrices.values()]
        options.add_external_initializers(list(matrices), given)  # The session copies them.
    session = OnnxSession(paths[0], options, content)
    unread = {value.name: _nothing(value) for value in merged.input}
    for branch in branches:
        branch.join(session, unread)
    return list(branches)


def _merged(graphs: Sequence[onnx.GraphProto], matrices: Mapping[str, UnsignedMatrix]) -> onnx.GraphProto:
    """A graph with the inputs and outputs of them all. The one that `_CHOICE` numbers runs; the others give nothing."""
    inputs = {}
    for graph in graphs:
        for value in graph.input:
            inputs[value.name] = _of_any_shape(value, value.name)
    merged = helper.make_graph([], "merged", [], [])
    # The branches stand side by side. Nested, each would be copied once for every level around it.
    for number, graph in enumerate(graphs):
        _add_branch(merged, graph, number)
    merged.input.extend(inputs.values())
    merged.input.append(helper.make_tensor_value_info(_CHOICE, onnx.TensorProto.INT64, []))
    for name, matrix in matrices.items():
        tensor = merged.initializer.add(name=name, data_type=onnx.TensorProto.UINT8, dims=matrix.codes.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
    return merged


def _add_branch(merged: onnx.GraphProto, graph: onnx.GraphProto, number: int) -> None:
    """Add an If that runs `graph` when it is chosen, and gives empty tensors otherwise. It changes `graph`."""
    prefix = f"{_OUT}{number}/"
    own_outputs = []
    merged_outputs = []
    otherwise = helper.make_graph([], f"{prefix}not", [], [])
    for value in graph.output:
        own_outputs.append(_of_any_shape(value, value.name))
        merged_outputs.append(_of_any_shape(value, prefix + value.name))
        absent = _of_any_shape(value, f"no/{value.name}")
        empty = onnx.numpy_helper.from_array(_nothing(value))
        otherwise.node.append(helper.make_node("Constant", [], [absent.name], value=empty))
        otherwise.output.append(absent)
    for field in ("input", "output", "value_info"):
        graph.ClearField(field)
    graph.output.extend(own_outputs)

    names = [value.name for value in merged_outputs]
    merged.node.extend(
        [
            helper.make_node("Constant", [], [f"{number}/number"], value_int=number),
            helper.make_node("Equal", [_CHOICE, f"{number}/number"], [f"{number}/is_chosen"]),
            helper.make_node("If", [f"{number}/is_chosen"], names, then_branch=graph, else_branch=otherwise),
        ]
    )
    merged.output.extend(merged_outputs)


def _of_any_shape(value: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, None)


def _nothing(value: onnx.ValueInfoProto) -> Array:
    return np.empty(0, helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
