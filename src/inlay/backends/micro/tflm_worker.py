"""The child process that runs files on TensorFlow Lite Micro, which prints from C, and aborts on a failed check.

python -m inlay.backends.micro.tflm_worker NAME ARENA_BYTES [NAME ARENA_BYTES ...]

NAME.tflite is run on each row of the arrays in NAME.npz, in order. NAME.out.npz gets its outputs, and NAME.log all
that it printed. If there are no arrays, NAME.arena gets the size of the least arena that will do.
"""

import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

_ARENA_STEP = 64  # bytes, to which the least arena is found


def _interpreter(content: bytes, arena_bytes: int) -> Any:
    return importlib.import_module("tflite_micro").runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)


def _fits(content: bytes, arena_bytes: int) -> bool:
    """Tried in a fork, as some kernels do not check that they got their memory."""
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        try:
            _interpreter(content, arena_bytes)
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(child, 0)[1]


def least_arena(content: bytes, used: int, enough: int) -> int:
    """The allocator reports what is `used` in the end, and can need more while it plans."""
    too_small, size = used - 1, used + _ARENA_STEP
    while size < enough and not _fits(content, size):
        too_small, size = size, min(used + 4 * (size - used), enough)
    while size - too_small > _ARENA_STEP + 1:
        middle = (too_small + size) // 2
        too_small, size = (too_small, middle) if _fits(content, middle) else (middle, size)
    return size


def run(name: str, arena_bytes: int) -> None:
    content = Path(f"{name}.tflite").read_bytes()
    interpreter = _interpreter(content, arena_bytes)
    model = importlib.import_module("tflite_micro").runtime.schema_fb.Model.GetRootAs(content, 0)
    runs = []
    for feeds in zip(*np.load(f"{name}.npz").values(), strict=True):
        for index, array in enumerate(feeds):
            interpreter.set_input(np.asarray(array), index)
        interpreter.invoke()
        runs.append([interpreter.get_output(index).copy() for index in range(model.Subgraphs(0).OutputsLength())])
    if not runs:
        interpreter.print_allocations()
        if used := re.search(rb"Arena allocation total (\d+) bytes", Path(f"{name}.log").read_bytes()):
            Path(f"{name}.arena").write_bytes(b"%d" % least_arena(content, int(used[1]), arena_bytes))
    np.savez(f"{name}.out.npz", *map(np.stack, zip(*runs, strict=True)))


def main(*arguments: str) -> None:
    for name, arena_bytes in zip(arguments[::2], arguments[1::2], strict=True):
        with Path(f"{name}.log").open("wb") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
            try:
                run(name, int(arena_bytes))
            except (RuntimeError, ValueError) as error:
                print(error, file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
