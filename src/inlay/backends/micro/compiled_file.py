"""What a TFLite file needs of a chip's memory, and where the compiler put its operators."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from inlay.backends.micro.loader import Int8Layout
from inlay.errors import InputError, VendorError
from inlay.results import GraphEstimate, NodeVerdict, Placement
from inlay.targets.spec import Chip
from inlay.tflite.flatbuffer import NPU_OPERATORS, load


def uncompiled_estimate(path: Path) -> GraphEstimate:
    """The sizes of memory that the file itself shows: the most bytes alive at once, if operators run one by one."""
    file = load(path)
    end = len(file.operators)
    born = dict.fromkeys(file.inputs, 0) | {t: at for at, each in enumerate(file.operators) for t in each.outputs}
    last = {t: at for at, each in enumerate(file.operators) for t in each.inputs} | dict.fromkeys(file.outputs, end)
    changes = [0] * (end + 2)
    for tensor, start in born.items():
        changes[start] += tensor.bytes
        changes[last.get(tensor, start) + 1] -= tensor.bytes
    return GraphEstimate(None, None, None, None, max(itertools.accumulate(changes)), path.stat().st_size)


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


def compilers_placement(
    output: Path, layout: Int8Layout, by_rules: Iterable[NodeVerdict], compiler: str, reasons: Mapping[str, str]
) -> Placement:
    """Read the placement from the compiler's `output`. Where a rule agrees, its sentence and advice explain a node."""
    try:
        operators = load(output).operators
    except InputError as error:
        raise VendorError(f"the compiler's output is unusable: {error.cause}", "see its output in the log") from None
    left = {each.outputs[0].name: each.code for each in operators if each.code not in NPU_OPERATORS}
    explained = {each.name: each for each in by_rules}
    found: dict[str, NodeVerdict] = {}
    for tensor, code in left.items():
        name, op = layout.origins.get(tensor, (tensor, code))
        reason = f"{compiler} leaves its {code} on the CPU" + (f": {reasons[tensor]}" if tensor in reasons else ".")
        own = NodeVerdict(name, op, "cpu", reason, "change it to fit, or accept the CPU's time", "compiler")
        found.setdefault(name, explained.get(name, own))
    return Placement(
        max(len(layout.origins) - len(left), 0), len(found), len(operators) - len(left), tuple(found.values())
    )
