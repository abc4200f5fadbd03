"""The child process that runs files on TensorFlow Lite Micro, which prints from C, and aborts on a failed check.

python -m inlay.backends.micro.tflm_worker NAME ARENA_BYTES [NAME ARENA_BYTES ...]

NAME.tflite is run on each row of the arrays in NAME.npz, in order. NAME.out.npz gets its outputs, and NAME.log all
that it printed. If there are no arrays, NAME.arena gets the size of the least arena that will do.
"""

import importlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The least arena is found to within this many bytes.
_ARENA_STEP = 64


def save_runs(path: Path, runs: Sequence[Sequence[NDArray[Any]]]) -> None:
    """Write an array for each tensor, which has a row for each run."""
    stacks = []
    if runs:
        for index in range(len(runs[0])):
            stacks.append(np.stack([run[index] for run in runs]))
    np.savez(path, *stacks)


def load_runs(path: Path) -> list[list[NDArray[Any]]]:
    """The tensors of each run, from a file of `save_runs`."""
    with np.load(path) as archive:
        stacks = list(archive.values())
    runs = []
    if stacks:
        for row in range(len(stacks[0])):
            runs.append([np.asarray(stack[row]) for stack in stacks])
    return runs


def _interpreter(content: bytes, arena_bytes: int) -> Any:
    return importlib.import_module("tflite_micro").runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)


def _fits(content: bytes, arena_bytes: int) -> bool:
    """It is tried in a fork, as some kernels do not check that they got their memory."""
    child = os.fork()
    if child == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        try:
            _interpreter(content, arena_bytes)
            os._exit(0)
        finally:
            os._exit(1)
    _, status = os.waitpid(child, 0)
    return status == 0


def least_arena(content: bytes, used: int, enough: int) -> int:
    """The allocator reports what is `used` in the end, and can need more while it plans.

    So the margin grows until the arena fits, and a bisection then narrows it.
    """
    too_small = used - 1
    size = used + _ARENA_STEP
    while size < enough and not _fits(content, size):
        too_small = size
        size = min(used + 4 * (size - used), enough)
    while size - too_small > _ARENA_STEP + 1:
        middle = (too_small + size) // 2
        if _fits(content, middle):
            size = middle
        else:
            too_small = middle
    return size


def run(name: str, arena_bytes: int) -> None:
    content = Path(f"{name}.tflite").read_bytes()
    interpreter = _interpreter(content, arena_bytes)
    model = importlib.import_module("tflite_micro").runtime.schema_fb.Model.GetRootAs(content, 0)
    output_count = model.Subgraphs(0).OutputsLength()

    outputs = []
    for feeds in load_runs(Path(f"{name}.npz")):
        for index, array in enumerate(feeds):
            interpreter.set_input(array, index)
        interpreter.invoke()
        outputs.append([interpreter.get_output(index).copy() for index in range(output_count)])

    if not outputs:
        interpreter.print_allocations()
        total = re.search(rb"Arena allocation total (\d+) bytes", Path(f"{name}.log").read_bytes())
        if total is not None:
            least = least_arena(content, int(total[1]), arena_bytes)
            Path(f"{name}.arena").write_text(str(least), encoding="ascii")
    save_runs(Path(f"{name}.out.npz"), outputs)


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
