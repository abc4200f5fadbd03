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
            can_run = has_npu or provider.has_emulator()
            trial = Trial(graph="tiny.onnx", inputs="in.npz" if can_run else None, outputs="out.npz")
            (outcome,) = try_graphs([trial], compiler_options("npu", chip or any_chip), folder)
        except InlayError as error:
            yield Ability("compile for Hexagon", False, f"{error.cause} Next: {error.next_step}")
            return
        compiles = not outcome.error and not outcome.refused
        is_right = compiles and can_run and np.allclose(dict(np.load(folder / "out.npz"))["arr_0"][0], abs(x))

    tried = f"tried with a tiny model, QNN {provider.tool_versions()['qnn']}"
    yield Ability("compile for Hexagon", compiles, tried if compiles else outcome.error or "a tiny model was refused")
    if provider.has_emulator():
        yield Ability("emulate Hexagon", is_right, tried if is_right else _FAILED)
    else:
        yield Ability("emulate Hexagon", False, "Qualcomm's emulator needs x86-64 Linux")
    on_npu = (
        f"{tried}, on {chip.name if chip else machine.processor_name() or 'this Snapdragon'}" if is_right else _FAILED
    )
    if has_npu and chip:
        on_npu += f"; the NPU's library is {provider.dsp_library(chip.htp_arch) or 'the copy in the driver'}"
    yield Ability("run on a Hexagon NPU", has_npu and is_right, on_npu if has_npu else _ABSENT)
    yield Ability("compile and run for an Adreno GPU", has_gpu, "found, and not tried" if has_gpu else _ABSENT)
