"""Where the output of vendor libraries goes."""

import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path

import platformdirs

_LOGS_KEPT = 20


@functools.cache
def vendor_log() -> Path:
    """This process's log file. It lies outside the bundle, so that it outlives a failed build."""
    name = f"inlay-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    folder = Path(os.environ.get("INLAY_LOG_DIR") or platformdirs.user_log_dir("inlay", appauthor=False)).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    except OSError:  # A read-only home must not stop the work.
        descriptor, fallback = tempfile.mkstemp(suffix=f"-{name}")
        os.close(descriptor)
        return Path(fallback)
    for old in sorted(folder.glob("inlay-*-*-*.log"))[:-_LOGS_KEPT]:
        with contextlib.suppress(OSError):
            old.unlink()
    return folder / name
