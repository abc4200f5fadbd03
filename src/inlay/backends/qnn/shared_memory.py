"""Caches in memory that the NPU reads in place. Any other input is copied to it at every step."""

import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as binding

from inlay.backends.qnn import provider
from inlay.backends.state_memory import CacheState, StateMemory
from inlay.graph.arrays import Array

# With this provider option, a session has an allocator of such memory. ONNX Runtime's environment never has one.
WITH_ALLOCATOR = {"enable_htp_shared_memory_allocator": "1"}


class SharedMemory(StateMemory):
    """Once the NPU has refused to give or to read such memory, the caches are copied, and a warning says so."""

    def __init__(self) -> None:
        super().__init__(reason=None)
        self._lock = threading.Lock()
        self._session: Any = None

    def allocate_from(self, session: ort.InferenceSession) -> None:
        """Use the allocator of a session that was opened `WITH_ALLOCATOR`. Any session can read what it gives."""
        self._session = session

    def close(self) -> None:
        self._session = None

    def give_up(self, reason: str) -> None:
        with self._lock:
            if not self.state.shared:
                return
            self.state = CacheState(shared=False, reason=reason)
        warnings.warn(f"The cache is copied to the NPU at every step, which is slower, as {reason}", stacklevel=2)

    def zeros(self, shape: Sequence[int], dtype: str) -> Array:
        session = self._session
        if session is None or not self.state.shared:
            return np.zeros(shape, dtype)
        try:
            value = _allocate(session, shape, dtype)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            self.give_up(f"the provider gave no shared memory: {str(error).strip()[:300]}")
            return np.zeros(shape, dtype)
        array: SharedArray = value.numpy().view(SharedArray)
        array.value = value
        array.memory = self
        array.fill(0)
        return array


class SharedArray(np.ndarray):
    """The provider knows that memory is shared only from the `value` that owns it, so that is what a session is fed.

    A view of the array has no value, and is copied like any other array.
    """

    value: ort.OrtValue | None = None
    memory: SharedMemory


def _allocate(session: ort.InferenceSession, shape: Sequence[int], dtype: str) -> ort.OrtValue:
    """The value shares the ownership of the allocator, so it may outlive the session."""
    memory = provider.require_device("NPU").memory_info(ort.OrtDeviceMemoryType.HOST_ACCESSIBLE)
    # The public wrapper of this call can name only a device's default memory, and ties the value to one session.
    kind = int(memory.device_mem_type)
    device = binding.OrtDevice(binding.OrtDevice.cpu(), kind, memory.device_vendor_id, memory.device_id)
    return ort.OrtValue(session._sess.create_ortvalue_from_shape_and_type(shape, np.dtype(dtype).type, device))
