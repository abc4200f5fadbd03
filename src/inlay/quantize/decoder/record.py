"""What a decoder's bundle keeps of how it was quantized, so that its loss can be traced without the build cache."""

from pydantic import BaseModel, ConfigDict

from inlay.quantize.decoder.leveling import Gain


class DecoderRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    encodings: dict[str, tuple[float, int, int]] = {}  # the scale, zero point and bits of each tensor
    gains: list[Gain] = []
    held_at: dict[str, str] = {}  # the gain that each scaled tensor carries
    factors: list[list[float]] = []  # by layer, for `ConditionedWeights.layer`
