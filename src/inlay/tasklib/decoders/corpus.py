"""Text to calibrate on and to verify on: the user's file, or the project's own."""

import hashlib
import tomllib
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Literal

from inlay.bundle.manifest import Calibration
from inlay.errors import InputError
from inlay.files import read_text
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.decoders.sample_files import TextSample, parse_sample, read_groups, read_samples
from inlay.tasklib.decoders.scoring import Passage, cut_passages

MIN_CALIBRATION_TOKENS = 64
MAX_CALIBRATION_TOKENS = 12288
MAX_PROMPTS = 1000
_LONGEST_CALIBRATION_SEQUENCE = 512
# These bound each held-out sample. The most leaves room for a template's long system prompt.
_FEWEST_HELD_OUT_TOKENS = 16
_MOST_HELD_OUT_TOKENS = 384
# Some templates print today's date, and the same inputs must give the same bundle tomorrow.
_CALIBRATION_DATE = datetime(2025, 1, 1)
# This is far more than any tokenizer averages. It spares tokenizing the whole of a large file to use its start.
_MOST_CHARACTERS_A_TOKEN = 32


def read_plain_text(path: Path | None) -> str:
    """The file's text, or the project's long text, which shares no sentence with its calibration text."""
    if path:
        return _normalized(read_text(path))
    return _normalized(_packaged("verification.txt"))


def first_tokens(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    enough_characters = (count + 8) * _MOST_CHARACTERS_A_TOKEN
    return tokenizer.encode(text[:enough_characters])[:count]


def calibration_sequences(
    path: Path | None, tokenizer: Tokenizer, context_length: int, *, for_rounding: bool = False
) -> list[list[int]]:
    """The first `MAX_CALIBRATION_TOKENS` tokens of the samples, as sequences that each start an empty context."""
    longest = min(context_length, _LONGEST_CALIBRATION_SEQUENCE)
    samples = read_samples(path) if path else _built_in_samples(for_rounding)
    sequences = []
    room = MAX_CALIBRATION_TOKENS
    for sequence in _sequences(samples, tokenizer, longest):
        sequences.append(sequence[:room])
        room -= len(sequences[-1])
        if not room:
            break
    found = MAX_CALIBRATION_TOKENS - room
    if found < MIN_CALIBRATION_TOKENS:
        raise InputError(
            f"{path or 'the built-in text'} has {found} tokens; calibration needs at least {MIN_CALIBRATION_TOKENS}.",
            "give a few pages of text, or leave --calibration out to use the built-in text",
        )
    return sequences


def calibration_record(file: str | None, sequences: Sequence[Sequence[int]]) -> Calibration:
    digest = hashlib.sha256(repr(sequences).encode()).hexdigest()
    tokens = sum(len(sequence) for sequence in sequences)
    return Calibration(file=file, tokens=tokens, sha256=digest)


def held_out_passages(tokenizer: Tokenizer, context_length: int, kind: Literal["sample", "spare"]) -> list[Passage]:
    """One of the two sets of chats, prose, code and other languages that a bundle is judged on."""
    limit = min(max(2 * context_length, _FEWEST_HELD_OUT_TOKENS), _MOST_HELD_OUT_TOKENS)
    passages = []
    for record in tomllib.loads(_packaged("verification.toml"))[kind]:
        opening, tokens = _tokens(parse_sample(record, "verification.toml"), tokenizer)
        passages += cut_passages(tokens, opening, context_length, limit)
    return passages


def passages_of(path: Path | None, tokenizer: Tokenizer, context_length: int, wanted: int) -> list[Passage]:
    """The first `wanted` tokens to predict, of the file's samples or of the built-in prose."""
    samples = read_samples(path) if path else [read_plain_text(None)]
    passages = []
    for sample in samples:
        if wanted <= 0:
            break
        opening, tokens = _tokens(sample, tokenizer, wanted + 1)
        for passage in cut_passages(tokens, opening, context_length, wanted):
            passages.append(passage)
            wanted -= len(passage.tokens)
    return passages


def read_prompts(path: Path) -> dict[str, list[TextSample]]:
    """A file's prompts, by group: a line each, or records as for calibration, or a JSON object of named lists."""
    groups = {}
    for name, samples in read_groups(path).items():
        if samples:
            groups[name] = [_as_prompt(sample) for sample in samples]
    count = sum(len(prompts) for prompts in groups.values())
    if not 1 <= count <= MAX_PROMPTS:
        raise InputError(f"{path} has {count:,} prompts.", f"give from 1 to {MAX_PROMPTS:,}")
    return groups


def _as_prompt(sample: TextSample) -> TextSample:
    """The sample without the answer that it may end with."""
    if isinstance(sample, str):
        return _normalized(sample)
    if len(sample) > 1 and sample[-1]["role"] == "assistant":
        return sample[:-1]
    return sample


def _tokens(
    sample: TextSample, tokenizer: Tokenizer, most: int = MAX_CALIBRATION_TOKENS
) -> tuple[list[int], list[int]]:
    """The tokens that must open each context, and the sample's own. A chat's template has put in its opening."""
    if isinstance(sample, str):
        return tokenizer.opening, first_tokens(tokenizer, _normalized(sample), most)
    messages = [{**message, "content": _normalized(message["content"])} for message in sample]
    is_unanswered = sample[-1]["role"] != "assistant"
    return [], tokenizer.encode_chat(messages, open_answer=is_unanswered, now=_CALIBRATION_DATE)


def _sequences(samples: Sequence[TextSample], tokenizer: Tokenizer, longest: int) -> Iterator[list[int]]:
    """The samples' tokens, cut to that length. A sample is tokenized only once its sequences are asked for."""
    for sample in samples:
        opening, tokens = _tokens(sample, tokenizer)
        size = max(longest - len(opening), 1)
        for start in range(0, len(tokens), size):
            sequence = opening + tokens[start : start + size]
            yield sequence[:longest]


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _packaged(name: str) -> str:
    return resources.files(__package__).joinpath("texts", name).read_text(encoding="utf-8")


def _built_in_samples(for_rounding: bool) -> list[TextSample]:
    names = ["calibration.toml"]
    if for_rounding:
        names.append("rounding.toml")
    samples = []
    for name in names:
        for record in tomllib.loads(_packaged(name))["sample"]:
            samples.append(parse_sample(record, name))
    return samples
