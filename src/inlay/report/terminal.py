"""The pieces of which terminal reports are made. All is plain text, so a name with brackets is never markup."""

import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence

from inlay.results import DeviceMemory
from inlay.verdicts import Verdict

PLACES = {"device": "the device", "emulator": "the vendor's emulator", "cpu": "the reference CPU"}
Row = Sequence[str]


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot move the cursor or start a line."""
    if text.isprintable():
        return text
    pieces = []
    for character in text:
        if character.isprintable():
            pieces.append(character)
        else:
            pieces.append(repr(character)[1:-1])
    return "".join(pieces)


def table(rows: Iterable[Row]) -> str:
    cells = []
    for row in rows:
        cells.append([printable(text) for text in row])
    widths = []
    for column in zip(*cells, strict=True):
        widths.append(max(map(len, column)))
    lines = []
    for row in cells:
        padded = [text.ljust(width) for text, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(parts)


def shortened(name: str, length: int = 80) -> str:
    """For a table, as TensorFlow names a fused operator after all its parts. `--json` has the whole name."""
    if len(name) <= length:
        return name
    return f"{name[: length - 3]}..."


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def share(fraction: float) -> str:
    """The fraction as a percentage, which is 100% only if it is exactly that."""
    if fraction == 1:
        return "100%"
    return f"{min(fraction, 0.999):.1%}"


def decibels(level: float | None) -> str:
    if level is None:
        return "-"
    return f"{level:.1f} dB"


def measured(metric: str | None, value: float | None) -> str:
    if value is None:
        return f"{metric} not measured"
    return f"{metric} {value:.4g}"


def size(count: int) -> str:
    if count < 1000:
        return f"{count} bytes"
    if count < 1e6:
        return f"{count / 1e3:,.1f} kB"
    return f"{count / 1e6:,.1f} MB"


def kibibytes(count: int) -> str:
    return f"{count / 1024:,.1f} KiB"


def duration(ms: float) -> str:
    if ms >= 0.1:
        return f"{ms:,.2f} ms"
    return f"{ms:.2g} ms"


def within(seconds: float) -> str:
    """The end of a sentence on how long something took, if that was long enough to measure."""
    if not seconds:
        return ""
    return f" in {seconds:g} s"


def time_taken(seconds: Mapping[str, float]) -> str:
    """The total, and the steps that took long enough to show."""
    total = "under a second"
    if seconds["total"] > 0.5:
        total = f"{seconds['total']:.0f} s"
    steps = []
    for name, taken in seconds.items():
        if name != "total" and taken > 0.5:
            steps.append(f"{name} {taken:.0f} s")
    if not steps:
        return total
    return f"{total} ({', '.join(steps)})"


def met_or_missed(passed: bool) -> str:
    return "met" if passed else "MISSED"


def verdict_row(verdict: Verdict, reason: str) -> Row:
    if verdict == "wrong":
        return "verdict", f"WRONG. {reason}"
    return "verdict", f"{verdict}. {reason}"


def memory_row(memory: DeviceMemory) -> Row:
    parts = {
        "weights": memory.weights,
        "cache": memory.cache,
        "inputs and outputs": memory.inputs_and_outputs,
        "spill": memory.spill,
    }
    listed = ", ".join(f"{name} {size(count)}" for name, count in parts.items() if count)
    return "device memory", f"{size(memory.total)} ({listed}); a process can map {size(memory.limit)}"


def command(*words: str) -> str:
    """A command that the user can paste into this system's shell."""
    if sys.platform == "win32":
        return subprocess.list2cmdline(words)
    return shlex.join(words)
