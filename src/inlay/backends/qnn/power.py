"""A graph on the HTP. The session that loads a binary has its one power-configuration id, for as long as it lives."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import onnxruntime as ort

from inlay.backends.cpu.onnx_session import OnnxSession
from inlay.backends.qnn.shared_memory import SharedArray, SharedMemory
from inlay.errors import VendorError
from inlay.graph.arrays import Array


class HtpSession(OnnxSession):
    """The provider sets a mode at once, but a latency only as a run starts, and setting a mode resets the latency.

    Its own record of both has no lock. So every change happens under `power_lock`, and a plain run carries none.
    """

    def __init__(self, path: Path, options: ort.SessionOptions, rpc_latency: int | None, *, has_power_id: bool) -> None:
        super().__init__(path, options)
        self.has_power_id = has_power_id
        self.power_lock: AbstractContextManager[object] = threading.RLock()
        self._mode = "default"
        self._opening_latency = rpc_latency
        self._latency = rpc_latency
        self._wanted_latency = rpc_latency
        self._lent_to: SharedMemory | None = None

    def lend_allocator(self, memory: SharedMemory) -> None:
        """Let the memory allocate from this session, until that is closed."""
        self._lent_to = memory
        memory.allocate_from(self._session)

    def close(self) -> None:
        if self._lent_to:
            self._lent_to.close()
        super().close()

    def set_power(self, mode: str, rpc_latency: int | None) -> None:
        """Call it under `power_lock`, with a mode that the provider knows: any other aborts the process."""
        self._wanted_latency = rpc_latency
        # Setting a mode is also the way back to the latency that the session opened with.
        must_reset_latency = rpc_latency == self._opening_latency and self._latency != self._opening_latency
        if mode != self._mode or must_reset_latency:
            self._call("set the power of", "set_ep_dynamic_options", {"ep.dynamic.qnn_htp_performance_mode": mode})
            self._mode = mode
            self._latency = self._opening_latency

    def run(self, tensors: Mapping[str, Array], options: ort.RunOptions | None = None) -> dict[str, Array]:
        if self._wanted_latency != self._latency:
            with self.power_lock:
                latency = self._wanted_latency
                if latency != self._latency:
                    options = ort.RunOptions()
                    options.add_run_config_entry("qnn.rpc_control_latency", str(latency))
                    self._latency = latency
                    return super().run(tensors, options)
        return super().run(tensors, options)

    def _run(self, feeds: Mapping[str, Array | ort.OrtValue], options: ort.RunOptions | None) -> dict[str, Array]:
        in_place = {}
        for name, tensor in feeds.items():
            if isinstance(tensor, SharedArray) and tensor.value is not None and tensor.memory.state.shared:
                in_place[name] = tensor.value
                memory = tensor.memory
        if not in_place:
            return super()._run(feeds, options)
        try:
            return super()._run({**feeds, **in_place}, options)
        except VendorError as error:
            refusal = error.cause
        # QNN maps the memory only as a graph first reads it. If a copy fails too, the fault lies elsewhere.
        results = super()._run(feeds, options)
        memory.give_up(f"QNN could not map it: {refusal}")
        return results
