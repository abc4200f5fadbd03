"""Open graphs on a Snapdragon's NPU or GPU, or on Qualcomm's emulator of the NPU."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from inlay import progress
from inlay.backends.onnx_session import OnnxSession
from inlay.backends.qnn import provider
from inlay.backends.qnn.compile import compile_apart
from inlay.errors import explain_os_errors
from inlay.results import Backend
from inlay.targets import Target


def open_as_shipped(wrappers: Sequence[Path], backend: Backend, target: Target, *, shared: bool) -> list[OnnxSession]:
    """The first wrapper of a shared binary loads it, and the others find their graphs already there."""
    options, settings = provider.provider_options(backend, target), provider.SHARE_CONTEXTS if shared else {}
    return [OnnxSession(path, provider.qnn_session_options(options, settings)) for path in wrappers]


def open_on_emulator(graphs: Sequence[Path], target: Target) -> list[OnnxSession]:
    """The emulator crashes on a binary that holds two graphs, so each portable graph is compiled by itself."""
    sessions, options = [], provider.provider_options("npu", target)
    with progress.step("compile for the emulator", len(graphs)) as advance, explain_os_errors(tempfile.gettempdir()):
        for graph in graphs:
            with tempfile.TemporaryDirectory(prefix="inlay-", ignore_cleanup_errors=True) as folder:
                wrapper = compile_apart(graph, Path(folder), target, advance)
                sessions.append(OnnxSession(wrapper, provider.qnn_session_options(options, {})))
    return sessions
