"""Where a graph's estimated cycles go, from the trace that Qualcomm's compiler writes. Its form is not documented."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from inlay.backends.onnx_toolchain import LAYER, LAYER_OPERATOR
from inlay.backends.qnn.estimate import estimate_bundle, profile
from inlay.backends.qnn.spec import Hexagon
from inlay.backends.toolchain import Estimates
from inlay.bundle.folder import Bundle
from inlay.errors import VendorError
from inlay.files import scratch_folder
from inlay.progress import Advance
from inlay.quantize.qdq import OWNER
from inlay.results import GraphEstimate, LayerCost

# A layer is known by its name and its operator.
NameAndOperator = tuple[str, str]
_OF_NO_LAYER = ("(the compiler's own)", "-")
_NODE_NAMES = re.compile(r"(0x[0-9a-fA-F]{16}): '(.*)',")
_SHARING = "Its units work side by side, so each moment is shared among the layers that are running in it."


@dataclass(frozen=True)
class Kernel:
    """One run of one kernel, on one of the chip's units."""

    name: str
    # This names a node of the ONNX graph, or is empty if the trace does not say.
    node: str
    unit: str
    start: int
    cycles: int


def trace(graph: Path, chip: Hexagon, advance: Advance) -> tuple[GraphEstimate, list[Kernel]]:
    with scratch_folder() as folder:
        estimate = profile(graph, chip, advance, folder, "optrace")
        log = b"".join(path.read_bytes() for path in folder.glob("*_qnn.log"))
        schematic = "".join(path.read_text("utf-8", "replace") for path in folder.glob("*_schematic.bin"))
    if b'"traceEvents"' not in log:
        raise VendorError(f"the compiler wrote no timeline for {graph.name}.", "leave out --layers")
    return estimate, _kernels(log, schematic)


def _kernels(log: bytes, schematic: str) -> list[Kernel]:
    """The log is binary, with a Chrome trace inside, in which an event of phase "X" is one with a duration."""
    trace_start = log.rindex(b"{", 0, log.index(b'"traceEvents"'))
    chrome_trace, _ = json.JSONDecoder().raw_decode(log[trace_start:].decode("latin-1"))
    node_names = {int(key, 16): name for key, name in _NODE_NAMES.findall(schematic)}
    kernels = []
    for event in chrome_trace["traceEvents"]:
        if event["ph"] != "X":
            continue
        # The low half of an event's id is a key of the schematic's names.
        event_id = int(str(event["args"].get("id", 0)), 0)
        node = node_names.get(event_id & 0xFFFFFFFF, "")
        kernels.append(Kernel(event["name"], node, str(event["tid"]), event["ts"], event["dur"]))
    return kernels


def estimate_layers(bundle: Bundle, chip: Hexagon) -> tuple[Estimates, list[LayerCost]]:
    by_file: dict[Path, Counter[NameAndOperator]] = {}

    def estimate(graph: Path, stand_in: Hexagon, advance: Advance) -> GraphEstimate:
        found, kernels = trace(graph, stand_in, advance)
        layers = _layers_of_nodes(graph)
        traced_nodes = {kernel.node for kernel in kernels}
        by_file[graph] = shared_cycles(kernels, {node: _layer(node, layers) for node in traced_nodes})
        return found

    estimates = estimate_bundle(bundle, chip, estimate)
    costs = []
    for name, component in bundle.manifest.components.items():
        by_layer: Counter[NameAndOperator] = Counter()
        for stage in component.stages:
            if stage.compiled:
                by_layer += by_file[bundle.folder / stage.portable]
        for (layer, operator), cycles in by_layer.items():
            costs.append(LayerCost(layer, operator, cycles, name))
    return replace(estimates, note=f"{estimates.note} {_SHARING}"), costs


def shared_cycles(kernels: Sequence[Kernel], layers: Mapping[str, NameAndOperator]) -> Counter[NameAndOperator]:
    """Each layer's cycles, such that they add up to the graph's. A moment in which nothing runs is no layer's."""
    # At each moment, a layer's count of running kernels goes up by one or down by one.
    changes: defaultdict[int, list[tuple[int, NameAndOperator]]] = defaultdict(list)
    for kernel in kernels:
        changes[kernel.start].append((1, layers[kernel.node]))
        changes[kernel.start + kernel.cycles].append((-1, layers[kernel.node]))

    running: Counter[NameAndOperator] = Counter()
    layer_cycles: defaultdict[NameAndOperator, float] = defaultdict(float)
    previous_moment = 0
    for moment in sorted(changes):
        sharing = list(running) or [_OF_NO_LAYER]
        for layer in sharing:
            layer_cycles[layer] += (moment - previous_moment) / len(sharing)
        for change, layer in sorted(changes[moment]):
            running[layer] += change
        # A Counter's unary plus drops the layers whose count has fallen to zero.
        running = +running
        previous_moment = moment
    return Counter({layer: round(cycles) for layer, cycles in layer_cycles.items()})


def _layers_of_nodes(graph: Path) -> dict[str, NameAndOperator]:
    """The layer of each node, under the node's name and under those of its outputs."""
    nodes = onnx.load(graph, load_external_data=False).graph.node
    own_layers = {}
    owners = {}
    for node in nodes:
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        own_layers[node.name] = (metadata.get(LAYER, node.name), metadata.get(LAYER_OPERATOR, node.op_type))
        owners[node.name] = metadata.get(OWNER, node.name)

    by_output = {}
    by_node = {}
    for node in nodes:
        # A node that the quantizer added belongs to the layer of the operator that it serves.
        layer = own_layers.get(owners[node.name], own_layers[node.name])
        by_node[node.name] = layer
        for output in node.output:
            by_output[output] = layer
    return by_output | by_node


def _layer(node: str, layers: Mapping[str, NameAndOperator]) -> NameAndOperator:
    """What the provider adds for a node, it names after the node or its output, with an ending."""
    for length in range(len(node), 0, -1):
        prefix = node[:length]
        if prefix in layers:
            return layers[prefix]
    return _OF_NO_LAYER
