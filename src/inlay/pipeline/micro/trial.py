"""For `inlay check`: write a planned graph with no data, and see what the compiler makes of it."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import NamedTuple

from inlay import progress
from inlay.bundle.manifest import Int8File
from inlay.errors import explain_os_errors
from inlay.pipeline.micro import int8_file
from inlay.pipeline.micro.compile import compile_file, compiler_version, cpu_warnings, require_compiler, too_large
from inlay.pipeline.network.plans import Plan
from inlay.targets import EthosU, Micro
from inlay.tflite.flatbuffer import has_litert, require_litert


class Foresight(NamedTuple):
    record: Int8File | None  # None if no file could be written
    is_compilers: bool
    warnings: list[str]


def foresee(plan: Plan, target: Micro, *, ask_compiler: bool) -> Foresight:
    """Vela takes about a second, so it is asked wherever it is installed."""
    plan.decide()
    if ask_compiler:
        require_litert()
    if blocked := len({verdict.name for verdict in int8_file.unwritable(plan)}):
        return Foresight(
            None, False, [f"Int8 TFLite cannot hold {blocked:,} of the nodes, so `build` will refuse the model."]
        )
    if not has_litert():
        return Foresight(None, False, ['Without the "micro" extra there is only the rules\' word, and no estimate.'])
    compiles = ask_compiler or (isinstance(target, EthosU) and bool(compiler_version(target)))
    if compiles:
        require_compiler(target)
    plan.assume_ranges()
    with (
        progress.step("ask the compiler" if compiles else "check the sizes"),
        explain_os_errors(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="inlay-") as scratch,
    ):
        source = Path(scratch, "model.tflite")
        record = int8_file.write_int8_file(plan, int8_file.quantize(plan, target), source)
        record = compile_file(source, source.with_stem("compiled") if compiles else None, record, target)
    excesses = too_large(record.estimate, target) if record.estimate else ()
    warnings = [f"The model is too large, so `build` will refuse it: it {excess}." for excess in excesses]
    if not compiles and not isinstance(target, EthosU):
        warnings.append("Placement follows published rules, and was not confirmed by NXP's converter.")
    return Foresight(record, compiles, [*warnings, *cpu_warnings(len(record.fallbacks), record.estimate)])
