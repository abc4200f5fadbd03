"""Try a file in a child process, before this one runs it.

A runtime aborts on scales or operands that make no sense together, as those from a user's own file may.
"""

import contextlib
import sys
from pathlib import Path

import numpy as np

from inlay.backends.tflite_runtimes.choice import open_tflite, runtime_for
from inlay.backends.tflite_runtimes.session import RunError
from inlay.errors import InputError, VendorError
from inlay.files import scratch_folder
from inlay.tool import run_module


def require_runnable(name: str, content: bytes) -> None:
    """Raises MissingKernelError, and tries nothing, if no runtime here has the file's operators."""
    runtime = runtime_for(name, content)
    with scratch_folder() as scratch:
        (scratch / "trial.tflite").write_bytes(content)
        try:
            run_module(runtime, "inlay.backends.tflite_runtimes.trial", ["trial.tflite"], scratch)
        except VendorError as error:
            raise InputError(
                f"{name} is damaged, or its scales do not fit together: {error.cause}", "quantize the float model again"
            ) from None


def main(path: str) -> None:
    try:
        session = open_tflite("it", Path(path).read_bytes())
    except VendorError as error:
        sys.exit(error.cause)
    zeros = {name: np.zeros(shape, np.float32) for name, shape in session.input_shapes.items()}
    with contextlib.suppress(RunError):  # A sound file may refuse zeros, as a division does.
        session.run(zeros)


if __name__ == "__main__":
    main(sys.argv[1])
