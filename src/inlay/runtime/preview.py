"""Look at a bundle that is to generate text before its graphs are opened, which can take minutes."""

import os
from collections.abc import Mapping
from typing import Any

from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.results import On
from inlay.tasklib.chat.prompts import Prompt
from inlay.tasklib.chat.runner import text_tools
from inlay.tasklib.generation.sampling import Sampling
from inlay.tasklib.registry import task_of
from inlay.tasks.text_generation import TASK


def preview(folder: str | os.PathLike[str], on: On, prompt: Prompt | None, options: Mapping[str, Any]) -> str:
    """Refuse a bundle, a prompt or sampling options that cannot work. Returns what would run, and where."""
    bundle = Bundle.open(folder)
    if (task := task_of(bundle)) is not TASK:
        raise task.misused()
    bundle.check_files("host")
    encoder, _ = text_tools(bundle)
    if prompt is None:
        Sampling(**{name: value for name, value in options.items() if name in Sampling.model_fields})
    else:
        encoder.question(prompt, options)
    loader = loader_for(bundle)
    return loader.describe(loader.choose_place(on))
