"""A graph on the HTP. The session that loads a binary has its one power-configuration id, for as long as it lives."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import onnxruntime as ort

from inlay.backends.cpu.onnx_session import OnnxSession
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
