"""What a decoder's bundle keeps of how it was quantized, so that its loss can be traced without the build cache."""

from pydantic import BaseModel, ConfigDict

from inlay.quantize.decoder.leveling import Gain


class DecoderRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    # These are the scale, the zero point and the bits of each tensor.
    encodings: dict[str, tuple[float, int, int]] = {}
    gains: list[Gain] = []
    # This has the gain that each scaled tensor carries.
    held_at: dict[str, str] = {}
    # These are each layer's factors, as `ConditionedWeights.layer` takes them.
    factors: list[list[float]] = []
