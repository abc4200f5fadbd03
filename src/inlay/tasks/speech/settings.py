"""What the manifest records of a speech model."""

from pydantic import Field, PositiveInt

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Record
from inlay.models.states import StateSpec, StateType, total_bytes
from inlay.models.whisper import interface
from inlay.models.whisper.features import HOP, RATE
from inlay.models.whisper.tokens import SpecialTokens

# One of the encoder's positions has so many samples. That is also the step between two times of a transcript.
SAMPLES_A_POSITION = 2 * HOP


class SpeechSettings(Record):
    mel_bins: PositiveInt
    # The encoder has so many positions for a window.
    positions: PositiveInt
    context_length: PositiveInt
    states: tuple[StateSpec, ...] = Field(min_length=1)
    tokens: SpecialTokens

    @property
    def window(self) -> int:
        """The length of a window, in samples."""
        return self.positions * SAMPLES_A_POSITION

    @property
    def window_seconds(self) -> float:
        return self.window / RATE

    @property
    def longest_prompt(self) -> int:
        """With the mark before it, a prompt may fill half of the cache. The window's own text needs the rest."""
        return self.context_length // 2 - 1

    @property
    def caches(self) -> list[StateSpec]:
        """The states of the decoder's own tokens, without those that the encoder gives."""
        return [state for state in self.states if state.kind != "cross_attention"]

    @property
    def cache_bytes(self) -> int:
        return total_bytes(self.caches, self.context_length)

    @property
    def cache_dtype(self) -> StateType:
        return self.states[0].dtype


def settings_of(bundle: Bundle) -> SpeechSettings:
    for name in (interface.ENCODER, interface.DECODER):
        if name not in bundle.manifest.components:
            raise bundle.damaged(f'"{name}" is not among the "components"')
    return bundle.parse(SpeechSettings, bundle.manifest.task.model_dump())
