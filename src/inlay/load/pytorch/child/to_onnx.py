"""Export with PyTorch's own exporter, name the nodes after the user's layers, and hold the result to PyTorch's."""

import ast
import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from inlay.errors import InlayError, InputError
from inlay.graph.closeness import sqnr_db
from inlay.graph.cpu import CpuModel
from inlay.graph.operators import MULTIPLIES
from inlay.graph.values import made_by
from inlay.load.pytorch.messages import DATA_FILE, ONNX_FILE

TorchTensors = dict[str, torch.Tensor]
_LEAST_DB = 40.0  # An export in float32 has about 100, and one in half precision 50.
# The exporter lists here the modules that a node lies in, from the outermost, and then the node's own name.
_SCOPES = "pkg.torch.onnx.name_scopes"
_MODEL = "model"


@dataclass
class Exportable:
    name: str
    model: torch.nn.Module
    # It runs the model, from inputs by name to outputs by name.
    call: Callable[[TorchTensors], TorchTensors]
    # The first is traced, and the export is checked on all.
    examples: Sequence[TorchTensors]
    # For each input, this has a name for each of its dynamic axes.
    dynamic: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    # A module that is listed here gives its nodes this name, in place of its own.
    layer_names: Mapping[str, str] = field(default_factory=dict)
    # The checkpoint lacks these weights, and its library has filled them with random numbers.
    missing_weights: Collection[str] = ()


class _Positional(torch.nn.Module):
    """The model as the exporter wants it, with tensors by position in and out."""

    def __init__(self, source: Exportable) -> None:
        super().__init__()
        self.add_module(_MODEL, source.model)
        self.training = False
        self._call = source.call
        self._names = list(source.examples[0])

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self._names, tensors, strict=True))
        return tuple(self._call(inputs).values())


@contextlib.contextmanager
def explained(what: str, next_step: str) -> Iterator[None]:
    try:
        yield
    except (InlayError, MemoryError):
        raise
    except Exception as error:  # A model's own code can raise anything.
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        words = str(root).strip().partition("\n")[0][:300].rstrip(".")
        raise InputError(f"{what}: {type(root).__name__}: {words}.", next_step) from error


def write_onnx(source: Exportable, folder: Path) -> None:
    with torch.no_grad():
        with explained(f"{source.name} does not run in PyTorch", "check the sizes and types of its inputs"):
            expected = [source.call(_cloned(example)) for example in source.examples]
        if not expected[0]:
            raise InputError(f"{source.name} returns no tensor.", "have its forward return its results")
        with explained(f"PyTorch cannot export {source.name}", "rewrite that part so that `torch.export` takes it"):
            model = _export(source, list(expected[0]))
    _name_nodes(model.graph, source.layer_names)
    ir.save(model, folder / ONNX_FILE, external_data=DATA_FILE)
    (folder / DATA_FILE).touch()  # A model may have no weights to put there.
    _check(source, expected, folder / ONNX_FILE)


def _cloned(tensors: TorchTensors) -> TorchTensors:
    """A model may change its inputs in place, so each run gets copies."""
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _export(source: Exportable, outputs: Sequence[str]) -> ir.Model:
    example = source.examples[0]
    dynamic_axes = []
    for name in example:
        axes = source.dynamic.get(name, {})
        dynamic_axes.append(dict.fromkeys(axes, torch.export.Dim.DYNAMIC))
    arguments = tuple(_cloned(example).values())
    program = torch.export.export(_Positional(source), arguments, dynamic_shapes=(tuple(dynamic_axes),), strict=False)
    _refuse_missing_weights_in_use(source, program)
    exported = torch.onnx.export(
        program, input_names=list(example), output_names=outputs, optimize=False, verbose=False
    )
    assert exported is not None
    model: ir.Model = exported.model
    # The optimizer folds a batch norm into the layer before it, and would name the result after the norm.
    for node in model.graph:
        if node.op_type != "BatchNormalization":
            continue
        layer = made_by(node.inputs[0], *MULTIPLIES)
        if layer:
            node.metadata_props.update(layer.metadata_props)
    exported.optimize()
    model = exported.model
    for value, (name, tensor) in zip(model.graph.inputs, example.items(), strict=True):
        named = source.dynamic.get(name, {})
        value.shape = ir.Shape([named.get(axis, size) for axis, size in enumerate(tensor.shape)])
    return model


def _refuse_missing_weights_in_use(source: Exportable, program: torch.export.ExportedProgram) -> None:
    """A checkpoint may lack a weight that only training reads, or only an output that is not wanted."""
    if not source.missing_weights:
        return
    traced = copy.deepcopy(program.graph)
    traced.eliminate_dead_code()
    in_use = {node.name for node in traced.nodes if node.op == "placeholder" and node.users}
    # A module may hold one tensor under several names, of which the trace uses any.
    tensors = source.model.state_dict(keep_vars=True)
    missing = {id(tensors[name]): name for name in source.missing_weights}
    for given in program.graph_signature.input_specs:
        tensor = tensors.get(str(given.target).removeprefix(f"{_MODEL}."))
        if id(tensor) in missing and given.arg.name in in_use:
            raise InputError(f'{source.name} has no weights for "{missing[id(tensor)]}".', "save the whole model again")


def _name_nodes(graph: ir.Graph, layer_names: Mapping[str, str]) -> None:
    """Name each LAYER/Operator. The exporter's notes go, as they hold the paths of this machine's source files."""
    layers: dict[ir.Node, str] = {}
    for node in graph:
        scopes = node.metadata_props.get(_SCOPES)
        if scopes:
            layer = _innermost_module(ast.literal_eval(scopes))
            layers[node] = layer_names.get(layer, layer)
    for node in reversed(graph):  # A node that the optimizer made belongs to the layer that reads it.
        if node not in layers:
            layers[node] = _layer_of_reader(node, layers)

    seen: Counter[str] = Counter()
    for node in graph:
        name = f"{layers[node]}/{node.op_type}".lstrip("/")
        seen[name] += 1
        node.name = name
        if seen[name] > 1:
            node.name = f"{name}_{seen[name]}"

    graph.metadata_props.clear()
    for node in ir.traversal.RecursiveGraphIterator(graph):
        node.metadata_props.clear()


def _innermost_module(scopes: Sequence[object]) -> str:
    """The module's path within the user's model."""
    if len(scopes) < 2:
        return ""
    return str(scopes[-2]).removeprefix(_MODEL).removeprefix(".")


def _layer_of_reader(node: ir.Node, layers: Mapping[ir.Node, str]) -> str:
    for value in node.outputs:
        for reader in value.consumers():
            if reader in layers:
                return layers[reader]
    return ""


def _check(source: Exportable, expected: Sequence[TorchTensors], path: Path) -> None:
    model = CpuModel(ir.load(path))
    for example, results in zip(source.examples, expected, strict=True):
        actual = model.run({name: _array(tensor) for name, tensor in example.items()})
        for name, tensor in results.items():
            sqnr = sqnr_db(actual[name], _array(tensor))
            if sqnr < _LEAST_DB:
                raise InputError(
                    f'exported to ONNX, {source.name} gives another "{name}" than in PyTorch ({sqnr:.1f} dB).',
                    "make its forward depend only on its inputs, with no random numbers and no state",
                )


def _array(tensor: torch.Tensor) -> np.ndarray:
    return np.array(tensor.detach().cpu().numpy())
