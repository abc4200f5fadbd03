"""Read a context binary's own metadata through libQnnSystem, which needs no NPU.

The structures follow QNN's System API at version 3 of its binary and graph records, as far as the fields that we read.
"""

import ctypes
import mmap
import sys
from ctypes import POINTER, c_char_p, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

from inlay.backends.qnn.provider import plugin

_RECORD_VERSION = 3
_Version = c_uint32 * 3


@dataclass(frozen=True)
class GraphInfo:
    name: str
    vtcm_mb: int
    # Every graph of the binary gives the same figure here.
    shared_weight_bytes: int
    # These hold its other constants, and its operators.
    own_bytes: int
    io_bytes: int
    spill_bytes: int
    # These hold the inner tensors that never fit the NPU's own memory.
    tensor_bytes: int


@dataclass(frozen=True)
class BinaryInfo:
    soc_model: int
    htp_arch: int
    graphs: tuple[GraphInfo, ...]


class _HtpGraph(ctypes.Structure):
    """The HTP's two records of a graph, one after the other."""

    _fields_ = (
        ("first_version", c_uint32),
        ("spill_fill_bytes", c_uint64),
        ("vtcm_bytes", c_uint32),  # It is documented as megabytes, but this release writes bytes.
        ("optimization_level", c_uint32),
        ("dlbc", ctypes.c_uint8),
        ("hvx_threads", c_uint64),
        ("second_version", c_uint32),
        ("native_key_channels", c_uint64),
        ("native_value_channels", c_uint64),
        ("may_share_io", c_uint32),
        ("io_bytes", c_uint64),
        ("op_bytes", c_uint64),
        ("constant_bytes", c_uint64),
        ("ddr_tensor_bytes", c_uint64),
        ("shared_weight_bytes", c_uint64),
    )


class _HtpContext(ctypes.Structure):
    _fields_ = (("version", c_uint32), ("htp_arch", c_uint32))


class _Graph(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("input_count", c_uint32),
        ("inputs", c_void_p),
        ("output_count", c_uint32),
        ("outputs", c_void_p),
        ("updatable_count", c_uint32),
        ("updatable", c_void_p),
        ("htp_size", c_uint32),
        ("htp", POINTER(_HtpGraph)),
        ("first_op", c_uint32),
        ("last_op", c_uint32),
    )


class _Binary(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("padding", c_uint32),
        ("backend", c_uint32),
        ("build", c_char_p),
        ("core_api", _Version),
        ("backend_api", _Version),
        ("soc_version", c_char_p),
        ("blob_version", _Version),
        ("blob_bytes", c_uint64),
        ("tensor_count", c_uint32),
        ("tensors", c_void_p),
        ("graph_count", c_uint32),
        ("graphs", POINTER(_Graph)),
        ("platform", c_void_p),
        ("htp_size", c_uint32),
        ("htp", POINTER(_HtpContext)),
        ("soc_model", c_uint32),
    )


class _SystemApi(ctypes.Structure):
    _fields_ = (
        ("backend", c_uint32),
        ("name", c_char_p),
        ("api", _Version),
        ("create", ctypes.CFUNCTYPE(c_uint64, POINTER(c_void_p))),
        ("get_binary_info", c_void_p),
        ("get_metadata", ctypes.CFUNCTYPE(c_uint64, c_void_p, c_void_p, c_uint64, POINTER(POINTER(_Binary)))),
        ("free", ctypes.CFUNCTYPE(c_uint64, c_void_p)),
    )


def read_binary_info(path: Path) -> BinaryInfo:
    """The binary's metadata, or ValueError if it is not a whole one. It is vendor code: call it in the worker."""
    name = "QnnSystem.dll" if sys.platform == "win32" else "libQnnSystem.so"
    library = ctypes.CDLL(str(Path(plugin().get_qnn_htp_path()).with_name(name)))
    providers = POINTER(POINTER(_SystemApi))()
    count = c_uint32()
    error_code = library.QnnSystemInterface_getProviders(ctypes.byref(providers), ctypes.byref(count))
    if error_code or not count.value:
        raise ValueError(f"{name} offers no interface")
    api = providers[0].contents
    handle = c_void_p()
    found = POINTER(_Binary)()
    error_code = api.create(ctypes.byref(handle))
    if error_code:
        raise ValueError(f"{name} could not start")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
        address = ctypes.addressof(ctypes.c_char.from_buffer(data))
        try:
            error_code = api.get_metadata(handle, address, len(data), ctypes.byref(found))
            if error_code or found.contents.blob_bytes > len(data):
                raise ValueError(f"{path.name} is not a whole context binary")
            return _describe(found.contents, path)
        finally:
            api.free(handle)


def _describe(binary: _Binary, path: Path) -> BinaryInfo:
    unknown_layout = ValueError(f"{path.name} holds metadata in a layout that Inlay does not know")
    if binary.version != _RECORD_VERSION or binary.htp_size < ctypes.sizeof(_HtpContext):
        raise unknown_layout
    graphs = []
    for graph in binary.graphs[: binary.graph_count]:
        if graph.version != _RECORD_VERSION or graph.htp_size < ctypes.sizeof(_HtpGraph):
            raise unknown_layout
        htp = graph.htp.contents
        graphs.append(
            GraphInfo(
                name=graph.name.decode(),
                vtcm_mb=htp.vtcm_bytes // 2**20,
                shared_weight_bytes=htp.shared_weight_bytes,
                own_bytes=htp.constant_bytes + htp.op_bytes,
                io_bytes=htp.io_bytes,
                spill_bytes=htp.spill_fill_bytes,
                tensor_bytes=htp.ddr_tensor_bytes,
            )
        )
    return BinaryInfo(binary.soc_model, binary.htp.contents.htp_arch, tuple(graphs))
