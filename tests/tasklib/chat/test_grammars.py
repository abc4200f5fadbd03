"""What a grammar lets a model write."""

import numpy as np
import pytest

from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.chat.grammars import Grammars
from inlay.tasklib.chat.prompts import PromptEncoder
from tests.support import chat_templates, tiny
from tests.support.folders import edit_json

CITY = {"properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_one_token_may_end_a_call_and_its_line(choice, tmp_path):
    """The tokenizers of Granite and of Qwen have such a token."""
    ending = '"}}\n'

    def add_the_ending(definition):
        last = definition["added_tokens"][-1]
        definition["added_tokens"].append(last | {"id": last["id"] + 1, "content": ending})

    edit_json(chat_templates.write(tmp_path, chat_templates.STYLES["tagged"]) / "tokenizer.json", add_the_ending)
    tokenizer = Tokenizer.from_bundle(tmp_path)
    size = tokenizer.highest_id + 1
    options = {"tools": [{"function": {"name": "weather", "parameters": CITY}}], "tool_choice": choice}
    question = PromptEncoder(tokenizer, size, 1024).question("Cold?", options)
    constraint = Grammars(tokenizer, size, [tiny.EOS]).constraint(question)

    tokens = tokenizer.encode('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo' + ending)
    assert tokens[-1] == tokenizer.id_of(ending)
    for token in tokens:
        assert constraint.restrict(np.zeros(size))[token] == 0
        constraint.accept(token)
    assert constraint.restrict(np.zeros(size))[tiny.EOS] == 0
