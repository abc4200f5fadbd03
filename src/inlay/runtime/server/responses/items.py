"""The items of a response's input, and the chat that they make."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from inlay.runtime.server.errors import ApiError
from inlay.runtime.server.generating import ContentPart, PhotoDetail
from inlay.runtime.server.requests import RequestObject

SEND_IT_ALL = 'this server stores nothing, so send the whole conversation as "input"'
_Message = dict[str, Any]


class _TextPart(ContentPart):
    type: Literal["input_text", "output_text"]
    text: str

    def for_a_chat(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}


class _ImagePart(ContentPart):
    next_steps: ClassVar = {"file_id": 'send the photo itself, as a data: URL in "image_url"'}

    type: Literal["input_image"]
    image_url: str
    detail: PhotoDetail | None = None

    def for_a_chat(self) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


class _ReasoningPart(ContentPart):
    type: Literal["reasoning_text", "summary_text"]
    text: str


def _as_parts(given: object) -> object:
    if isinstance(given, str):
        return [{"type": "input_text", "text": given}]
    return given


_Content = Annotated[list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]], BeforeValidator(_as_parts)]


class _Item(RequestObject):
    harmless = ("id", "status", "phase", "parsed_arguments")
    neutral: ClassVar = {"caller": {"type": "direct"}, "async": False}


class _MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(_Item):
    type: Literal["reasoning"]
    summary: list[_ReasoningPart] | None = None
    content: list[_ReasoningPart] | None = None
    encrypted_content: str | None = None

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        if self.encrypted_content and not self.content:
            raise ValueError("another server's encrypted reasoning cannot be read, so leave the item out")
        return self

    @property
    def text(self) -> str:
        return "\n\n".join(part.text for part in self.content or self.summary or ())


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    output: _Content


def _with_its_type(given: object) -> object:
    """A message and a reference to a stored item may each leave out their type."""
    if not isinstance(given, dict):
        return given
    if given.get("type") == "item_reference" or given.keys() == {"id"}:
        raise ValueError(SEND_IT_ALL)
    return {"type": "message", **given}


def _as_items(given: object) -> object:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return given


_AnyItem = _MessageItem | _Reasoning | _Call | _CallOutput
_TaggedItem = Annotated[_AnyItem, Field(discriminator="type"), BeforeValidator(_with_its_type)]
InputItems = Annotated[list[_TaggedItem], BeforeValidator(_as_items)]


def as_messages(instructions: str | None, items: Sequence[_AnyItem]) -> list[_Message]:
    """The reasoning, the text and the calls of one answer are several items, and one message of a chat."""
    messages: list[_Message] = []
    call_ids = set()
    if instructions:
        messages.append({"role": "system", "content": [{"type": "text", "text": instructions}]})
    for item in items:
        if isinstance(item, _Reasoning):
            messages.append({"role": "assistant", "content": [], "reasoning_content": item.text})
        elif isinstance(item, _Call):
            call_ids.add(item.call_id)
            function = {"name": item.name, "arguments": item.arguments}
            calls = _last_turn_of("assistant", messages).setdefault("tool_calls", [])
            calls.append({"id": item.call_id, "type": "function", "function": function})
        elif isinstance(item, _CallOutput):
            if item.call_id not in call_ids:
                message = f'no function_call before its output has the call_id "{item.call_id}"; {SEND_IT_ALL}.'
                raise ApiError(400, message, param="input")
            result: _Message = {"role": "tool", "tool_call_id": item.call_id, "content": _for_a_chat(item.output)}
            if item.name:
                result["name"] = item.name
            messages.append(result)
        elif item.role == "user":
            messages.append({"role": "user", "content": _for_a_chat(item.content)})
        else:
            # Many templates read only one system message, so those that follow each other are joined too.
            role = "assistant" if item.role == "assistant" else "system"
            content = _last_turn_of(role, messages)["content"]
            if content:
                content.append({"type": "text", "text": "\n\n"})
            content += _for_a_chat(item.content)
    return messages


def _last_turn_of(role: str, messages: list[_Message]) -> _Message:
    """The last message, or a new one if that is another's."""
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": []})
    return messages[-1]


def _for_a_chat(content: Sequence[_TextPart | _ImagePart]) -> list[dict[str, Any]]:
    return [part.for_a_chat() for part in content]
