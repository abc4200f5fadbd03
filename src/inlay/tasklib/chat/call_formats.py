"""The ways in which models write tool calls."""

import json
import secrets
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# A call has OpenAI's shape.
ToolCall = dict[str, Any]
# Mistral's templates take ids of no other length.
_ID_LENGTH = 9


@dataclass(frozen=True)
class CallFormat:
    # With no opening, a call is an answer that is wholly JSON.
    opening: str
    closing: str = ""
    # This stands inside the opening and the closing.
    padding: str = ""
    # In a list, one opening has all the calls.
    is_list: bool = False
    arguments_key: str = "arguments"

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        bodies: list[object] = []
        for call in calls:
            function = call["function"]
            bodies.append({"name": function["name"], self.arguments_key: function["arguments"]})
        if self.is_list:
            bodies = [bodies]
        texts = []
        for body in bodies:
            text = json.dumps(body, ensure_ascii=False)
            texts.append(self.opening + self.padding + text + self.padding + self.closing)
        return "\n".join(texts)

    def read(self, text: str, names: Collection[str]) -> tuple[list[ToolCall], str]:
        """The calls that the text starts with, and the rest. What is no whole call of a known tool stays text."""
        calls: list[ToolCall] = []
        while text.lstrip().startswith(self.opening):
            inside = text.lstrip().removeprefix(self.opening).lstrip()
            try:
                found, end = json.JSONDecoder().raw_decode(inside)
            except (ValueError, RecursionError):
                break
            if not isinstance(found, list):
                found = [found]
            read = [self._call(body, names) for body in found]
            if not read or not all(read):
                break
            calls += read
            text = inside[end:].lstrip().removeprefix(self.closing or ";")
        return calls, text

    def _call(self, body: object, names: Collection[str]) -> ToolCall:
        """The call in OpenAI's shape, with a new id. It is empty if the body is no call of one of these tools."""
        if not isinstance(body, dict) or not isinstance(body.get("name"), str) or body["name"] not in names:
            return {}
        arguments = body.get("arguments", body.get("parameters", {}))
        if not isinstance(arguments, dict):
            return {}
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        function = {"name": body["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
        return {"id": call_id, "type": "function", "function": function}


TAGGED = CallFormat("<tool_call>", "</tool_call>", padding="\n")
BARE = CallFormat("", arguments_key="parameters")
# Each key is the text by which a template shows that its model learned the format.
BY_SIGN = {
    "<tool_call>": TAGGED,
    "<|tool|>": CallFormat("<|tool_call|>", "<|/tool_call|>", is_list=True),
    "<|tool_call|>": CallFormat("<|tool_call|>", is_list=True),
    "[TOOL_CALLS]": CallFormat("[TOOL_CALLS]", is_list=True),
}
