"""The requests for a chat's completion and for a text's."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from inlay.models.chat import Messages
from inlay.models.sampling_options import TokenLimit, TopLogprobs
from inlay.runtime.server.errors import unsupported
from inlay.runtime.server.generating import ContentPart, GenerationRequest, PhotoDetail
from inlay.runtime.server.requests import RequestObject
from inlay.tasklib.chat.prompts import PlainText
from inlay.tasklib.generation.options import GenerationOptions, ReasoningEffort, Truncation, Verbosity

# A message's other keys go to the template, as in `transformers`. With these it would ask for what no template does.
_REFUSED_IN_A_MESSAGE = ("prefix", "partial", "function_call", "audio", "images", "refusal")


class _TextPart(ContentPart):
    type: Literal["text"]
    text: str


class _ImageUrl(RequestObject):
    url: str
    detail: PhotoDetail | None = None


class _ImagePart(ContentPart):
    """A request has no other form of a photo, so it cannot name a file of this machine."""

    type: Literal["image_url"]
    image_url: _ImageUrl


class _Message(BaseModel):
    model_config = ConfigDict(**RequestObject.model_config, extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _asks_for_nothing_else(self) -> Self:
        other_keys = self.model_extra or {}
        for name in _REFUSED_IN_A_MESSAGE:
            if other_keys.get(name):
                raise ValueError(f'a message\'s "{name}" is not supported')
        return self

    def plain(self) -> dict[str, Any]:
        """The message as a chat template takes it."""
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        message.setdefault("content", None)
        return message


class CompletionRequest(GenerationRequest):
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    response_format: dict[str, Any] | None = None

    def options(self) -> GenerationOptions:
        return {
            **super().options(),
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "response_format": self.response_format,
        }


class ChatRequest(CompletionRequest):
    messages: list[_Message] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    verbosity: Verbosity | None = None
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    truncation: Truncation | None = None

    def as_prompt(self) -> Messages:
        return [message.plain() for message in self.messages]

    def options(self) -> GenerationOptions:
        return {
            **super().options(),
            "logprobs": bool(self.logprobs or self.top_logprobs),
            "top_logprobs": self.top_logprobs,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "verbosity": self.verbosity,
            "reasoning_effort": self.reasoning_effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "truncation": self.truncation,
        }


class TextRequest(CompletionRequest):
    prompt: str | list[str]
    logprobs: int | Literal[False] | None = None

    def as_prompt(self) -> PlainText:
        if isinstance(self.prompt, str):
            return PlainText(self.prompt)
        if len(self.prompt) != 1:
            raise unsupported("prompt", "a request takes one prompt.")
        return PlainText(self.prompt[0])

    def options(self) -> GenerationOptions:
        options = super().options()
        options["logprobs"] = self.logprobs is not None and self.logprobs is not False
        options["top_logprobs"] = self.logprobs or 0
        return options
