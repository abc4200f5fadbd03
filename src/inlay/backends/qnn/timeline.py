"""Where a graph's estimated cycles go, from the trace that Qualcomm's compiler writes. Its form is not documented."""

import itertools
import json
import re
from collections import Counter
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

Layer = tuple[str, str]  # its name and its operator
_OF_NO_LAYER = ("(the compiler's own)", "-")
_NODE_NAMES = re.compile(r"(0x[0-9a-fA-F]{16}): '(.*)',")
_SHARING = "Its units work side by side, so each moment is shared among the layers that are running in it."


@dataclass(frozen=True)
class Kernel:
    """One run of one kernel, on one of the chip's units."""

    name: str
    node: str  # of the ONNX graph, or "" if the trace does not say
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
    # The log is binary, with a Chrome trace inside. The low half of an event's id is a key of the schematic's names.
    text = log[log.rindex(b"{", 0, log.index(b'"traceEvents"')) :].decode("latin-1")
    events = [event for event in json.JSONDecoder().raw_decode(text)[0]["traceEvents"] if event["ph"] == "X"]
    nodes = {int(key, 16): name for key, name in _NODE_NAMES.findall(schematic)}
    keys = (int(str(event["args"].get("id", 0)), 0) & 0xFFFFFFFF for event in events)
    return estimate, [
        Kernel(event["name"], nodes.get(key, ""), str(event["tid"]), event["ts"], event["dur"])
        for event, key in zip(events, keys, strict=True)
    ]


def estimate_layers(bundle: Bundle, chip: Hexagon) -> tuple[Estimates, list[LayerCost]]:
    by_file: dict[Path, Counter[Layer]] = {}

    def estimate(graph: Path, stand_in: Hexagon, advance: Advance) -> GraphEstimate:
        found, kernels = trace(graph, stand_in, advance)
        layers = _layers_of_nodes(graph)
        by_file[graph] = shared_cycles(kernels, {node: _layer(node, layers) for node in {k.node for k in kernels}})
        return found

    estimates = estimate_bundle(bundle, chip, estimate)
    costs = []
    for name, component in bundle.manifest.components.items():
        stages = (by_file[bundle.folder / stage.portable] for stage in component.stages if stage.compiled)
        costs += [LayerCost(*layer, cycles, name) for layer, cycles in sum(stages, Counter[Layer]()).items()]
    return replace(estimates, note=f"{estimates.note} {_SHARING}"), costs


def shared_cycles(kernels: Sequence[Kernel], layers: Mapping[str, Layer]) -> Counter[Layer]:
    """Each layer's cycles, such that they add up to the graph's. A moment in which nothing runs is no layer's."""
    edges = sorted(
        (moment, change, layers[each.node])
        for each in kernels
        for moment, change in ((each.start, 1), (each.start + each.cycles, -1))
    )
    running: Counter[Layer] = Counter()
    shares: dict[Layer, float] = {}
    last = 0
    for moment, changes in itertools.groupby(edges, lambda edge: edge[0]):
        sharing = running or {_OF_NO_LAYER: 1}
        for layer in sharing:
            shares[layer] = shares.get(layer, 0) + (moment - last) / len(sharing)
        for _, change, layer in changes:
            running[layer] += change
        running = +running
        last = moment
    return Counter({layer: round(cycles) for layer, cycles in shares.items()})


def _layers_of_nodes(graph: Path) -> dict[str, Layer]:
    nodes = onnx.load(graph, load_external_data=False).graph.node
    notes = {node.name: {each.key: each.value for each in node.metadata_props} for node in nodes}
    own = {
        node.name: (notes[node.name].get(LAYER, node.name), notes[node.name].get(LAYER_OPERATOR, node.op_type))
        for node in nodes
    }
    by_node = {name: own.get(notes[name].get(OWNER, name), layer) for name, layer in own.items()}
    return {output: by_node[node.name] for node in nodes for output in node.output} | by_node


def _layer(node: str, layers: Mapping[str, Layer]) -> Layer:
    """What the provider adds for a node, it names after the node or its output, with an ending."""
    starts = (node[:length] for length in range(len(node), 0, -1))
    return next((layers[start] for start in starts if start in layers), _OF_NO_LAYER)
