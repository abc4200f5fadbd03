"""Speech to text: Whisper's encoder and decoder as static graphs, judged by the words that they hear."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.tasklib.modalities.sound import Sound
from inlay.tasklib.task import Runner, SessionScope, Task
from inlay.tasks.speech.runner import SpeechRunner

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained
    from inlay.tasklib.tools import TaskTools


class SpeechToText(Task):
    name = "speech-to-text"
    subject = "a speech model"
    takes = Sound()
    usage = "use --input, `predict` or `transcribe`"
    served_as = "transcriptions"

    def tools(self) -> TaskTools:
        from inlay.tasks.speech.tools import SpeechTools

        return SpeechTools(self)

    def runner(self, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> Runner:
        return SpeechRunner(self, bundle, loaded, scope)

    def suits(self, model: Pretrained) -> bool:
        return model.is_whisper


TASK = SpeechToText()
