"""What a TFLite file needs of a chip's memory, and where the compiler put its operators."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from inlay.backends.micro.loader import Int8Layout
from inlay.errors import InputError, VendorError
from inlay.results import GraphEstimate, NodeVerdict, Placement
from inlay.targets.spec import Chip
from inlay.tflite.arena import estimated_arena
from inlay.tflite.flatbuffer import load
from inlay.tflite.objects import Flatbuffer

NO_ESTIMATE = GraphEstimate(None, None, None, None)


def load_compiled(output: Path) -> Flatbuffer:
    try:
        return load(output)
    except InputError as error:
        raise VendorError(f"the compiler's output is unusable: {error.cause}", "see its output in the log") from None


def with_sizes(compilers: GraphEstimate, linked: Flatbuffer, flash: int, measured_arena: int | None) -> GraphEstimate:
    """A compiler's figures, with the arena in the place of its activations: in DRAM if it has put them there, and then
    the SRAM is the NPU's cache. `flash` is the size of the file that is `linked`."""
    arena = measured_arena or estimated_arena(linked)
    sizes = replace(compilers, flash_bytes=flash, arena_bytes=arena, arena_measured=measured_arena is not None)
    return replace(sizes, dram_bytes=arena) if compilers.dram_bytes else replace(sizes, sram_bytes=arena)


def excesses(estimate: GraphEstimate, chip: Chip) -> Iterator[str]:
    """Each memory of the chip that is too small, in words that follow "it"."""
    weights = (estimate.flash_bytes or 0) + (estimate.dram_bytes or 0)
    needs = (
        ("SRAM", "sram_kb", estimate.sram_bytes or 0),
        ("DRAM" if estimate.dram_bytes else "flash", "flash_kb", weights),
    )
    for memory, field, size in needs:
        if size > (limit := getattr(chip, field)) * 1024:
            yield f'needs {size / 1024:,.0f} KiB of {memory}, and "{field}" of {chip.name} is {limit:,}'


def left_on_the_cpu(compiled: Flatbuffer) -> dict[str, str]:
    """The operators of the first subgraph that the compiler has not taken, by their labels."""
    return {each.label: each.code for each in compiled.operators if not each.is_for_an_npu}


def compilers_placement(
    compiled: Flatbuffer, layout: Int8Layout, by_rules: Iterable[NodeVerdict], compiler: str, reasons: Mapping[str, str]
) -> Placement:
    """Where a rule agrees with the compiler, its sentence and advice explain a node."""
    left = left_on_the_cpu(compiled)
    explained = {each.name: each for each in by_rules}
    found: dict[str, NodeVerdict] = {}
    for tensor, code in left.items():
        name, op = layout.origins.get(tensor, (tensor, code))
        reason = f"{compiler} leaves its {code} on the CPU" + (f": {reasons[tensor]}" if tensor in reasons else ".")
        own = NodeVerdict(name, op, "cpu", reason, "change it to fit, or accept the CPU's time", "compiler")
        found.setdefault(name, explained.get(name, own))
    partitions = sum(each.is_for_an_npu for each in compiled.all_operators())
    return Placement(max(len(layout.origins) - len(left), 0), len(found), partitions, tuple(found.values()))
