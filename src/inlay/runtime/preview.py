"""Look at a bundle that is to generate text before its graphs are opened, which can take minutes."""

import os
from collections.abc import Mapping
from typing import Any

from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.results import On
from inlay.tasklib.chat.prompts import Prompt
from inlay.tasklib.registry import task_of
from inlay.tasklib.verbs import Generates


def preview(folder: str | os.PathLike[str], on: On, prompt: Prompt | None, options: Mapping[str, Any]) -> str:
    """Refuse a bundle, a prompt or sampling options that cannot work. Returns what would run, and where."""
    bundle = Bundle.open(folder)
    task = task_of(bundle)
    if not issubclass(task.runner, Generates):
        raise task.misused()
    task.runner.check_request(bundle, prompt, options)
    loader = loader_for(bundle)
    return loader.describe(loader.choose_place(on))
