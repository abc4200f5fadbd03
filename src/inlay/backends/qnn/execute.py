"""Open graphs on a Snapdragon's NPU or GPU, or on Qualcomm's emulator of the NPU.

The first session that opens a shared binary loads it, and the provider parks the binary's other graphs in one list for
the whole process, by name. The next session that asks for such a name gets that graph, whichever file it came from and
even if its owner is closed. So nothing is left in that list, and nothing that others left there is trusted.
"""

import contextlib
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime as ort

from inlay import progress
from inlay.backends.cpu.onnx_session import OnnxSession
from inlay.backends.qnn import narrow_paths, provider
from inlay.backends.qnn.compile import compile_apart
from inlay.backends.qnn.power import HtpSession
from inlay.backends.qnn.spec import Hexagon
from inlay.files import scratch_folder
from inlay.results import Processor

_opening = threading.Lock()


@dataclass(frozen=True)
class Opener:
    processor: Processor
    target: Hexagon
    rpc_latency: int | None = None
    more_provider_options: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if _is_verbose():
            # The severity reaches QNN's libraries only if it is set before the provider is registered.
            ort.set_default_logger_severity(0)

    def open_alone(self, path: Path) -> OnnxSession:
        """Open a portable graph, or the wrapper of a binary that holds no other graph."""
        with _opening:
            return self._open(path, {}, has_power_id=True)

    def open_shared(self, wanted: Sequence[Path], wrappers: Sequence[Path]) -> list[OnnxSession]:
        """Open some of the `wrappers` of one binary."""
        sessions: list[OnnxSession] = []
        with _opening, contextlib.ExitStack() as on_failure:
            self._discard_parked(wrappers)
            try:
                for path in wanted:
                    session = self._open(path, provider.SHARE_CONTEXTS, has_power_id=not sessions)
                    on_failure.callback(session.close)
                    if sessions:
                        session.depend_on(sessions[0])
                    sessions.append(session)
            finally:
                opened = wanted[: len(sessions)]
                self._discard_parked([path for path in wrappers if path not in opened])
            on_failure.pop_all()
        return sessions

    def _discard_parked(self, wrappers: Sequence[Path]) -> None:
        """Claim these graphs and drop them. With no library to load, one that is not parked fails in a millisecond."""
        for path in wrappers:
            with contextlib.suppress(Exception):  # ONNX Runtime's errors have no common base.
                ort.InferenceSession(str(path), provider.options_only_to_claim(self.processor), enable_fallback=False)

    def _open(self, path: Path, settings: Mapping[str, str], *, has_power_id: bool) -> OnnxSession:
        on_npu = self.processor == "npu"
        provider_options = provider.provider_options(self.processor, self.target)
        if on_npu and self.rpc_latency:
            provider_options["rpc_control_latency"] = str(self.rpc_latency)
        provider_options.update(self.more_provider_options)
        options = provider.qnn_session_options(provider_options, settings)
        options.intra_op_num_threads = 1  # Nothing runs on the CPU, so a pool would only hold threads.
        if _is_verbose():
            options.log_severity_level = 0
        if on_npu:
            return HtpSession(path, options, self.rpc_latency, has_power_id=has_power_id)
        return OnnxSession(path, options)


def _is_verbose() -> bool:
    return bool(os.environ.get("INLAY_PROVIDER_LOG"))


def open_on_emulator(graphs: Sequence[Path], target: Hexagon, rpc_latency: int | None = None) -> list[OnnxSession]:
    """Compile each portable graph by itself and open it, as the emulator crashes on a binary with shared weights."""
    sessions = []
    with progress.step("compile for the emulator", len(graphs)) as advance:
        for graph in graphs:
            with scratch_folder() as folder:
                wrapper = compile_apart(graph, folder, target, advance)
                with narrow_paths.readable(folder, [path.name for path in folder.iterdir()]) as readable:
                    opener = Opener("npu", target, rpc_latency, readable.provider_options)
                    sessions.append(opener.open_alone(readable.path / wrapper.name))
    return sessions
