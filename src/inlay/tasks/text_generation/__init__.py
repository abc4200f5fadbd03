"""Text generation: a decoder as static prefill and decode graphs, judged by its predictions of the next token."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.load.options import DecoderOptions
from inlay.tasklib.chat.runner import TextRunner
from inlay.tasklib.modalities.text import Text
from inlay.tasklib.task import Task

if TYPE_CHECKING:
    from inlay.tasklib.tools import TaskTools


class TextGeneration(Task):
    name = "text-generation"
    subject = "a language model"
    takes = Text()
    usage = "use --prompt, or `generate`"
    # It is asked last, as its errors best explain a folder or a hub name that no task knows.
    rank = 200
    options = DecoderOptions
    runner = TextRunner

    def tools(self) -> TaskTools:
        from inlay.tasks.text_generation.tools import TextTools

        return TextTools()


TASK = TextGeneration()
