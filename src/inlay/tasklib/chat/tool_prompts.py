"""Show a model its tools, its earlier calls and their results: through its template, as far as that goes."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from inlay.errors import InputError
from inlay.models.chat import Messages
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.chat.call_formats import BARE, BY_SIGN, TAGGED, CallFormat
from inlay.tasklib.chat.chat_options import with_instruction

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
        self._shows_results = False
        if self._takes_a_variable:
            self._shows_results = "probe_result" in rendered([_QUESTION, _CALLING, _RESULT], tools=_TOOLS)

        self.format = self._call_format(tokenizer)
        self.can_read_calls = not self._shows_calls or _holds_the_probes_call(calling, self.format)

    def _call_format(self, tokenizer: Tokenizer) -> CallFormat:
        knows_tools = self._takes_a_variable or self._takes_a_system_key
        if knows_tools and tokenizer.template_for_tools:
            for sign, call_format in BY_SIGN.items():
                if sign in tokenizer.template_for_tools.source:
                    return call_format
        if self._shows_calls:
            return BARE
        return TAGGED

    def prepared(self, messages: Messages, tools: Sequence[Mapping[str, Any]]) -> tuple[Messages, dict[str, Any]]:
        """The messages and the variables for the template."""
        shown = [dict(message) for message in messages]
        if not self._shows_calls:
            for message in shown:
                self._write_calls_into(message)
        if not self._shows_results:
            shown = _with_results_as_turns(shown)
        if not tools:
            return shown, {}
        if self._takes_a_variable:
            return shown, {"tools": tools}

        functions = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
        if self._takes_a_system_key:
            if shown[0]["role"] != "system":
                shown.insert(0, {"role": "system", "content": ""})
            shown[0]["tools"] = f"[{', '.join(functions)}]"
            return shown, {}

        return with_instruction(shown, _INTRODUCTION.format(tools="\n".join(functions))), {}

    def _write_calls_into(self, message: dict[str, Any]) -> None:
        calls = message.pop("tool_calls", None)
        if not calls:
            return
        if message["content"]:
            message["content"] += "\n"
        message["content"] += self.format.written(calls)


def _holds_the_probes_call(rendered: str, call_format: CallFormat) -> bool:
    """Whether the call that a template wrote can be read back in this format."""
    opening = call_format.opening or "{"
    for start in range(len(rendered)):
        if rendered.startswith(opening, start):
            calls, _ = call_format.read(rendered[start:], [_NAME])
            if "probe_value" in json.dumps(calls):
                return True
    return False


def _with_results_as_turns(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages, with one turn of the user's for each run of tools' results."""
    turns: list[dict[str, Any]] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            texts = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            turns.append({"role": "user", "content": "\n".join(texts)})
        else:
            turns.extend(run)
    return turns
