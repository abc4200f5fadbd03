"""One graph in ONNX Runtime, on whichever provider its options name."""

import ctypes
import os
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import onnxruntime as ort

from inlay.errors import VendorError
from inlay.graph.arrays import Array

# The reference computes each quantized operator in float, as the file spells it. Left alone, ONNX Runtime swaps in
# kernels that round the activations again, and its results would then depend on the processor.
AS_WRITTEN = {"session.disable_quant_qdq": "1"}
REFERENCE_SETTINGS = {**AS_WRITTEN, "session.intra_op.allow_spinning": "0"}


def session_options(settings: Mapping[str, str]) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    return options


class GraphSession(Protocol):
    input_shapes: dict[str, Any]
    output_names: list[str]

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]: ...

    def close(self) -> None: ...


@runtime_checkable
class StatefulSession(Protocol):
    """A graph that may keep state from one run to the next."""

    def reset(self) -> None: ...


@runtime_checkable
class PoweredSession(Protocol):
    """A graph on hardware that has power modes."""

    power_lock: AbstractContextManager[object]
    # Without a power id, a graph follows the mode of the one that loaded its binary, and can send nothing.
    has_power_id: bool

    def set_power(self, mode: str, rpc_latency: int | None) -> None: ...


_OPEN: weakref.WeakSet[Any] = weakref.WeakSet()


def _never_free_inherited_sessions() -> None:
    """Freeing one waits for its threads, which a forked process lacks. It would hang, at the latest as it exits."""
    for session in _OPEN:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._sess))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_inherited_sessions)


class OnnxSession:
    def __init__(self, path: Path, options: ort.SessionOptions, content: bytes | None = None) -> None:
        """Open the file, or `content` in its place, whose weights then lie beside `path`."""
        if content:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        self._name = path.name
        try:
            # With fallback on, a provider that fails is replaced by the CPU with only a printed remark.
            self._session: Any = ort.InferenceSession(content or str(path), options, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise self._failure("load", error) from None
        _OPEN.add(self._session)
        self._owner: Any = None
        inputs = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        self.input_shapes = {value.name: value.shape for value in inputs}
        self.output_names = [value.name for value in self._session.get_outputs()]

    def run(self, tensors: Mapping[str, Array], options: ort.RunOptions | None = None) -> dict[str, Array]:
        return self._run({name: tensors[name] for name in self.input_shapes}, options)

    def _run(self, feeds: Mapping[str, Array | ort.OrtValue], options: ort.RunOptions | None) -> dict[str, Array]:
        results = self._call("run", "run", self.output_names, feeds, options)
        return dict(zip(self.output_names, results, strict=True))

    def depend_on(self, owner: "OnnxSession") -> None:
        """Keep what `owner` has loaded until this graph is closed too."""
        self._owner = owner._session

    def close(self) -> None:
        """Frees the graph at once, unless another depends on it."""
        self._session = None
        self._owner = None

    def _call(self, action: str, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._session, method)(*arguments)
        except Exception as error:
            failure = self._failure(action, error)
        raise failure  # From out here, no traceback keeps the graph alive after `close`.

    def _failure(self, action: str, error: Exception) -> VendorError:
        return VendorError(
            f"ONNX Runtime could not {action} {self._name}: {str(error).strip()[:400]}",
            "check the inputs' values, and build the bundle again with this installation, for this machine's chip",
        )


def open_on_cpu(path: Path) -> OnnxSession:
    return OnnxSession(path, session_options(REFERENCE_SETTINGS))
