"""Set up a child process: it keeps to the model's own files, and to those that cannot run code."""

import gc
import os
from typing import NoReturn

from inlay.errors import InputError


def collect_garbage_seldom() -> None:
    """The libraries' imports make millions of objects that stay. Walking those again and again takes seconds."""
    gc.set_threshold(500_000)


def stay_offline() -> None:
    """The files have been fetched. Whatever else a config may name, such as a kernel or a backbone, stays on the hub.

    The libraries read this as they are imported.
    """
    os.environ["HF_HUB_OFFLINE"] = "1"


def refuse_pickles(name: str) -> None:
    import torch

    def refuse(*_arguments: object, **_options: object) -> NoReturn:
        raise InputError(f"{name} asks for a pickled file, which can run code.", "save it as safetensors")

    torch.load = refuse
