"""Keep a child process to the model's own files, and to those that cannot run code."""

import os
from typing import NoReturn

from inlay.errors import InputError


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
