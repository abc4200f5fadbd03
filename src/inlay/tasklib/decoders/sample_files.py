"""Read texts and chats from a user's file: plain text, a table, JSON or JSON Lines, in the common datasets' shapes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from inlay.errors import InputError
from inlay.files import parse_json, read_text
from inlay.load.samples.text_items import read_texts
from inlay.models.chat import Messages, checked_messages

TextSample = str | Messages

# JSON Lines have several lines that start a record. An indented record has only one.
_JSON_LINES = re.compile(r'^\ufeff*[{"].*\n\s*^\ufeff*[{"]', re.MULTILINE)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("prompt", "question", "instruction")
# Alpaca and Dolly keep the passage that an instruction is about in a field of its own.
_PASSAGE_KEYS = ("input", "context")
_ANSWER_KEYS = ("completion", "response", "answer", "output")
_TABLE_SUFFIXES = (".csv", ".tsv")
# A title may stand above a table's header.
_HEADER_LINES = 4
_COLUMNS_OF_A_CHAT = {*_ANSWER_KEYS, *_CONVERSATION_KEYS, "instruction"}


def read_samples(path: Path) -> list[TextSample]:
    """The file's records, or its whole text as one sample."""
    text = read_text(path)
    suffix = path.suffix.lower()
    if not _holds_records(path, text):
        return [text]
    if suffix in _TABLE_SUFFIXES:
        return _read_table(path, text)
    if suffix == ".json" and text.lstrip().startswith("["):
        records = parse_json(text, str(path))
        return [parse_sample(record, f"item {number} of {path}") for number, record in enumerate(records, start=1)]
    if suffix == ".json" and not _JSON_LINES.search(text):
        return [parse_sample(parse_json(text, str(path)), str(path))]
    return _read_json_lines(path, text)


def read_groups(path: Path) -> dict[str, list[TextSample]]:
    """The named lists of a JSON object. Any other file is one group with no name, of its records or of its lines."""
    text = read_text(path)
    if not _holds_records(path, text):
        return {"": [line for line in text.splitlines() if line.strip()]}
    named_lists = _named_lists(text, path)
    if not named_lists:
        return {"": read_samples(path)}
    groups: dict[str, list[TextSample]] = {}
    for name, records in named_lists.items():
        groups[name] = []
        for number, record in enumerate(records, start=1):
            groups[name].append(parse_sample(record, f'item {number} of "{name}" in {path}'))
    return groups


def parse_sample(record: object, where: str) -> TextSample:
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
        messages = _question_and_answer(texts)
        if messages:
            return messages
    raise InputError(
        f"{where} is not a calibration sample or a prompt.",
        'write each as {"text": ...}, {"messages": [...]} or {"prompt": ..., "completion": ...}',
    )


def _holds_records(path: Path, text: str) -> bool:
    """Whether the file is a table or JSON. JSON Lines are often saved under another ending."""
    if path.suffix.lower() in (*_JSON_SUFFIXES, *_TABLE_SUFFIXES):
        return True
    if not text.strip():
        return False
    for line in text.split("\n"):
        line = line.strip()
        is_record = line.startswith('{"') and line.endswith("}")
        if line and not is_record:
            return False
    return True


def _named_lists(text: str, path: Path) -> dict[str, list[object]]:
    """The file's JSON object, if that holds only lists and is no conversation. Otherwise the result is empty."""
    if path.suffix.lower() != ".json" or _JSON_LINES.search(text):
        return {}
    document = parse_json(text, str(path))
    if not isinstance(document, dict) or document.keys() & set(_CONVERSATION_KEYS):
        return {}
    if not all(isinstance(members, list) for members in document.values()):
        return {}
    return document


def _read_json_lines(path: Path, text: str) -> list[TextSample]:
    samples = []
    for number, line in enumerate(text.split("\n"), start=1):
        # Joining files leaves their byte-order marks at the starts of lines.
        line = line.lstrip("\ufeff")
        if line.strip():
            where = f"line {number} of {path}"
            samples.append(parse_sample(parse_json(line, where), where))
    return samples


def _read_table(path: Path, text: str) -> list[TextSample]:
    """The texts of its one column of text. To read only that of a table of questions and answers would lose half."""
    for line in text.split("\n", _HEADER_LINES)[:_HEADER_LINES]:
        cells = {cell.strip(' "').lower() for cell in re.split(r"[,;\t|]", line)}
        chat_columns = cells & _COLUMNS_OF_A_CHAT
        if chat_columns:
            raise InputError(
                f'{path} has a column "{min(chat_columns)}", and a table is read as one column of texts.',
                'save each row as a line of a .jsonl file, as {"prompt": ..., "completion": ...}',
            )
        if "text" in cells:
            # That is the header, and what follows are texts.
            break
    return [sample for (sample,) in read_texts(path)]


def _question_and_answer(texts: Mapping[str, str]) -> Messages:
    """The chat of a record whose fields are a question and perhaps its answer. With no question it is empty."""
    asked = []
    question = _first_given(texts, _QUESTION_KEYS)
    if question is not None:
        asked.append(question)
    for key in _PASSAGE_KEYS:
        if texts.get(key):
            asked.append(texts[key])
    if not asked:
        return []

    messages = []
    if texts.get("system"):
        messages.append({"role": "system", "content": texts["system"]})
    messages.append({"role": "user", "content": "\n\n".join(asked)})
    answer = _first_given(texts, _ANSWER_KEYS)
    if answer is not None:
        messages.append({"role": "assistant", "content": answer})
    return messages


def _first_given(texts: Mapping[str, str], keys: Sequence[str]) -> str | None:
    for key in keys:
        if key in texts:
            return texts[key]
    return None


def _conversation(turns: object, where: str) -> Messages:
    if isinstance(turns, list):
        turns = [_message(turn, where) for turn in turns]
    return checked_messages(turns, where)


def _message(turn: object, where: str) -> object:
    """A turn of ShareGPT's, or one whose content is a list of parts, as a plain message."""
    if not isinstance(turn, dict):
        return turn
    message = dict(turn)
    if isinstance(turn.get("from"), str):
        message = {"role": turn["from"], "content": turn.get("value")}
    if isinstance(message.get("role"), str):
        role = message["role"].strip().lower()
        message["role"] = _SHAREGPT_ROLES.get(role, role)
    if isinstance(message.get("content"), list):
        message["content"] = "\n".join(_text_of_part(part, where) for part in message["content"])
    return message


def _text_of_part(part: object, where: str) -> str:
    text = part
    if isinstance(part, dict):
        text = part.get("text")
    if not isinstance(text, str):
        raise InputError(f"{where} has a part that is not text.", "leave out pictures and sound")
    return text
