"""Open graphs on a Snapdragon's NPU or GPU, or on Qualcomm's emulator of the NPU."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnxruntime as ort

from inlay import progress
from inlay.backends.onnx_session import OnnxSession
from inlay.backends.qnn import provider
from inlay.backends.qnn.compile import compile_apart
from inlay.backends.qnn.power import HtpSession
from inlay.backends.qnn.spec import Hexagon
from inlay.files import scratch_folder
from inlay.results import Processor

# The provider parks a shared binary's graphs in one list for the whole process, where another session could take them.
_opening = threading.Lock()


def open_as_shipped(
    wrappers: Sequence[Path],
    backend: Processor,
    target: Hexagon,
    *,
    shared: bool,
    rpc_latency: int | None = None,
    has_cache: bool = False,
) -> list[OnnxSession]:
    """Open compiled graphs. The first wrapper of a shared binary loads it, and the others find their graphs there."""
    settings = provider.SHARE_CONTEXTS if shared else {}
    extra = provider.memory_sharing_options() if has_cache and backend == "npu" else {}
    with _opening:
        return [_open(path, backend, target, settings, extra, rpc_latency) for path in wrappers]


def open_on_emulator(graphs: Sequence[Path], target: Hexagon, rpc_latency: int | None = None) -> list[OnnxSession]:
    """Compile each portable graph by itself and open it, as the emulator crashes on a binary that two graphs share."""
    sessions = []
    with progress.step("compile for the emulator", len(graphs)) as advance:
        for graph in graphs:
            with scratch_folder() as folder:
                wrapper = compile_apart(graph, folder, target, advance)
                sessions += open_as_shipped([wrapper], "npu", target, shared=False, rpc_latency=rpc_latency)
    return sessions


def _open(
    path: Path,
    backend: Processor,
    target: Hexagon,
    settings: Mapping[str, str],
    extra: dict[str, str],
    rpc_latency: int | None,
) -> OnnxSession:
    latency = {"rpc_control_latency": str(rpc_latency)} if rpc_latency and backend == "npu" else {}
    if is_verbose := bool(os.environ.get("INLAY_PROVIDER_LOG")):
        ort.set_default_logger_severity(0)
    options = provider.qnn_session_options(provider.provider_options(backend, target) | latency | extra, settings)
    options.intra_op_num_threads = 1  # Nothing runs on the CPU, so a pool would only hold threads.
    if is_verbose:
        options.log_severity_level = 0
    return HtpSession(path, options, rpc_latency) if backend == "npu" else OnnxSession(path, options)
