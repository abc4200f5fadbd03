"""Hold prompts to those of `transformers` for published templates, and a real model's answers to their schemas.

python benchmarks/chat.py [--templates NAME_OR_FILE...] [--bundle DIR]

A template is a hub name, or a .jinja file, which is then put on SmolLM3's tokenizer.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import jsonschema

from inlay import InputError, Session
from inlay.load.models.source import open_source
from inlay.models.tokenizer import Tokenizer
from inlay.models.tokenizer.files import FILES, TEMPLATE
from inlay.tasklib.chat.prompts import PromptEncoder

HOST = "HuggingFaceTB/SmolLM3-3B"
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A name."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Is it < 0 °C?", "parameters": CITY}}]
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
QUESTION = {"role": "user", "content": " Is 1 < 2 [in Zürich]?\n"}
TURNS = [QUESTION, {"role": "assistant", "content": "<think>\nIt is.\n</think>\n\nYes."}, QUESTION]
RESULT = {"role": "tool", "content": "-3", "tool_call_id": CALL["id"]}
CHATS = {
    "turns": (TURNS, {}),
    "system": ([{"role": "system", "content": "Be brief."}, QUESTION], {}),
    "no thinking": ([QUESTION], {"chat_template_kwargs": {"enable_thinking": False}}),
    "tools": ([QUESTION], {"tools": TOOLS}),
    "call": ([QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT], {"tools": TOOLS}),
}
PERSON = {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
SCHEMAS = {
    "Make up a person.": {"type": "object", "properties": PERSON, "required": [*PERSON], "additionalProperties": False},
    "List some fruit.": {"type": "array", "items": {"type": "string", "maxLength": 20}, "minItems": 2, "maxItems": 5},
    "Is this review good? 'I loved it.'": {
        "type": "object",
        "properties": {"mood": {"enum": ["good", "bad"]}, "sure": {"type": "boolean"}, "score": {"type": "number"}},
        "required": ["mood", "sure"],
    },
    "Give a date and a postcode.": {
        "type": "object",
        "properties": {"date": {"type": "string", "format": "date"}, "code": {"$ref": "#/$defs/code"}},
        "required": ["date", "code"],
        "additionalProperties": False,
        "$defs": {"code": {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[0-9]{5}$"}]}},
    },
}
ANSWERS = 100


def compare_prompts(name: str, folder: Path) -> None:
    import transformers

    is_file = name.endswith(".jinja")
    source = open_source(HOST if is_file else name, FILES).folder
    for file in filter(Path.is_file, map(source.joinpath, FILES)):
        shutil.copyfile(file, folder / file.name)
    if is_file:
        shutil.copyfile(name, folder / TEMPLATE)
    library = transformers.AutoTokenizer.from_pretrained(folder)
    encoder = PromptEncoder(Tokenizer.from_bundle(folder), len(library), 32768)
    found = []
    for label, (messages, options) in CHATS.items():
        given = {"tools": options.get("tools"), **options.get("chat_template_kwargs", {})}
        try:
            theirs = library.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **given)
        except Exception:  # A template can raise anything.
            theirs = []
        try:
            ours = list(encoder.question(messages, options).tokens)
        except InputError:
            ours = []
        needed = {"tools": "Is it", "call": 'Zürich"}'}.get(label, "")
        if ours == theirs:
            found.append(f"{label} {'equal' if ours else 'refused by both'}")
        elif not ours:
            found.append(f"{label} refused")
        else:
            is_added = needed in library.decode(ours) and needed not in library.decode(theirs)
            found.append(f"{label} {'written in, as the template drops it' if is_added else 'DIFFERENT'}")
    print(f"{Path(name).name}: {'; '.join(found)}")


def check_schemas(bundle: Path) -> None:
    ended = fitting = tried = tokens = 0
    started = time.perf_counter()
    with Session(bundle, on="cpu") as session:
        while ended < ANSWERS:
            prompt, schema = list(SCHEMAS.items())[tried % len(SCHEMAS)]
            wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
            answer = session.generate(prompt, response_format=wanted, temperature=1, seed=tried, max_tokens=120)
            text = "".join(answer)
            tried += 1
            tokens += len(answer.tokens)
            if answer.stop_reason == "end_token":
                ended += 1
                checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
                faults = [fault.message for fault in checker.iter_errors(json.loads(text))]
                fitting += not faults
                if faults:
                    print(f"seed {tried - 1}: {faults[0]}")
    seconds = time.perf_counter() - started
    print(
        f"{fitting} of {ended} answers that ended fit their schema, of {tried} in all; {tokens / seconds:.1f} tokens/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--templates", nargs="+", default=[])
    parser.add_argument("--bundle", type=Path)
    arguments = parser.parse_args()
    for name in arguments.templates:
        with tempfile.TemporaryDirectory() as folder:
            compare_prompts(name, Path(folder))
    if arguments.bundle:
        check_schemas(arguments.bundle)


if __name__ == "__main__":
    main()
