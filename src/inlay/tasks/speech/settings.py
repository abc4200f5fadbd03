"""What the manifest records of a speech model."""

from typing import Literal

from pydantic import PositiveInt

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Record
from inlay.models.whisper import interface
from inlay.models.whisper.features import HOP, RATE
from inlay.models.whisper.tokens import SpecialTokens
from inlay.tasklib.generation.kv_cache import CacheLayout

SAMPLES_A_POSITION = 2 * HOP  # of the encoder's, which is also the step between two times of a transcript


class SpeechSettings(Record):
    mel_bins: PositiveInt
    positions: PositiveInt  # of a window
    layers: PositiveInt  # of the decoder, as are the heads
    heads: PositiveInt
    head_size: PositiveInt
    context_length: PositiveInt
    cache_dtype: Literal["uint8", "float16", "float32"]
    tokens: SpecialTokens
    # The cached keys are columns. Bundles without this declare them with the shape of the values, which are rows.
    declares_key_columns: bool = False

    @property
    def window(self) -> int:
        """In samples."""
        return self.positions * SAMPLES_A_POSITION

    @property
    def window_seconds(self) -> float:
        return self.window / RATE

    @property
    def cache(self) -> CacheLayout:
        return CacheLayout(
            self.layers,
            self.heads,
            self.head_size,
            self.cache_dtype,
            keys_are_columns=True,
            declares_columns=self.declares_key_columns,
        )


def settings_of(bundle: Bundle) -> SpeechSettings:
    for name in (interface.ENCODER, interface.DECODER):
        if name not in bundle.manifest.components:
            raise bundle.damaged(f'"{name}" is not among the "components"')
    return bundle.parse(SpeechSettings, bundle.manifest.task.model_dump())
