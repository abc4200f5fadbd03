"""Find the QNN provider, and give it a target's options."""

import importlib
import importlib.util
import os
import platform
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import onnxruntime as ort

from inlay.backends.cpu.onnx_session import session_options
from inlay.backends.qnn.narrow_paths import can_be_narrowed, short_name
from inlay.backends.qnn.spec import Hexagon
from inlay.errors import VendorError
from inlay.results import Processor

NO_CPU_FALLBACK = {"session.disable_cpu_ep_fallback": "1"}
SHARE_CONTEXTS = {"ep.share_ep_contexts": "1"}
OPTION_NAMES = (
    "backend_type",
    "backend_path",
    "soc_model",
    "vtcm_mb",
    "offload_graph_io_quantization",
    "enable_dx12_shared_memory_allocator",
    "htp_reused_io_limit_mb",
)
# An application gets this mode unless its developer says otherwise, as in Olive's recipes and on AI Hub.
DEFAULT_POWER = {"htp_performance_mode": "burst"}
# The NPU's side of QNN is looked for in the folders that this variable lists. ";" divides them on every system.
DSP_PATH = "ADSP_LIBRARY_PATH"

_PACKAGE = "onnxruntime_qnn"
_registering = threading.Lock()


def plugin() -> ModuleType:
    if not importlib.util.find_spec(_PACKAGE):
        raise VendorError(
            "Qualcomm's compiler and runtime (the onnxruntime-qnn package) are not installed.",
            "install onnxruntime-qnn; it is published for Linux and Windows",
        )
    return importlib.import_module(_PACKAGE)


def tool_versions() -> dict[str, str]:
    package = plugin().build_and_package_info
    return {"onnxruntime": ort.__version__, "onnxruntime-qnn": package.__version__, "qnn": package.qnn_version}


def has_hardware(processor: Processor) -> bool:
    return bool(importlib.util.find_spec(_PACKAGE)) and bool(_devices(processor.upper()))


def has_emulator() -> bool:
    return sys.platform in ("linux", "win32") and platform.machine().lower() in ("x86_64", "amd64")


def has_cost_model() -> bool:
    """Whether the compiler can estimate cycles for any chip. Its build for Windows has that left out."""
    return sys.platform != "win32"


def is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")


def require_device(kind: str) -> Any:
    """The hardware of that kind. With none, the provider offers the CPU, where it compiles and emulates the HTP."""
    devices = _devices(kind) or _devices("CPU")
    if devices:
        return devices[0]
    if is_arm():
        raise VendorError(
            f"this Arm machine has no Qualcomm {kind}, and on Arm the QNN provider compiles only for its own hardware.",
            "build on x86-64 Linux or Windows; on a Snapdragon, check that you may use /dev/fastrpc-cdsp",
        )
    raise VendorError("the QNN provider finds nothing to run on in this machine.", "reinstall onnxruntime-qnn")


def dsp_library(htp_arch: int) -> Path | None:
    """The NPU's side of QNN that a session will get, or None if that is left to the driver's own copy."""
    for folder in _dsp_folders():
        library = Path(folder, f"libQnnHtpV{htp_arch}Skel.so")
        if library.is_file():
            return library
    return None


def provider_options(processor: Processor, target: Hexagon) -> dict[str, str]:
    if processor == "gpu":
        options = {"backend_type": "gpu"}
        if target.windows:
            options["enable_dx12_shared_memory_allocator"] = "1"
        return options
    return {
        "backend_type": "htp",
        "soc_model": str(target.soc_model),
        # Without this option, the compiler assumes 4 MB for every chip.
        "vtcm_mb": str(target.vtcm_mb),
        "offload_graph_io_quantization": "0",
    }


def is_htp(options: Mapping[str, str]) -> bool:
    return options["backend_type"] == "htp"


def qnn_session_options(options: Mapping[str, str], settings: Mapping[str, str]) -> ort.SessionOptions:
    """Options for a session that runs wholly on QNN, or fails."""
    session = session_options({**NO_CPU_FALLBACK, **settings})
    kind = "NPU" if is_htp(options) else "GPU"
    session.add_provider_for_devices([require_device(kind)], dict(options))
    return session


def options_only_to_claim(processor: Processor) -> ort.SessionOptions:
    """Options with which a wrapper takes its graph if that is parked, and otherwise fails without a word."""
    session = session_options({**NO_CPU_FALLBACK, **SHARE_CONTEXTS})
    session.log_severity_level = 4
    session.intra_op_num_threads = 1
    if processor == "npu":
        library = _library(plugin().get_qnn_htp_path())
    else:
        library = _library(plugin().get_qnn_gpu_path())
    absent = library.parent / "absent" / library.name
    session.add_provider_for_devices([require_device(processor.upper())], {"backend_path": str(absent)})
    return session


def _library(path: str) -> Path:
    """One of the package's libraries, by a path that the provider can read. It finds the others beside its own."""
    folder = short_name(Path(path).parent)
    if not can_be_narrowed(folder):
        raise VendorError(
            f"the QNN provider cannot load its libraries from {folder}, because of that folder's name.",
            "install Inlay in a folder whose path has only English letters",
        )
    return folder / Path(path).name


def _put_own_dsp_libraries_first(package: ModuleType) -> None:
    """Windows' wheel leaves the path alone, and QNN may then pair its own host side with the driver's older copy."""
    own = str(short_name(Path(package.LIB_DIR_FULL_PATH)))
    others = [folder for folder in _dsp_folders() if folder != own]
    os.environ[DSP_PATH] = ";".join([own, *others])


def _dsp_folders() -> list[str]:
    return [folder for folder in os.environ.get(DSP_PATH, "").split(";") if folder]


def _devices(kind: str) -> list[Any]:
    package = plugin()
    with _registering:
        if not any(device.ep_name == package.EP_NAME for device in ort.get_ep_devices()):
            if is_arm():
                _put_own_dsp_libraries_first(package)
            library = _library(package.get_library_path())
            try:
                ort.register_execution_provider_library(package.EP_NAME, str(library))
            except Exception as error:  # ONNX Runtime's errors have no common base.
                raise VendorError(
                    f"the QNN provider does not load: {str(error).strip()[:300]}",
                    "reinstall onnxruntime-qnn (on Linux it needs glibc 2.35 or later), or run with --on cpu",
                ) from None
    devices = []
    for device in ort.get_ep_devices():
        if device.ep_name == package.EP_NAME and device.device.type.name == kind:
            devices.append(device)
    return devices
