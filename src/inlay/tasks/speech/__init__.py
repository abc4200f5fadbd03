"""Speech to text: Whisper's encoder and decoder as static graphs, judged by the words that they hear."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.load.options import NodeOptions
from inlay.tasklib.modalities.sound import Sound
from inlay.tasklib.task import Task
from inlay.tasks.speech.runner import SpeechRunner

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained
    from inlay.tasklib.tools import TaskTools


class SpeechToText(Task):
    name = "speech-to-text"
    subject = "a speech model"
    takes = Sound()
    usage = "use --input, `predict` or `transcribe`"
    options = NodeOptions
    runner = SpeechRunner

    def tools(self) -> TaskTools:
        from inlay.tasks.speech.tools import SpeechTools

        return SpeechTools(self.name)

    def suits(self, model: Pretrained) -> bool:
        return model.is_whisper


TASK = SpeechToText()
