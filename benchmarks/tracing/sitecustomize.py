"""Python loads this at its start, in every process of a measurement. It lists the project's files that they use."""

import os
import sys

_LIST = os.environ["FIGURES_USED_FILES"]
_ROOTS = tuple(os.environ["FIGURES_ROOTS"].split(os.pathsep))
_seen = set()


def _note(event: str, arguments: tuple) -> None:
    if event == "exec":
        path = getattr(arguments[0], "co_filename", "")
    elif event == "open" and isinstance(arguments[0], str | os.PathLike):
        path = os.fspath(arguments[0])
        # Source that is only read, as for the build cache's key, computes nothing.
        if path.endswith((".py", ".pyc")) or "__pycache__" in path:
            return
    else:
        return
    if path.startswith(_ROOTS) and path not in _seen:
        _seen.add(path)
        # It is written at once, as a vendor's worker may be killed.
        with open(_LIST, "a", encoding="utf-8") as file:  # noqa: PTH123
            file.write(f"{path}\n")


sys.addaudithook(_note)
