"""Text generation: a decoder as static prefill and decode graphs, judged by its predictions of the next token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.tasklib.chat.runner import TextRunner
from inlay.tasklib.generation.settings import settings_of
from inlay.tasklib.modalities.text import Text
from inlay.tasklib.task import Runner, SessionScope, Task

if TYPE_CHECKING:
    from inlay.tasklib.tools import TaskTools


class TextGeneration(Task):
    name = "text-generation"
    subject = "a language model"
    takes = Text()
    usage = "use --prompt, or `generate`"
    merges_adapters = True
    served_as = "chat"
    rank = 200  # It is asked last, as its errors best explain a folder or a hub name that no task knows.

    def tools(self) -> TaskTools:
        from inlay.tasks.text_generation.tools import TextTools

        return TextTools(self)

    def runner(self, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> Runner:
        return TextRunner(self, bundle, loaded, scope)

    def components_to_run(self, bundle: Bundle, *, drafts: bool) -> Sequence[str]:
        return settings_of(bundle).components_to_run(drafts=drafts)

    def can_draft(self, bundle: Bundle) -> bool:
        return settings_of(bundle).draft_length > 0


TASK = TextGeneration()
