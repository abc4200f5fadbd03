"""Choose where a bundle runs, and open its graphs there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar, get_args

from inlay import progress
from inlay.backends.litert_session import LiteRtSession
from inlay.backends.onnx_session import GraphSession, OnnxSession, open_on_cpu
from inlay.backends.qnn import execute, provider
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Graph, NetworkGraph
from inlay.errors import InputError, VendorError
from inlay.llm.cache import CacheLayout
from inlay.llm.sequence import Graphs, StaticModel
from inlay.results import Place
from inlay.runtime.compatibility import check_binaries
from inlay.runtime.network import LoadedNetwork

On = Literal["auto", "device", "emulator", "cpu"]


Model = TypeVar("Model", covariant=True)


@dataclass(frozen=True)
class Loaded(Generic[Model]):
    model: Model
    files: tuple[str, ...]
    sessions: tuple[GraphSession, ...]


def choose_place(bundle: Bundle, on: On) -> Place:
    backend = bundle.manifest.backend
    if on not in get_args(On):
        raise InputError(f"there is no place {on!r} to run on.", f"choose one of {', '.join(get_args(On))}")
    if bundle.manifest.is_micro:
        if on not in ("auto", "cpu"):
            raise VendorError(
                f"only a board, or its maker's simulator, can run a file compiled for {bundle.manifest.target.name}.",
                "use --on cpu for the int8 file that it came from, or `inlay export --for device`",
            )
        return "cpu"
    if on == "auto":
        return "device" if provider.has_hardware(backend) else "cpu"
    if on == "device" and not provider.has_hardware(backend):
        raise VendorError(f"this machine has no Qualcomm {backend.upper()}.", "use --on cpu")
    if on == "emulator" and backend == "gpu":
        raise VendorError("Qualcomm has no emulator of its GPU.", "use --on cpu, or --on device on a Snapdragon")
    if on == "emulator" and not provider.has_emulator():
        raise VendorError("Qualcomm's emulator runs only on x86-64 Linux.", "use --on cpu or --on device")
    return on


def what_runs(bundle: Bundle, place: Place) -> str:
    manifest = bundle.manifest
    if manifest.is_micro:
        return "the int8 TFLite file, on LiteRT's reference kernels on the CPU (nothing ran on the NPU)"
    if place == "device":
        graphs = "context binaries" if manifest.compiled else "portable graphs"
        return f"the {graphs}, on this machine's {manifest.backend.upper()}"
    if place == "emulator" and _emulates_own_binary(bundle):
        return "the bundle's context binary, on Qualcomm's HTP emulator"
    if place == "emulator":
        return (
            "the portable graphs, each compiled apart, on Qualcomm's HTP emulator "
            "(it cannot load a shared binary, so the bundle's own was not run)"
        )
    return f"the portable graphs, on the reference CPU (nothing ran on the {manifest.backend.upper()})"


def _emulates_own_binary(bundle: Bundle) -> bool:
    """The emulator loads a binary only if it holds one graph."""
    manifest = bundle.manifest
    return bool(manifest.held_network and manifest.compiled and len(manifest.network.npu_stages) == 1)


def _open_graphs(
    bundle: Bundle, graphs: Sequence[Graph], place: Place, rpc_latency: int | None
) -> tuple[list[str], dict[str, OnnxSession]]:
    """The files that were opened, and their sessions by each graph's portable file."""
    manifest = bundle.manifest
    as_shipped = place == "device" or (place == "emulator" and _emulates_own_binary(bundle))
    files = [manifest.device_file(graph) if as_shipped else graph.portable for graph in graphs]
    paths = [bundle.folder / name for name in files]
    if as_shipped:
        check_binaries(bundle, place)
    with progress.step("check the bundle's files"):
        bundle.check_files(*(manifest.device_roles if as_shipped else ("host", "portable")))
    if place == "emulator" and not as_shipped:
        sessions = execute.open_on_emulator(paths, manifest.hexagon, rpc_latency)
    else:
        with progress.step("load the graphs"):
            if place == "cpu":
                sessions = [open_on_cpu(path) for path in paths]
            else:
                shared = len(paths) > 1 or manifest.held_llm is not None
                sessions = execute.open_as_shipped(
                    paths, manifest.backend, manifest.hexagon, shared=shared, rpc_latency=rpc_latency
                )
    return files, dict(zip((graph.portable for graph in graphs), sessions, strict=True))


def load(bundle: Bundle, place: Place, rpc_latency: int | None) -> Loaded[StaticModel | LoadedNetwork]:
    return (load_model if bundle.manifest.held_llm else load_network)(bundle, place, rpc_latency)


def load_network(bundle: Bundle, place: Place, rpc_latency: int | None = None) -> Loaded[LoadedNetwork]:
    network = bundle.manifest.network
    if bundle.manifest.is_micro:
        bundle.check_files("portable")
        sessions = {graph.npu_stages[0].portable: open_int8_file(bundle.folder, graph) for graph in network.graphs}
        return Loaded(LoadedNetwork(network.graphs, sessions), tuple(sessions), tuple(sessions.values()))
    files, opened = _open_graphs(bundle, network.npu_stages, place, rpc_latency)
    on_cpu = [stage for graph in network.graphs for stage in graph.stages if isinstance(stage, str)]
    opened |= {file: open_on_cpu(bundle.folder / file) for file in on_cpu}
    return Loaded(LoadedNetwork(network.graphs, opened), (*files, *on_cpu), tuple(opened.values()))


def open_int8_file(folder: Path, graph: NetworkGraph, *, probed: bool = False) -> LiteRtSession:
    """If it is `probed`, a run gives every tensor."""
    file = graph.npu_stages[0].portable
    return LiteRtSession(file, (folder / file).read_bytes(), graph.int8.channels_last, graph.outputs, probed=probed)


def load_model(
    bundle: Bundle, place: Place, rpc_latency: int | None = None, *, for_scoring: bool = False
) -> Loaded[StaticModel]:
    llm = bundle.manifest.llm
    head = llm.window_head if for_scoring and place != "device" else None
    graphs = [*llm.graphs, *([Graph(portable=head, compiled=head)] if head else [])]
    files, opened = _open_graphs(bundle, graphs, place, rpc_latency)
    opened[llm.prepare] = open_on_cpu(bundle.folder / llm.prepare)
    model = StaticModel(
        prepare=opened[llm.prepare],
        contexts={
            length: Graphs(
                [opened[part.prefill.portable] for part in parts], [opened[part.decode.portable] for part in parts]
            )
            for length, parts in llm.contexts.items()
        },
        prefill_length=llm.prefill_length,
        cache=CacheLayout(llm.layers, llm.kv_heads, llm.head_size, llm.cache_dtype, llm.keys_are_columns),
        head=opened[head] if head else None,
    )
    return Loaded(model, (llm.prepare, *files), tuple(opened.values()))
