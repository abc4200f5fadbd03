"""Which Snapdragon this machine is, as its operating system tells."""

import contextlib
import re
import sys
from pathlib import Path

from inlay.backends.qnn import BACKEND
from inlay.backends.qnn.spec import Hexagon

_SOC_FILE = Path("/sys/devices/soc0/machine")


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
    chips = (*others, *BACKEND.chips)
    matches = [(len(name), chip) for chip in chips for name in (chip.name, *chip.aliases) if _words(name) in words]
    return max(matches, key=lambda match: match[0])[1] if matches else None


def _words(name: str) -> str:
    """The name in the form " snapdragon x elite x1e80100 ", so that only whole words match."""
    plain = re.sub(r"\((r|tm)\)", "", name.lower()).replace("+", " plus")
    return f" {' '.join(re.findall(r'[a-z0-9]+', plain))} "
