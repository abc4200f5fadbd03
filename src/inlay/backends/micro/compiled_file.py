"""What a TFLite file needs of a chip's memory, and where the compiler put its operators."""

from collections.abc import Iterable, Mapping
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


def with_sizes(estimate: GraphEstimate, linked: Flatbuffer, flash: int, measured_arena: int | None) -> GraphEstimate:
    """A compiler's estimate, with the arena in the place of its activations.

    The arena is in DRAM if the compiler has put them there, and then the SRAM is the NPU's cache. `flash` is the size
    of the file that is `linked`.
    """
    arena = measured_arena or estimated_arena(linked)
    sized = replace(estimate, flash_bytes=flash, arena_bytes=arena, arena_measured=measured_arena is not None)
    if estimate.dram_bytes:
        return replace(sized, dram_bytes=arena)
    return replace(sized, sram_bytes=arena)


def excesses(estimate: GraphEstimate, chip: Chip) -> list[str]:
    """Each memory of the chip that is too small, in words that follow "it"."""
    needs = [("SRAM", "sram_kb", estimate.sram_bytes or 0)]
    file_bytes = estimate.flash_bytes or 0
    if estimate.dram_bytes:  # The file and the arena then share the memory that "flash_kb" stands for.
        needs.append(("DRAM", "flash_kb", file_bytes + estimate.dram_bytes))
    else:
        needs.append(("flash", "flash_kb", file_bytes))

    found = []
    for memory, field, size in needs:
        limit = getattr(chip, field)
        if size > limit * 1024:
            found.append(f'needs {size / 1024:,.0f} KiB of {memory}, and "{field}" of {chip.name} is {limit:,}')
    return found


def left_on_the_cpu(compiled: Flatbuffer) -> dict[str, str]:
    """The codes of the first subgraph's operators that the compiler has not taken, by their labels."""
    return {operator.label: operator.code for operator in compiled.operators if not operator.is_for_an_npu}


def compilers_placement(
    compiled: Flatbuffer, layout: Int8Layout, by_rules: Iterable[NodeVerdict], compiler: str, reasons: Mapping[str, str]
) -> Placement:
    """Where a rule agrees with the compiler, its sentence and advice explain a node."""
    on_cpu = left_on_the_cpu(compiled)
    rules_verdicts = {verdict.name: verdict for verdict in by_rules}
    fallbacks: dict[str, NodeVerdict] = {}
    for label, code in on_cpu.items():
        name, op_type = layout.origins.get(label, (label, code))
        if name in fallbacks:
            continue
        if name in rules_verdicts:
            fallbacks[name] = rules_verdicts[name]
            continue
        if label in reasons:
            reason = f"{compiler} leaves its {code} on the CPU: {reasons[label]}"
        else:
            reason = f"{compiler} leaves its {code} on the CPU."
        advice = "change it to fit, or accept the CPU's time"
        fallbacks[name] = NodeVerdict(name, op_type, "cpu", reason, advice, "compiler")

    npu_nodes = max(len(layout.origins) - len(on_cpu), 0)
    partitions = sum(operator.is_for_an_npu for operator in compiled.all_operators())
    return Placement(npu_nodes, len(fallbacks), partitions, tuple(fallbacks.values()))
