"""The options by which tokens are chosen, and their limits, which hold for a caller and for a model's own files."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from inlay.errors import InputError

MAX_LOGIT_BIAS = 100
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_TOP_LOGPROBS = 20


def _as_int(value: object) -> object:
    """NumPy's integers are whole numbers too, which pydantic's strict mode does not know."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    return value


_NumpyIntegers = BeforeValidator(_as_int)
_Integer = Annotated[int, _NumpyIntegers]

TokenLimit = Annotated[int, Field(ge=1), _NumpyIntegers]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopK = Annotated[int, Field(ge=0), _NumpyIntegers]
Probability = Annotated[float, Field(ge=0, le=1)]
AdditivePenalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), _NumpyIntegers]
LogitBias = Annotated[float, Field(ge=-MAX_LOGIT_BIAS, le=MAX_LOGIT_BIAS)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class SamplingOptions(BaseModel):
    """A caller's options. A field's description is the next step of the error for a bad value."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    max_tokens: TokenLimit | None = Field(default=None, description="give a whole number, 1 or more")
    # With no temperature the choice is greedy, unless top_k, top_p or min_p asks for sampling.
    temperature: Temperature | None = Field(default=None, description="give a number from 0 to 100")
    top_k: TopK | None = Field(default=None, description="give a whole number, 1 or more, or 0 for no limit")
    top_p: Probability | None = Field(default=None, description="give a number from 0 to 1")
    seed: _Integer | None = Field(default=None, description="give a whole number")
    min_p: Probability | None = Field(default=None, description="give a number from 0 to 1")
    # These two count the answer's tokens, as OpenAI's do.
    frequency_penalty: AdditivePenalty | None = Field(default=None, description="give a number from -2 to 2")
    presence_penalty: AdditivePenalty | None = Field(default=None, description="give a number from -2 to 2")
    # This counts the prompt's tokens too, as that of `transformers` does.
    repetition_penalty: RepetitionPenalty | None = Field(
        default=None, description="give a number from 0.01 to 100, where 1 changes nothing"
    )
    # So many of the likeliest tokens are recorded beside each chosen one.
    top_logprobs: TopLogprobs | None = Field(
        default=None, description=f"give a whole number from 0 to {MAX_TOP_LOGPROBS}"
    )
    logprobs: bool | None = Field(default=None, description="give True, and a number as top_logprobs")
    logit_bias: Mapping[_Integer, LogitBias] | None = Field(
        default=None, description=f"map token ids to numbers from -{MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}"
    )
    stop: StopString | Annotated[Sequence[StopString], Field(max_length=MAX_STOP_STRINGS)] | None = Field(
        default=None, description=f"give up to {MAX_STOP_STRINGS} texts of up to {MAX_STOP_LENGTH} characters"
    )

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            next_step = str(SamplingOptions.model_fields[name].description)
            raise InputError(f"{name} is {repr(options[name])[:60]}.", next_step) from None
