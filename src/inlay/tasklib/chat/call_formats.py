"""The ways in which models write tool calls."""

import json
import secrets
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

ToolCall = dict[str, Any]  # in OpenAI's shape
_ID_LENGTH = 9  # Mistral's templates take no other.


@dataclass(frozen=True)
class CallFormat:
    opening: str  # With none, a call is an answer that is wholly JSON.
    closing: str = ""
    padding: str = ""  # inside the opening and the closing
    is_list: bool = False  # One opening has all the calls.
    arguments_key: str = "arguments"

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        functions = [call["function"] for call in calls]
        bodies = [{"name": each["name"], self.arguments_key: each["arguments"]} for each in functions]
        texts = (json.dumps(body, ensure_ascii=False) for body in ([bodies] if self.is_list else bodies))
        return "\n".join(self.opening + self.padding + text + self.padding + self.closing for text in texts)

    def read(self, text: str, names: Collection[str]) -> tuple[list[ToolCall], str]:
        """The calls that the text starts with, and the rest. What is no whole call of a known tool stays text."""
        calls: list[ToolCall] = []
        while text.lstrip().startswith(self.opening):
            inside = text.lstrip().removeprefix(self.opening).lstrip()
            try:
                found, end = json.JSONDecoder().raw_decode(inside)
            except (ValueError, RecursionError):
                break
            read = [self._call(each, names) for each in (found if isinstance(found, list) else [found])]
            if not read or not all(read):
                break
            calls += read
            text = inside[end:].lstrip().removeprefix(self.closing or ";")
        return calls, text

    def _call(self, body: object, names: Collection[str]) -> ToolCall:
        if not isinstance(body, dict) or not isinstance(body.get("name"), str) or body["name"] not in names:
            return {}
        arguments = body.get("arguments", body.get("parameters", {}))
        if not isinstance(arguments, dict):
            return {}
        identity = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        function = {"name": body["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
        return {"id": identity, "type": "function", "function": function}


TAGGED = CallFormat("<tool_call>", "</tool_call>", padding="\n")
BARE = CallFormat("", arguments_key="parameters")
# Each with the text by which a template shows that its model learned this format.
BY_SIGN = {
    "<tool_call>": TAGGED,
    "<|tool|>": CallFormat("<|tool_call|>", "<|/tool_call|>", is_list=True),
    "<|tool_call|>": CallFormat("<|tool_call|>", is_list=True),
    "[TOOL_CALLS]": CallFormat("[TOOL_CALLS]", is_list=True),
}
