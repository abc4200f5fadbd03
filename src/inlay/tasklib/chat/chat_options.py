"""The options of an answer that are not about sampling, and a chat's messages, in OpenAI's shapes."""

import itertools
import json
from collections.abc import Mapping
from typing import Any, Literal, Self

from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, JsonValue, StrictBool, ValidationError, model_validator

from inlay.errors import InputError, describe_invalid
from inlay.files import parse_json
from inlay.models.chat import Messages, checked_messages
from inlay.tasklib.chat.photo_prompts import with_plain_content
from inlay.tasklib.generation.options import ReasoningEffort, Truncation, Verbosity

MAX_TOOLS = 128
_RESERVED = {
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "strftime_now",
    "raise_exception",
    "open_answer",
    "now",
}
# Clients and templates differ in what they call an answer's thinking.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answer brief.", "high": "Give a thorough and detailed answer."}


def thinking_switch(is_on: bool) -> dict[str, JsonValue]:
    """The variables by which templates switch a model's thinking."""
    return {"enable_thinking": is_on, "thinking": is_on}


class _Shape(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Function(_Shape):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    parameters: dict[str, JsonValue] | None = None
    strict: bool | None = None


class _Tool(_Shape):
    type: Literal["function"] = "function"
    function: Function


class _AllowedTools(_Shape):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _ChoiceAmongTools(_Shape):
    """The model is shown all of the tools, and may call only these."""

    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _JsonSchema(_Shape, extra="forbid"):
    name: str | None = None
    description: str | None = None
    # An answer is held to its schema either way.
    strict: bool | None = None
    definition: dict[str, JsonValue] = Field(alias="schema")


class _ResponseFormat(_Shape, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema", and no other, needs "json_schema": {"schema": ...}')
        return self


class ChatOptions(_Shape):
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS)
    # The template gets the tools with all their keys.
    tools_as_given: list[dict[str, JsonValue]] = Field([], validation_alias="tools")
    tool_choice: Literal["auto", "none", "required"] | _Tool | _ChoiceAmongTools = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    verbosity: Verbosity = "medium"
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, JsonValue] = {}
    add_generation_prompt: StrictBool | None = None
    continue_final_message: StrictBool = False
    truncation: Truncation = "disabled"

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> Self:
        """Remove these options from among the others."""
        given = {}
        for name in cls.model_fields:
            value = options.pop(name, None)
            if value is not None:
                given[name] = value
        try:
            # The options go through JSON, so that any mapping or sequence will do, and the limit on nesting holds.
            plain = parse_json(json.dumps(given, default=dict), "an option")
            return cls.model_validate(plain)
        except ValidationError as error:
            raise InputError(f"{describe_invalid(error)}.", "give it in the shape of OpenAI's chat API") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"an option is not plain JSON data: {error}.", "give dicts, lists and texts") from None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("two of the tools have the same name")
        if not set(self._chosen_names) <= set(names) or (self.must_call and not self.callable):
            raise ValueError('"tool_choice" asks for a tool that is not among the "tools"')
        reserved = _RESERVED & self.chat_template_kwargs.keys()
        if reserved:
            raise ValueError(f'"chat_template_kwargs" cannot set "{min(reserved)}"')
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError(
                '"continue_final_message" stays in the last turn, and "add_generation_prompt" opens a new one'
            )
        if self.continue_final_message and (self.must_call or self.answer_schema is not None):
            raise ValueError('"continue_final_message" goes with no "response_format" and no forced call')
        return self

    @property
    def opens_an_answer(self) -> bool:
        """Whether the template is to start a new turn for the model."""
        return self.add_generation_prompt is not False and not self.continue_final_message

    @property
    def must_call(self) -> bool:
        if isinstance(self.tool_choice, _ChoiceAmongTools):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in ("auto", "none")

    @property
    def _chosen_names(self) -> list[str]:
        """The names of the functions that `tool_choice` leaves open."""
        chosen = self.tools
        if self.tool_choice == "none":
            chosen = []
        elif isinstance(self.tool_choice, _Tool):
            chosen = [self.tool_choice]
        elif isinstance(self.tool_choice, _ChoiceAmongTools):
            chosen = self.tool_choice.allowed_tools.tools
        return [tool.function.name for tool in chosen]

    @property
    def callable(self) -> list[Function]:
        """The functions that an answer may call."""
        names = self._chosen_names
        return [tool.function for tool in self.tools if tool.function.name in names]

    @property
    def is_strict(self) -> bool:
        return any(function.strict for function in self.callable)

    @property
    def answer_schema(self) -> Mapping[str, Any] | None:
        if self.response_format.json_schema:
            return self.response_format.json_schema.definition
        if self.response_format.type == "json_object":
            return {"type": "object"}
        return None

    @property
    def instructions(self) -> list[str]:
        """What the options ask for that a model can only be told in words."""
        sentences = []
        schema = self.response_format.json_schema
        if schema and schema.description:
            sentences.append(f"Answer in JSON, which is described as follows: {schema.description}")
        if self.verbosity in _VERBOSITY_INSTRUCTIONS:
            sentences.append(_VERBOSITY_INSTRUCTIONS[self.verbosity])
        return sentences

    @property
    def template_variables(self) -> dict[str, JsonValue]:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        return thinking_switch(self.reasoning_effort != "none") | self.chat_template_kwargs


def with_instruction(messages: Messages, instruction: str) -> Messages:
    """Not every template takes a system message, so the instruction goes into whichever message comes first."""
    first, *others = messages
    content = first["content"]
    if first["role"] == "system":
        content = content + "\n\n" + instruction
    elif isinstance(content, list):  # It has a photo.
        content = [{"type": "text", "text": instruction + "\n\n"}, *content]
    else:
        content = instruction + "\n\n" + content
    return [{**first, "content": content}, *others]


def for_templates(messages: object) -> Messages:
    """Check the messages. Templates want a text beside any tool calls, and the arguments as an object."""
    if isinstance(messages, list | tuple):
        prepared = []
        photos: list[Image.Image] = []
        for message in messages:
            if isinstance(message, Mapping):
                prepared.append(_with_reasoning(_with_plain_calls(with_plain_content(message, photos))))
            else:
                prepared.append(message)
        messages = prepared
    return _with_results_in_order(checked_messages(messages, "the prompt", (str, list)))


def _with_results_in_order(messages: Messages) -> Messages:
    """Most templates show no ids, so only its place tells the model which call a result is of."""
    ordered: list[Mapping[str, Any]] = []
    for are_results, grouped in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(grouped)
        if are_results and ordered:
            ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())]
            if all(result.get("tool_call_id") in ids for result in run):
                run.sort(key=lambda result: ids.index(result.get("tool_call_id")))
        ordered += run
    return ordered


def _with_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """An earlier answer's thinking, under the names that `transformers` gives it for templates."""
    for key in _REASONING_KEYS:
        if message.get(key) is not None:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _with_plain_calls(message: Mapping[str, Any]) -> Mapping[str, Any]:
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    calls = message.get("tool_calls")
    if not calls:
        return others
    if not isinstance(calls, list | tuple):
        raise _misshapen_calls()
    plain_calls = [_plain_call(call) for call in calls]
    return {**others, "content": message.get("content") or "", "tool_calls": plain_calls}


def _plain_call(call: object) -> dict[str, Any]:
    """The call, with its arguments as an object."""
    if not isinstance(call, Mapping):
        raise _misshapen_calls()
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _misshapen_calls()
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f'the "arguments" of the call of {function["name"]}')
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def _misshapen_calls() -> InputError:
    return InputError('a message has "tool_calls" of another shape.', "pass on those that an answer gave")
