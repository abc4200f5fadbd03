"""Show a model its tools, its earlier calls and their results: through its template, as far as that goes."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from inlay.errors import InputError
from inlay.models.chat import Messages
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.chat.call_formats import BARE, BY_SIGN, TAGGED

_NAME = "probe_name"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS}}]
_ID = "123456789"
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"key": "probe_value"}}}
_QUESTION = {"role": "user", "content": "a"}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": _ID}
_INTRODUCTION = (
    "These tools are at hand, one a line:\n{tools}\n\nTo use one, reply in this form:\n"
    '<tool_call>\n{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}\n</tool_call>\n'
    "Its result will follow between <tool_response> and </tool_response>."
)


class ToolPrompts:
    """Templates differ in what they read, so each is tried. What one would drop is written into the messages."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        def rendered(messages: Messages, **variables: Any) -> str:
            try:
                return tokenizer.render(messages, open_answer=False, **variables)
            except InputError:
                return ""

        self._takes_a_variable = _NAME in rendered([_QUESTION], tools=_TOOLS)
        self._takes_a_system_key = _NAME in rendered([{"role": "system", "content": "a", "tools": _NAME}, _QUESTION])
        calling = rendered([_QUESTION, _CALLING], tools=_TOOLS)
        self._shows_calls = "probe_value" in calling
        knows_tools = self._takes_a_variable or self._takes_a_system_key
        self._shows_results = self._takes_a_variable and "probe_result" in rendered(
            [_QUESTION, _CALLING, _RESULT], tools=_TOOLS
        )

        source = tokenizer.template_for_tools.source if knows_tools and tokenizer.template_for_tools else ""
        usual = BARE if self._shows_calls else TAGGED
        self.format = next((each for sign, each in BY_SIGN.items() if sign in source), usual)
        starts = (calling[at:] for at in range(len(calling)) if calling.startswith(self.format.opening or "{", at))
        self.can_read_calls = not self._shows_calls or any(
            "probe_value" in json.dumps(self.format.read(text, [_NAME])[0]) for text in starts
        )

    def prepared(self, messages: Messages, tools: Sequence[Mapping[str, Any]]) -> tuple[Messages, dict[str, Any]]:
        """The messages and the variables for the template."""
        shown = [dict(message) for message in messages]
        for message in shown:
            if not self._shows_calls and (calls := message.pop("tool_calls", None)):
                message["content"] = "\n".join(filter(None, (message["content"], self.format.written(calls))))
        if not self._shows_results:
            runs = itertools.groupby(shown, lambda message: message["role"] == "tool")
            shown = [each for are_results, run in runs for each in ([_as_a_turn(list(run))] if are_results else run)]
        if not tools or self._takes_a_variable:
            return shown, {"tools": tools} if tools else {}
        functions = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
        if self._takes_a_system_key:
            shown = shown if shown[0]["role"] == "system" else [{"role": "system", "content": ""}, *shown]
            shown[0]["tools"] = f"[{', '.join(functions)}]"
        else:  # Not every template takes a system message.
            texts = _INTRODUCTION.format(tools="\n".join(functions)), shown[0]["content"]
            shown[0]["content"] = "\n\n".join(texts[::-1] if shown[0]["role"] == "system" else texts)
        return shown, {}


def _as_a_turn(results: Messages) -> dict[str, Any]:
    texts = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in results)
    return {"role": "user", "content": "\n".join(texts)}
