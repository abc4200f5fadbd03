"""Export an `nn.Module` that a caller holds. It cannot be sent to another process, so that happens in this one."""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from inlay import cache, progress
from inlay.errors import InputError, explain_os_errors
from inlay.files import scratch_folder, sha256_of_all
from inlay.load.pytorch.export import require_packages
from inlay.load.pytorch.messages import DATA_FILE, ONNX_FILE


def is_module(model: object) -> bool:
    """Whoever has a module has imported PyTorch already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


@contextlib.contextmanager
def as_file(model: Any, example_inputs: object) -> Iterator[Any]:
    """Yield a module as an ONNX file in the build cache, where `verify` finds it later. Any other model stays."""
    if not is_module(model):
        if example_inputs is not None:
            raise InputError("example_inputs are for an nn.Module.", "leave them out, and give shape= if it is needed")
        yield model
        return
    name = type(model).__name__
    if example_inputs is None:
        raise InputError(f"{name} is an nn.Module, which does not say what it takes.", "pass example_inputs=(tensor,)")
    require_packages(name, "pt2")
    from inlay.load.pytorch.child.modules import export_module

    file_name = "module.onnx"
    if name.isidentifier():
        file_name = f"{name}.onnx"
    with scratch_folder() as scratch:
        with progress.step("export from PyTorch"):
            export_module(name, model, example_inputs, scratch)
        with cache.entry(name, sha256_of_all([scratch / ONNX_FILE, scratch / DATA_FILE])) as entry:
            path = entry.folder / file_name
            with explain_os_errors(entry.folder):
                shutil.move(scratch / DATA_FILE, entry.folder / DATA_FILE)
                shutil.move(scratch / ONNX_FILE, path)
            yield path
