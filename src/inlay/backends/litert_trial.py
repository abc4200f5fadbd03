"""LiteRT aborts on scales that make no sense together. A file that came quantized is first tried in a child process."""

import contextlib
import sys
from pathlib import Path

import numpy as np

from inlay.backends.litert_session import LiteRtSession, RunError
from inlay.errors import InputError, VendorError
from inlay.files import scratch_folder
from inlay.tool import run_module


def require_runnable(name: str, content: bytes) -> None:
    with scratch_folder() as scratch:
        (scratch / "trial.tflite").write_bytes(content)
        try:
            run_module("LiteRT", "inlay.backends.litert_trial", ["trial.tflite"], scratch)
        except VendorError as error:
            raise InputError(
                f"{name} is damaged, or its scales do not fit together: {error.cause}", "quantize the float model again"
            ) from None


if __name__ == "__main__":
    try:
        session = LiteRtSession("it", Path(sys.argv[1]).read_bytes())
    except VendorError as failure:
        sys.exit(failure.cause)
    with contextlib.suppress(RunError):
        session.run({name: np.zeros(shape, np.float32) for name, shape in session.input_shapes.items()})
