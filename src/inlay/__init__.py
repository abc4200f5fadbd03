"""Inlay puts neural networks on edge NPUs. What this module exports is the whole public Python API."""

import importlib
import os
from typing import TYPE_CHECKING

from inlay.errors import InlayError, InputError, VendorError
from inlay.version import __version__

if TYPE_CHECKING:
    from inlay.backends.registry import Target
    from inlay.pipeline.build import build
    from inlay.pipeline.check import check
    from inlay.pipeline.verify import verify
    from inlay.runtime.session import Session

__all__ = ["InlayError", "InputError", "Session", "Target", "VendorError", "__version__", "build", "check", "verify"]

# ONNX Runtime reads this when it is imported. Using Inlay should not report to a third party.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Loaded on first use, so that `--help` is instant and an application that only runs bundles loads no build step.
_HOMES = {
    "Session": "inlay.runtime.session",
    "Target": "inlay.backends.registry",
    "build": "inlay.pipeline.build",
    "check": "inlay.pipeline.check",
    "verify": "inlay.pipeline.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'inlay' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)
