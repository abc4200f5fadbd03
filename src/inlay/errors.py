"""The errors that users see. Each names its cause and a step to take."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


# The names of Inlay's own temporary folders start with this.
SCRATCH_PREFIX = "inlay-"
_LEAST_FREE_BYTES = 2**20


class InlayError(Exception):
    """Base of every error that Inlay raises on purpose. It has the `cause`, and a `next_step` to take."""

    exit_status = 2

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.cause}\nnext: {self.next_step}"


class InputError(InlayError, ValueError):
    """A model, file, folder or option that Inlay cannot use. It is a `ValueError` too."""


class VendorError(InlayError):
    """A vendor's tool or device is missing, or failed."""

    exit_status = 3


def needs_micro_extra(what: str) -> VendorError:
    return VendorError(
        f"{what}, which is not installed.", 'install Inlay with its "micro" extra: pip install ".[micro]"'
    )


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _LEAST_FREE_BYTES


def disk_full(place: object) -> InputError:
    temporary = tempfile.gettempdir()
    if str(place) == temporary or str(place).startswith(str(Path(temporary, SCRATCH_PREFIX))):
        variable = "TMP" if os.name == "nt" else "TMPDIR"
        return InputError(
            f"the temporary folder, {temporary}, is full.", f"free some space, or set {variable} to a larger disk"
        )
    return InputError(f"the disk that holds {place} is full.", "free some space, or write to another disk")


@contextmanager
def explain_os_errors(place: object) -> Iterator[None]:
    """Turn the operating system's refusals, met while working in `place`, into errors for the user."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_full(place) from error
        raise InputError(
            f"cannot use {error.filename or place}: {error.strerror or error}.", "check the path and its permissions"
        ) from error


def describe_invalid(error: ValidationError) -> str:
    """The first few faults of a document that does not fit its schema, each with the field's name."""
    faults = []
    for fault in error.errors()[:3]:
        field = ".".join(str(part) for part in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "missing":
            faults.append(f'"{field}" is missing')
        elif fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            faults.append(f'"{field}" is not a setting that Inlay knows')
        elif not field:
            faults.append(message)
        else:
            value = repr(fault["input"])[:40]
            faults.append(f'"{field}" is {value} ({message})')
    return "; ".join(faults)
