"""Try Qualcomm's compiler, its emulator and this machine's hardware, on a tiny graph."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from inlay.backends.qnn import machine, provider
from inlay.backends.qnn.compile import compiler_options
from inlay.backends.qnn.jobs import Trial
from inlay.backends.qnn.scheme import HtpScheme
from inlay.backends.qnn.spec import Hexagon
from inlay.backends.qnn.trial import try_graphs
from inlay.errors import InlayError
from inlay.files import scratch_folder
from inlay.graph.builder import tiny_model
from inlay.graph.encodings import Encoding
from inlay.graph.values import name_of
from inlay.quantize.qdq import write_qdq
from inlay.results import Ability

_FAILED = "a tiny model failed; the log has the cause"
_ABSENT = "there is none here"
_COMPILE = "compile for Hexagon"
_EMULATE = "emulate Hexagon"
_RUN_ON_NPU = "run on a Hexagon NPU"
_RUN_ON_GPU = "compile and run for an Adreno GPU"


def abilities(any_chip: Hexagon) -> Iterator[Ability]:
    model, x = tiny_model()
    whole = Encoding(np.float32(1), np.uint8(128))
    write_qdq(model, HtpScheme(any_chip, {name_of(model.graph[0]): "w8a8"}, {}, {"x": whole, "y": whole}))
    with scratch_folder() as folder:
        ir.save(model, folder / "tiny.onnx")
        np.savez(folder / "in.npz", x[None])
        try:
            has_npu = provider.has_hardware("npu")
            has_gpu = provider.has_hardware("gpu")
            chip = machine.this_chip()
            trial = Trial(graph="tiny.onnx", outputs="out.npz")
            if has_npu or provider.has_emulator():
                trial.inputs = "in.npz"
            (outcome,) = try_graphs([trial], compiler_options("npu", chip or any_chip), folder)
        except InlayError as error:
            yield Ability(_COMPILE, False, f"{error.cause} Next: {error.next_step}")
            return
        is_right = False
        if trial.inputs and not outcome.has_failed:
            with np.load(folder / "out.npz") as outputs:
                is_right = np.allclose(outputs["arr_0"][0], abs(x))

    tried = f"tried with a tiny model, QNN {provider.tool_versions()['qnn']}"
    if outcome.has_failed:
        yield Ability(_COMPILE, False, outcome.error or "a tiny model was refused")
    else:
        yield Ability(_COMPILE, True, tried)

    if not provider.has_emulator():
        yield Ability(_EMULATE, False, "Qualcomm's emulator needs x86-64 Linux or Windows")
    elif is_right:
        yield Ability(_EMULATE, True, tried)
    else:
        yield Ability(_EMULATE, False, _FAILED)

    if has_npu:
        yield _npu_ability(chip, tried, is_right=is_right)
    else:
        yield Ability(_RUN_ON_NPU, False, _ABSENT)

    if has_gpu:
        yield Ability(_RUN_ON_GPU, True, "found, and not tried")
    else:
        yield Ability(_RUN_ON_GPU, False, _ABSENT)


def _npu_ability(chip: Hexagon | None, tried: str, *, is_right: bool) -> Ability:
    """For a machine that has an NPU. `chip` is None if its name is not known."""
    if not is_right:
        detail = _FAILED
    elif chip:
        detail = f"{tried}, on {chip.name}"
    else:
        detail = f"{tried}, on {machine.processor_name() or 'this Snapdragon'}"
    if chip:
        library = provider.dsp_library(chip.htp_arch) or "the copy in the driver"
        detail += f"; the NPU's library is {library}"
    return Ability(_RUN_ON_NPU, is_right, detail)
