"""Which Snapdragon this machine is, as its operating system tells."""

import contextlib
import re
import sys
from pathlib import Path

from inlay.backends.qnn.spec import Hexagon
from inlay.backends.registry import built_in_targets

_SOC_FILE = Path("/sys/devices/soc0/machine")
# A PC may give only its part number. The X Plus of 10 cores is the X Elite's die, and that of 8 cores another.
_CHIP_OF_PART = {
    r"x1e\w{5}|x1p6\d{4}": "sc8380xp",
    r"x1p[24]\d{4}|x12\d{4}": "sc8340xp",
    r"x2e\d{5}": "sc8480xp",
}


def processor_name() -> str:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            import winreg

            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        return _SOC_FILE.read_text(errors="replace").strip()
    return ""


def this_chip(*others: Hexagon) -> Hexagon | None:
    """The chip that this machine has, among the built-in ones and `others`. The longest name that fits wins."""
    words = _words(processor_name())
    for part_number, chip_code in _CHIP_OF_PART.items():
        if re.search(f" ({part_number}) ", words):
            words = f" {chip_code} "
            break

    built_in = [chip for chip in built_in_targets() if isinstance(chip, Hexagon)]
    best = None
    best_length = 0
    for chip in (*others, *built_in):
        for name in (chip.name, *chip.aliases):
            if len(name) > best_length and _words(name) in words:
                best = chip
                best_length = len(name)
    return best


def _words(name: str) -> str:
    """The name in the form " snapdragon x elite x1e80100 ", so that only whole words match."""
    plain = re.sub(r"\((r|tm)\)", "", name.lower()).replace("+", " plus")
    # A part number, such as X1E-80-100, becomes one word.
    plain = re.sub(r"\b(x\d[ep]?)-(\d\d)-(\d{3})\b", r"\1\2\3", plain)
    words = re.findall(r"[a-z0-9]+", plain)
    return f" {' '.join(words)} "
