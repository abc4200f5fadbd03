"""Names for new tensors and nodes."""

from collections.abc import Iterable


class UniqueNames:
    def __init__(self, taken: Iterable[str]) -> None:
        # Each name that is taken has the last number that was tried as its suffix.
        self._last_suffix = dict.fromkeys(taken, 1)

    def claim(self, wanted: str) -> str:
        """The name itself if it is free, and else the name with a number after it."""
        name = wanted
        while name in self._last_suffix:
            self._last_suffix[wanted] += 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._last_suffix[name] = 1
        return name
