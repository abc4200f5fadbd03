"""The base of a toolchain whose compiler reads ONNX with QuantizeLinear and DequantizeLinear nodes."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from inlay.backends.cpu.onnx_session import GraphSession, open_on_cpu
from inlay.backends.loader import as_held
from inlay.backends.toolchain import Probed, Toolchain, Written
from inlay.bundle import layout
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import StoredStage
from inlay.bundle.pending import PendingBundle
from inlay.component import Component
from inlay.files import scratch_folder
from inlay.graph.encodings import Encoding
from inlay.graph.extract import extract
from inlay.graph.operators import unsaturated_range
from inlay.graph.tensors import fed_as
from inlay.graph.values import constant, made_by, name_of, node_outputs, optional, origin, scalar
from inlay.load.samples.dataset import Sample
from inlay.place.plan import Plan
from inlay.quantize.qdq import Scheme, is_inside_an_integer_operator, restore_real_values, take_integers, write_qdq
from inlay.results import Place

# A stored node's metadata has under these keys the node of the user's that it came from, and that one's operator.
LAYER = "inlay.layer"
LAYER_OPERATOR = "inlay.layer_operator"


class OnnxToolchain(Toolchain):
    binary_suffix = ".bin"

    @abstractmethod
    def scheme(self, plan: Plan) -> Scheme:
        """How the plan's tensors are held on the NPU."""

    def quantized(self, plan: Plan, nodes: Sequence[ir.Node], name: str) -> ir.Model:
        """Some of the plan's nodes, as a quantized model of their own."""
        model = extract(nodes, name)
        write_qdq(model, self.scheme(plan))
        return model

    def open_graph(self, path: Path, place: Place) -> GraphSession:
        """Open one portable graph that is not part of a bundle."""
        return open_on_cpu(path)

    def write(self, plans: Sequence[Plan], pending: PendingBundle, data_files: layout.DataFiles) -> dict[str, Written]:
        written = {}
        for plan in plans:
            written[plan.component.name] = self._write_planned(plan, pending, data_files)
        return written

    def write_graph(
        self, model: ir.Model, name: str, pending: PendingBundle, part: str | None, *, on_host: bool
    ) -> StoredStage:
        file = f"{name}.onnx"
        if on_host:
            ir.save(model, pending.add(file, "host"))
            return StoredStage(portable=file, on_host=True)
        portable = layout.PORTABLE + file
        ir.save(model, pending.add(portable, "portable"))
        if part is None:
            return StoredStage(portable=portable)
        return StoredStage(portable=portable, compiled=file, binary=part + self.binary_suffix)

    def _write_planned(self, plan: Plan, pending: PendingBundle, data_files: layout.DataFiles) -> Written:
        stages = plan.stages()
        for node in plan.graph:
            node.metadata_props[LAYER] = origin(node)
            node.metadata_props[LAYER_OPERATOR] = plan.component.operators.get(origin(node), node.op_type)

        stored = []
        input_encodings: dict[str, Encoding] = {}
        held_as_integers: set[str] = set()
        for number, stage in enumerate(stages):
            if stage.on_npu:
                name = f"npu_{plan.component.name}"
                weights = pending.store(data_files.portable, "portable")
            else:
                name = f"cpu_{plan.component.name}"
                weights = pending.store(data_files.host, "host")
            if len(stages) > 1:
                name += f".{number}"
            model = self.quantized(plan, stage.nodes, name)
            input_encodings |= _input_encodings(model.graph)
            for value in _inputs_of_bytes(model.graph, plan, stage.nodes):
                take_integers(model.graph, value)
                held_as_integers.add(name_of(value))
            weights.take_weights(model.graph)
            stored.append(self.write_graph(model, name, pending, "npu", on_host=not stage.on_npu))
        operators_by_precision: Counter[str] = Counter(plan.precisions().values())
        return Written(plan.component.stored(stored, input_encodings, held_as_integers), operators_by_precision)

    def probe(
        self, bundle: Bundle, component: Component, wanted: Collection[str], sample: Sample, place: Place
    ) -> Probed:
        stored = bundle.manifest.components[component.name]
        probed = Probed(as_held(stored, sample), {}, {})
        for stage in stored.stages:
            model = ir.load(bundle.folder / stage.portable)
            _show_as_outputs(model.graph, wanted, probed)
            with scratch_folder() as scratch:
                path = scratch / "layers.onnx"
                ir.save(model, path, external_data="layers.data")
                session: GraphSession
                if stage.on_host:
                    session = open_on_cpu(path)
                else:
                    session = self.open_graph(path, place)
            inputs = fed_as(session.input_shapes, probed.tensors)
            probed.tensors.update(session.run(inputs))
        return probed


def _inputs_of_bytes(stage: ir.Graph, plan: Plan, nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """The stage's inputs that the user's file takes as uint8, and that only this stage reads, as those very bytes."""
    in_the_stage = {value.name: value for value in stage.inputs}
    found = []
    for spec, value in zip(plan.component.inputs, plan.graph.inputs, strict=False):
        if spec.integers is None or spec.integers.dtype != "uint8" or spec.name not in in_the_stage:
            continue
        own = Encoding.of_numbers(spec.integers.scale, spec.integers.zero_point, 8)
        readers = in_the_stage[spec.name].consumers()
        is_only_rounded = all(reader.op_type == "QuantizeLinear" and _encoding_of(reader) == own for reader in readers)
        if is_only_rounded and set(value.consumers()) <= set(nodes):
            found.append(in_the_stage[spec.name])
    return found


def _show_as_outputs(graph: ir.Graph, wanted: Collection[str], probed: Probed) -> None:
    """Make outputs of the wanted tensors, and record their limits and spans."""
    restore_real_values(graph, wanted)
    shown = []
    for value in node_outputs(graph):
        if value.name in wanted and not is_inside_an_integer_operator(value):
            shown.append(value)

    for value in shown:
        probed.limits[name_of(value)] = unsaturated_range(value)
        dequantize = made_by(value, "DequantizeLinear")
        if dequantize is None:
            continue
        encoding = _encoding_of(dequantize)
        if encoding is not None:
            probed.spans[name_of(value)] = encoding.span

    # An output has no limits, so the tensors become outputs only once all the limits are known.
    for value in shown:
        if not value.is_graph_output():
            graph.outputs.append(value)


def _encoding_of(node: ir.Node) -> Encoding | None:
    """The encoding of a QuantizeLinear or DequantizeLinear node, if it has one for the whole tensor."""
    scale = scalar(optional(node, 1))
    zero_point = constant(optional(node, 2))
    if scale is None or zero_point is None or zero_point.dtype.kind not in "iu":
        return None
    return Encoding(np.float32(scale), zero_point.ravel()[0])


def _input_encodings(graph: ir.Graph) -> dict[str, Encoding]:
    """An input that is read at two widths gets the encoding that clips first."""
    found = {}
    for value in graph.inputs:
        encodings = []
        for reader in value.consumers():
            if reader.op_type != "QuantizeLinear":
                continue
            encoding = _encoding_of(reader)
            if encoding is not None:
                encodings.append(encoding)
        if encodings:
            found[name_of(value)] = min(encodings, key=lambda encoding: encoding.span.high - encoding.span.low)
    return found
