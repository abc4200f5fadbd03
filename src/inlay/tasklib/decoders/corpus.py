"""Text to calibrate on and to verify on: the user's file, or the project's own."""

import hashlib
import itertools
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Literal

from inlay.bundle.manifest import Calibration
from inlay.errors import InputError
from inlay.files import parse_json, read_text
from inlay.load.samples.text_items import read_texts
from inlay.models.chat import Messages, checked_messages
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.decoders.scoring import Passage, cut_passages

TextSample = str | Messages

MIN_CALIBRATION_TOKENS = 64
MAX_CALIBRATION_TOKENS = 12288
MAX_PROMPTS = 1000
_LONGEST_CALIBRATION_SEQUENCE = 512
# Of each held-out sample. The most leaves room for a template's long system prompt.
_HELD_OUT_TOKENS = (16, 384)
# Some templates print today's date, and the same inputs must give the same bundle tomorrow.
_CALIBRATION_DATE = datetime(2025, 1, 1)
# Far more than any tokenizer averages. It spares tokenizing the whole of a large file to use its start.
_MOST_CHARACTERS_A_TOKEN = 32
_JSON_LINES = re.compile(r'^\ufeff*[{"].*\n\s*^\ufeff*[{"]', re.MULTILINE)  # An indented record has one such line.
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("prompt", "question", "instruction")
_ANSWER_KEYS = ("completion", "response", "answer", "output")
_TABLE_SUFFIXES = (".csv", ".tsv")
_HEADER_LINES = 4  # A title may stand above the header.
_COLUMNS_OF_A_CHAT = {*_ANSWER_KEYS, *_CONVERSATION_KEYS, "instruction"}


def read_plain_text(path: Path | None) -> str:
    """The file's text, or the project's long text, which shares no sentence with its calibration text."""
    return _tidy(read_text(path) if path else _packaged("verification.txt"))


def first_tokens(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    return tokenizer.encode(text[: (count + 8) * _MOST_CHARACTERS_A_TOKEN])[:count]


def calibration_sequences(
    path: Path | None, tokenizer: Tokenizer, context_length: int, *, for_rounding: bool = False
) -> list[list[int]]:
    """The first `MAX_CALIBRATION_TOKENS` tokens of the samples, as sequences that each start an empty context."""
    longest = min(context_length, _LONGEST_CALIBRATION_SEQUENCE)
    samples = _read_samples(path) if path else _built_in_samples(for_rounding)
    sequences = []
    room = MAX_CALIBRATION_TOKENS
    for sequence in itertools.chain.from_iterable(_sequences(sample, tokenizer, longest) for sample in samples):
        sequences.append(sequence[:room])
        room -= len(sequences[-1])
        if not room:
            break
    if (found := MAX_CALIBRATION_TOKENS - room) < MIN_CALIBRATION_TOKENS:
        raise InputError(
            f"{path or 'the built-in text'} has {found} tokens; calibration needs at least {MIN_CALIBRATION_TOKENS}.",
            "give a few pages of text, or leave --calibration out to use the built-in text",
        )
    return sequences


def calibration_record(file: str | None, sequences: Sequence[Sequence[int]]) -> Calibration:
    digest = hashlib.sha256(repr(sequences).encode()).hexdigest()
    return Calibration(file=file, tokens=sum(map(len, sequences)), sha256=digest)


def held_out_passages(tokenizer: Tokenizer, context_length: int, kind: Literal["sample", "spare"]) -> list[Passage]:
    """One of the two sets of chats, prose, code and other languages that a bundle is judged on."""
    fewest, most = _HELD_OUT_TOKENS
    limit = min(max(2 * context_length, fewest), most)
    passages = []
    for record in tomllib.loads(_packaged("verification.toml"))[kind]:
        opening, tokens = _tokens(_sample(record, "verification.toml"), tokenizer)
        passages += cut_passages(tokens, opening, context_length, limit)
    return passages


def passages_of(path: Path | None, tokenizer: Tokenizer, context_length: int, wanted: int) -> list[Passage]:
    """The first `wanted` tokens to predict, of the file's samples or of the built-in prose."""
    passages = []
    for sample in _read_samples(path) if path else [read_plain_text(None)]:
        if wanted <= 0:
            break
        opening, tokens = _tokens(sample, tokenizer, wanted + 1)
        for passage in cut_passages(tokens, opening, context_length, wanted):
            passages.append(passage)
            wanted -= len(passage.tokens)
    return passages


def read_prompts(path: Path) -> dict[str, list[TextSample]]:
    """A file's prompts, by group: a line each, or records as for calibration, or a JSON object of named lists."""
    text = read_text(path)
    if not _holds_records(path, text):
        groups: dict[str, list[TextSample]] = {"": [line for line in text.splitlines() if line.strip()]}
    elif named := _named_lists(text, path):
        groups = {
            name: [_sample(each, f'item {n} of "{name}" in {path}') for n, each in enumerate(members, start=1)]
            for name, members in named.items()
        }
    else:
        groups = {"": _read_samples(path)}
    groups = {name: list(map(_as_prompt, members)) for name, members in groups.items() if members}
    if not 1 <= (count := sum(map(len, groups.values()))) <= MAX_PROMPTS:
        raise InputError(f"{path} has {count:,} prompts.", f"give from 1 to {MAX_PROMPTS:,}")
    return groups


def _named_lists(text: str, path: Path) -> dict[str, list[object]]:
    if path.suffix.lower() != ".json" or _JSON_LINES.search(text):
        return {}
    document = parse_json(text, str(path))
    if not isinstance(document, dict) or document.keys() & set(_CONVERSATION_KEYS):
        return {}
    return document if all(isinstance(members, list) for members in document.values()) else {}


def _as_prompt(sample: TextSample) -> TextSample:
    """The sample without the answer that it may end with."""
    if isinstance(sample, str):
        return _tidy(sample)
    return sample[:-1] if len(sample) > 1 and sample[-1]["role"] == "assistant" else sample


def _tokens(
    sample: TextSample, tokenizer: Tokenizer, most: int = MAX_CALIBRATION_TOKENS
) -> tuple[list[int], list[int]]:
    """The tokens that must open each context, and the sample's own. A chat's template has put in its opening."""
    if isinstance(sample, str):
        return tokenizer.opening, first_tokens(tokenizer, _tidy(sample), most)
    tidied = [{**message, "content": _tidy(message["content"])} for message in sample]
    return [], tokenizer.encode_chat(tidied, open_answer=sample[-1]["role"] != "assistant", now=_CALIBRATION_DATE)


def _sequences(sample: TextSample, tokenizer: Tokenizer, longest: int) -> Iterator[list[int]]:
    opening, tokens = _tokens(sample, tokenizer)
    size = max(longest - len(opening), 1)
    for start in range(0, len(tokens), size):
        yield (opening + tokens[start : start + size])[:longest]


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _packaged(name: str) -> str:
    return resources.files(__package__).joinpath("texts", name).read_text(encoding="utf-8")


def _built_in_samples(for_rounding: bool) -> list[TextSample]:
    names = ["calibration.toml", *(["rounding.toml"] if for_rounding else [])]
    return [_sample(record, name) for name in names for record in tomllib.loads(_packaged(name))["sample"]]


def _holds_records(path: Path, text: str) -> bool:
    """Whether the file is a table or JSON. JSON Lines are often saved under another ending."""
    if path.suffix.lower() in (*_JSON_SUFFIXES, *_TABLE_SUFFIXES):
        return True
    lines = (line.strip() for line in text.split("\n"))
    return bool(text.strip()) and all(line.startswith('{"') and line.endswith("}") for line in lines if line)


def _of_table(path: Path, text: str) -> list[TextSample]:
    """The texts of its one column of text. To read only that of a table of questions and answers would lose half."""
    for line in text.split("\n", _HEADER_LINES)[:_HEADER_LINES]:
        cells = {cell.strip(' "').lower() for cell in re.split(r"[,;\t|]", line)}
        if columns := cells & _COLUMNS_OF_A_CHAT:
            raise InputError(
                f'{path} has a column "{min(columns)}", and a table is read as one column of texts.',
                'save each row as a line of a .jsonl file, as {"prompt": ..., "completion": ...}',
            )
        if "text" in cells:  # That is the header, and what follows are texts.
            break
    return [sample for (sample,) in read_texts(path)]


def _read_samples(path: Path) -> list[TextSample]:
    text = read_text(path)
    suffix = path.suffix.lower()
    if not _holds_records(path, text):
        return [text]
    if suffix in _TABLE_SUFFIXES:
        return _of_table(path, text)
    if suffix == ".json" and text.lstrip().startswith("["):
        records = enumerate(parse_json(text, str(path)), start=1)
        return [_sample(record, f"item {number} of {path}") for number, record in records]
    if suffix == ".json" and not _JSON_LINES.search(text):
        return [_sample(parse_json(text, str(path)), str(path))]
    # Joining files leaves their byte-order marks at the starts of lines.
    lines = ((f"line {n} of {path}", line.lstrip("\ufeff")) for n, line in enumerate(text.split("\n"), start=1))
    return [_sample(parse_json(line, where), where) for where, line in lines if line.strip()]


def _sample(record: object, where: str) -> TextSample:
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        return _conversation(record, where)
    if isinstance(record, dict):
        for key in _CONVERSATION_KEYS:
            if record.get(key) is not None:
                return _conversation(record[key], f'"{key}" on {where}')
        texts = {key: value for key, value in record.items() if isinstance(value, str)}
        if "text" in texts:
            return texts["text"]
        # Alpaca and Dolly keep the passage that an instruction is about in a field of its own.
        asked = [texts[key] for key in _QUESTION_KEYS if key in texts][:1]
        asked += [texts[key] for key in ("input", "context") if texts.get(key)]
        system = [{"role": "system", "content": texts["system"]}] if texts.get("system") else []
        answer = [{"role": "assistant", "content": texts[key]} for key in _ANSWER_KEYS if key in texts]
        if asked:
            return [*system, {"role": "user", "content": "\n\n".join(asked)}, *answer[:1]]
    raise InputError(
        f"{where} is not a calibration sample or a prompt.",
        'write each as {"text": ...}, {"messages": [...]} or {"prompt": ..., "completion": ...}',
    )


def _conversation(turns: object, where: str) -> Messages:
    return checked_messages([_message(turn, where) for turn in turns] if isinstance(turns, list) else turns, where)


def _message(turn: object, where: str) -> object:
    """A turn of ShareGPT's, or one whose content is a list of parts, as a plain message."""
    if not isinstance(turn, dict):
        return turn
    if isinstance(turn.get("from"), str):
        turn = {"role": turn["from"], "content": turn.get("value")}
    if isinstance(role := turn.get("role"), str):
        role = role.strip().lower()
        turn = {**turn, "role": _SHAREGPT_ROLES.get(role, role)}
    if not isinstance(parts := turn.get("content"), list):
        return turn
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{where} has a part that is not text.", "leave out pictures and sound")
    return {**turn, "content": "\n".join(map(str, texts))}
