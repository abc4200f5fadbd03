"""A runtime aborts on scales or operands that make no sense together. So a file that holds any of the user's own is
first tried in a child process."""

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


if __name__ == "__main__":
    try:
        session = open_tflite("it", Path(sys.argv[1]).read_bytes())
    except VendorError as failure:
        sys.exit(failure.cause)
    with contextlib.suppress(RunError):
        session.run({name: np.zeros(shape, np.float32) for name, shape in session.input_shapes.items()})
