"""A Whisper checkpoint: its sizes, its weights, and what its tokens mean."""

import re
from dataclasses import dataclass

from pydantic import BaseModel, NonNegativeInt, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.files import sha256_of_all
from inlay.graph.arrays import Floats
from inlay.load.checkpoint import SafetensorsCheckpoint, shard_names
from inlay.load.pretrained import Pretrained
from inlay.load.source import CONFIG
from inlay.models import tokenizer
from inlay.models.whisper import features
from inlay.models.whisper.config import WhisperConfig
from inlay.models.whisper.tokens import SpecialTokens

_GENERATION = "generation_config.json"
_FEATURES = "preprocessor_config.json"
_LEAST_MULTILINGUAL_VOCABULARY = 51865


class _Generation(BaseModel):
    is_multilingual: bool | None = None
    suppress_tokens: list[NonNegativeInt] | None = None
    max_initial_timestamp_index: NonNegativeInt | None = None


@dataclass(frozen=True)
class Whisper:
    files: Pretrained
    config: WhisperConfig
    tokenizer: tokenizer.Tokenizer
    tokens: SpecialTokens

    def weights(self) -> dict[str, Floats]:
        self.files.weight_files()
        folder = self.files.source.folder
        checkpoint = SafetensorsCheckpoint(folder, shard_names(folder), self.files.name)
        stored = {name.removeprefix("model."): name for name in checkpoint.shapes}
        for name, shape in (shapes := self.config.weight_shapes()).items():
            if name not in stored or checkpoint.shapes[stored[name]] != shape:
                raise InputError(
                    f'{self.files.name} has no tensor "{name}" of the shape {list(shape)} that its {CONFIG} implies.',
                    "fetch both files again",
                )
        return {name: checkpoint.read(stored[name]) for name in shapes}

    def sha256(self) -> str | None:
        """Of a local model's files. The hub's commit says as much of its own."""
        folder = self.files.source.folder
        return None if self.files.source.revision else sha256_of_all(folder / n for n in (CONFIG, *shard_names(folder)))


def open_whisper(model: Pretrained) -> Whisper:
    model.source.fetch([*tokenizer.FILES, _GENERATION], are_small=True)
    try:
        config = WhisperConfig.model_validate(model.config)
        generation = _Generation.model_validate(model.config | model.settings(_GENERATION))
    except ValidationError as error:
        raise InputError(
            f"in the config of {model.name}, {describe_invalid(error)}.", "compare it with that of openai/whisper-tiny"
        ) from None
    usual = {"sampling_rate": features.RATE, "hop_length": features.HOP, "n_fft": features.FFT}
    for name, value in model.settings(_FEATURES).items():
        if usual.get(name, value) != value:
            raise InputError(
                f'"{name}" of {model.name} is {value!r}, and Inlay computes features with {usual[name]}.',
                "use a model with Whisper's usual features",
            )
    codec = tokenizer.Tokenizer(model.source.folder)
    return Whisper(model, config, codec, _special_tokens(model.name, codec.added_tokens, config, generation))


def _special_tokens(name: str, added: dict[str, int], config: WhisperConfig, generation: _Generation) -> SpecialTokens:
    ids = {match[1]: number for token, number in added.items() if (match := re.fullmatch(r"<\|([a-z]+)\|>", token))}
    for needed in ("endoftext", "startoftranscript", "transcribe", "notimestamps"):
        if ids.get(needed, config.vocab_size) >= config.vocab_size - 1:
            raise InputError(
                f"the tokenizer of {name} has no <|{needed}|> among the model's tokens.", "fetch both again"
            )
    is_multilingual = generation.is_multilingual
    if is_multilingual is None:
        is_multilingual = config.vocab_size >= _LEAST_MULTILINGUAL_VOCABULARY
    return SpecialTokens(
        start=ids["startoftranscript"],
        end=ids["endoftext"],
        transcribe=ids["transcribe"],
        no_speech=ids["notimestamps"] - 1,
        first_time=ids["notimestamps"] + 1,
        latest_start=generation.max_initial_timestamp_index,
        languages={code: token for code, token in ids.items() if len(code) <= 3 and is_multilingual},
        suppressed=tuple(token for token in generation.suppress_tokens or () if token < ids["endoftext"]),
    )
