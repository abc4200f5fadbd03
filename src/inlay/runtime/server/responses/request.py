"""The request for a response, and the options of a chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from inlay.models.chat import Messages
from inlay.models.sampling_options import TokenLimit, TopLogprobs
from inlay.runtime.server.generating import GenerationRequest
from inlay.runtime.server.requests import RequestObject
from inlay.runtime.server.responses.items import SEND_IT_ALL, InputItems, as_messages
from inlay.tasklib.generation.options import GenerationOptions, ReasoningEffort, Truncation, Verbosity

# But for the first, these add to items that no reply has. The reasoning comes back as plain text, to be sent again.
_Included = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
]


class _NamedFunction(RequestObject):
    type: Literal["function"]
    name: str

    def for_a_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": self.model_dump(exclude={"type"}, exclude_none=True)}


class _Function(_NamedFunction):
    neutral: ClassVar = {"defer_loading": False, "async": False, "allowed_callers": ["direct"]}

    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _AllowedTools(RequestObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[_NamedFunction]

    def for_a_chat(self) -> dict[str, Any]:
        tools = [tool.for_a_chat() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class _Format(RequestObject):
    type: Literal["text", "json_object"]

    def for_a_chat(self) -> dict[str, Any]:
        return {"type": self.type}


class _SchemaFormat(RequestObject):
    type: Literal["json_schema"]
    name: str = "answer"
    description: str | None = None
    # Pydantic's models have a method of the name "schema".
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None

    def for_a_chat(self) -> dict[str, Any]:
        return {"type": self.type, "json_schema": self.model_dump(exclude={"type"}, by_alias=True)}


class _Text(RequestObject):
    format: Annotated[_Format | _SchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Verbosity | None = None


class _Reasoning(RequestObject):
    # With "auto" the choice is the server's, which gives the whole of the thinking in place of a summary.
    neutral: ClassVar = {**dict.fromkeys(("summary", "generate_summary", "context"), "auto"), "mode": "standard"}

    effort: ReasoningEffort | None = None


class ResponseRequest(GenerationRequest):
    harmless = (*GenerationRequest.harmless, "storage_routing")
    next_steps: ClassVar = dict.fromkeys(("previous_response_id", "conversation", "prompt"), SEND_IT_ALL)

    input: InputItems = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    tools: list[Annotated[_Function, Field(discriminator="type")]] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedFunction | _AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[_Included] | None = None
    top_logprobs: TopLogprobs | None = None
    truncation: Truncation | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def as_prompt(self) -> Messages:
        return as_messages(self.instructions, self.input)

    def options(self) -> GenerationOptions:
        options: GenerationOptions = {
            **super().options(),
            "max_tokens": self.max_output_tokens,
            "logprobs": "message.output_text.logprobs" in (self.include or ()),
            "top_logprobs": self.top_logprobs,
            "tools": [tool.for_a_chat() for tool in self.tools or ()],
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self.chat_template_kwargs,
            "truncation": self.truncation,
        }
        if isinstance(self.tool_choice, str):
            options["tool_choice"] = self.tool_choice
        elif self.tool_choice:
            options["tool_choice"] = self.tool_choice.for_a_chat()
        if self.text:
            options["verbosity"] = self.text.verbosity
        if self.text and self.text.format:
            options["response_format"] = self.text.format.for_a_chat()
        if self.reasoning:
            options["reasoning_effort"] = self.reasoning.effort
        return options

    def settings(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        repeated = {
            *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"),
            *("temperature", "top_p", "top_logprobs", "truncation", "metadata"),
        }
        defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "truncation": "disabled"}
        return defaults | self.model_dump(include=repeated, exclude_none=True, by_alias=True)
