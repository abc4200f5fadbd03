"""Templates in the styles that published models have, over the tiny tokenizer."""

import json

from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.chat.prompts import PromptEncoder
from tests.support import tiny
from tests.support.folders import edit_json

SPECIAL = ["<|tool_call|>", "[TOOL_CALLS]"]
ORDINARY = ["<think>", "</think>", "<tool_call>", "<|who|>"]  # Added, and not special.
_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
_TURN = "{% for m in messages %}<s><|who|>{{ m.role }}:{{ m.content.split('</think>')[-1] }}"
_CALLS = "{% for call in m.tool_calls or [] %}"
_END = "</s>{% endfor %}{% if add_generation_prompt %}<s><|who|>assistant:"
_NAME, _ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
_BOTH = "{{ call.function | tojson }}"


def _calling(call, last=""):
    return f"{_TOOLS}{_TURN}{_CALLS}{call}{{% endfor %}}{_END}{last}{{% endif %}}"


STYLES = {
    "tagged": _calling(
        f"<tool_call>\n{_BOTH}\n</tool_call>",
        "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}",
    ),
    "bare": _calling(f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS} }}'),
    "listed": _calling(f"[TOOL_CALLS][{_BOTH}]"),
    "drops calls": "Answer with <|tool_call|>." + _calling(""),
    "knows no tools": tiny.TEMPLATE,
    "not JSON": _calling(f"<tool_call>{_NAME}({_ARGUMENTS})"),
}


def write(folder, template):
    """Give the folder a tokenizer with this template, and return it."""
    tiny.write_tokenizer(folder)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    for content in (*SPECIAL, *ORDINARY):
        added.append(added[0] | {"id": added[-1]["id"] + 1, "content": content, "special": content in SPECIAL})
    edit_json(folder / "tokenizer.json", lambda definition: definition.update(added_tokens=added))
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(chat_template=template))
    return folder


def tokens_of(folder, messages, context=4096, **options):
    return list(PromptEncoder(Tokenizer.from_bundle(folder), 264, context).question(messages, options).tokens)
