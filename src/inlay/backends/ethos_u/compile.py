"""Compile an int8 TFLite file with Vela, and read its estimate and its reasons."""

import configparser
import csv
import importlib.util
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import unquote

from inlay import resources
from inlay.backends.ethos_u.spec import EthosU
from inlay.backends.ethos_u.workarounds import for_a_u55_or_u65, mended, with_escaped_names
from inlay.errors import InputError, needs_micro_extra
from inlay.files import scratch_folder
from inlay.results import GraphEstimate
from inlay.tflite.objects import Flatbuffer
from inlay.tool import run_module

PACKAGE = "ethos-u-vela"
_REASON = re.compile(
    r"Warning \(supported operators\)[^\n]*? ofm: '((?:[^\n]|\n(?!Warning ))*?)'\s*\n"  # A name may have line breaks.
    r"\s*Reason: ([^\n]*(?:\n +[^\n]+)*)"
)


def require(target: EthosU) -> None:
    """Raise unless Vela is installed, and has the chip's system and its memory mode."""
    sections = _sections_of_vela_ini()
    for field, prefix in (("system_config", "System_Config."), ("memory_mode", "Memory_Mode.")):
        known = [name.removeprefix(prefix) for name in sections if name.startswith(prefix)]
        wanted = getattr(target, field)
        if wanted not in known:
            raise InputError(
                f'"{field}" of {target.name} is "{wanted}", which Vela does not have.', f"use one of {', '.join(known)}"
            )


def _sections_of_vela_ini() -> list[str]:
    package = None
    if resources.installed_version(PACKAGE):
        package = importlib.util.find_spec("ethosu")
    if package is None:
        raise needs_micro_extra("compiling for an Ethos-U needs Vela")
    config = configparser.ConfigParser()
    for folder in package.submodule_search_locations or ():
        config.read(Path(folder, "config_files", "Arm", "vela.ini"))
    return config.sections()


def compile_file(source: Path, destination: Path, target: EthosU) -> tuple[GraphEstimate, dict[str, str]]:
    """The estimate, and why each operator that stays on the CPU does, by the name of its output."""
    with scratch_folder() as folder:
        printed = _run(source.read_bytes(), folder, target)
        compiled = (folder / "model_vela.tflite").read_bytes()
        with (folder / f"model_summary_{target.system_config}.csv").open(encoding="utf-8", newline="") as file:
            summary = next(csv.DictReader(file))
    destination.write_bytes(mended(compiled))

    reasons = {}
    for tensor, reason in _REASON.findall(printed.replace("\r", "")):
        reasons[tensor] = " ".join(reason.split())
    return _estimate(summary), reasons


def _estimate(summary: Mapping[str, str]) -> GraphEstimate:
    """`summary` is the one row of Vela's table, which gives the memory that is used in KiB."""
    cycles = round(float(summary["cycles_total"]))
    bytes_read = 0
    for column, figure in summary.items():
        if column.endswith("_read_bytes") and "sram" not in column:
            bytes_read += round(float(figure))
    dram_bytes = 0
    if summary["feature_map_storage_area"] == "DRAM":
        dram_bytes = round(1024 * float(summary["dram_memory_used"]))
    return GraphEstimate(
        stand_in=None,
        cycles=cycles,
        ms=round(1000 * cycles / float(summary["core_clock"]), 4),
        bytes_read=bytes_read,
        sram_bytes=round(1024 * float(summary["sram_memory_used"])),
        dram_bytes=dram_bytes,
    )


def fast_memory_bytes(compiled: Flatbuffer) -> int:
    """The size of the NPU's cache, if it has one apart from the arena, as it does with `Dedicated_Sram`.

    Vela plans both at the arena's start. The driver moves the cache to its fast memory, but only if it was given any.
    """
    size = 0
    for operator in compiled.all_operators():
        if not operator.is_for_an_npu:
            continue
        _commands, _weights, scratch, fast_scratch = operator.given_inputs[:4]
        if fast_scratch is not scratch:
            size = max(size, fast_scratch.bytes)
    return size


def cycles_by_tensor(source: Path, target: EthosU, tensors: Collection[str]) -> Counter[str]:
    """The estimate for the NPU's work that leads to each of the file's own `tensors`."""
    rows: list[dict[str, str]] = []
    with scratch_folder() as folder:
        _run(with_escaped_names(source.read_bytes()), folder, target, "--verbose-performance")
        for path in folder.glob("*per-layer.csv"):
            with path.open(encoding="utf-8", newline="") as file:
                rows += csv.DictReader(file)
    # Vela breaks an operator into steps, of which only the last has the name of its output.
    cycles: Counter[str] = Counter()
    leads_to = None
    for row in reversed(rows):
        name = unquote(row["Name"])
        if name in tensors or leads_to is None:
            leads_to = name
        cycles[leads_to] += round(float(row["Op Cycles"]))
    return cycles


def _run(content: bytes, folder: Path, target: EthosU, *flags: str) -> str:
    """Run Vela in the folder, and return what it printed."""
    if target.core != "u85":
        content = for_a_u55_or_u65(content)
    (folder / "model.tflite").write_bytes(content)
    options = {
        "accelerator-config": f"ethos-{target.core}-{target.num_macs}",
        "config": Path("Arm", "vela.ini"),
        "system-config": target.system_config,
        "memory-mode": target.memory_mode,
        "arena-cache-size": target.sram_kb * 1024,
        "output-dir": ".",
    }
    arguments = ["model.tflite"]
    for name, value in options.items():
        arguments.append(f"--{name}={value}")
    return run_module("Vela", "ethosu.vela", [*arguments, *flags], folder)
