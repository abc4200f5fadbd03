"""Choose where a bundle runs, and open its graphs there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from inlay import progress
from inlay.backends.onnx_session import open_on_cpu
from inlay.backends.qnn import execute, provider
from inlay.bundle.folder import Bundle
from inlay.errors import InputError, VendorError
from inlay.llm.sequence import StaticModel
from inlay.results import Place

On = Literal["auto", "device", "emulator", "cpu"]

WHAT_RUNS: dict[Place, str] = {
    "device": "the shared context binaries, on this machine's NPU",
    "emulator": "the portable graphs, each compiled apart, on Qualcomm's HTP emulator "
    "(it cannot load the shared binary, which was not run)",
    "cpu": "the portable quantized graphs, on the reference CPU (the compiled binary was not run)",
}


@dataclass(frozen=True)
class Loaded:
    model: StaticModel
    files: tuple[str, ...]


def choose_place(on: On) -> Place:
    if on not in get_args(On):
        raise InputError(f"there is no place {on!r} to run on.", f"choose one of {', '.join(get_args(On))}")
    if on == "auto":
        return "device" if provider.has_npu() else "cpu"
    if on == "device" and not provider.has_npu():
        raise VendorError("this machine has no Qualcomm NPU.", "use --on cpu or --on emulator")
    if on == "emulator" and not provider.has_emulator():
        raise VendorError("Qualcomm's emulator runs only on x86-64 Linux.", "use --on cpu or --on device")
    return on


def load_model(bundle: Bundle, place: Place) -> Loaded:
    llm, target = bundle.manifest.llm, bundle.manifest.target
    files = [graph.compiled if place == "device" else graph.portable for graph in llm.graphs]
    paths = [bundle.folder / name for name in files]
    with progress.step("check the bundle's files"):
        bundle.check_files("host", "compiled" if place == "device" else "portable")
    if place == "emulator":
        sessions = execute.open_on_emulator(paths, target)
    else:
        with progress.step("load the graphs"):
            sessions = execute.open_on_device(paths, target) if place == "device" else list(map(open_on_cpu, paths))
    model = StaticModel(
        prepare=open_on_cpu(bundle.folder / llm.prepare),
        prefill=sessions[: len(llm.parts)],
        decode=sessions[len(llm.parts) :],
        prefill_length=llm.prefill_length,
        layers=llm.layers,
        cache_shape=(1, llm.kv_heads, llm.context_length, llm.head_size),
        cache_dtype=llm.cache_dtype,
    )
    return Loaded(model, (llm.prepare, *files))
