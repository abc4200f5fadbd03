"""OpenAI's requests and errors."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.files import parse_json
from inlay.tasks.decoding.sampling import MAX_TOP_LOGPROBS
from inlay.tasks.text_generation.options import GenerationOptions, Truncation

# What Inlay cannot do, and the values that ask nothing of it. To ignore any other would be to answer another question.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "reasoning_effort": (),
}
# Other servers have many more ways to sample. A field with one of these in its name is taken for one of them.
_ABOUT_SAMPLING = re.compile(
    r"penalty|repeat|mirostat|guided|grammar|structured|schema|beam|sampl|temp|seed|tokens?($|_)|logit|logprob|stop|eos"
    r"|bad_words|thinking|tool|truncat|^(dry|xtc|tfs|top|min|typical)_|_[pk]$"
)
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error")
        self.document = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def plain(self) -> dict[str, Any]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": text}


class AnyRequest(_Strict):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)  # Other servers take 0 and -1 for no limit.
    seed: int | None = None
    stop: str | list[str] | None = None
    min_p: float | None = Field(default=None, ge=0, le=1)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] | None = None
    response_format: dict[str, Any] | None = None

    def options(self) -> GenerationOptions:
        return {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "temperature": self.temperature,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "top_p": self.top_p,
            "seed": self.seed,
            "stop": self.stop,
            "min_p": self.min_p,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()},
            "response_format": self.response_format,
        }


class ChatRequest(AnyRequest):
    messages: list[_Message] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: Truncation | None = None

    def options(self) -> GenerationOptions:
        return {
            **super().options(),
            "logprobs": bool(self.logprobs or self.top_logprobs),
            "top_logprobs": self.top_logprobs,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self.chat_template_kwargs,
            "truncation": self.truncation,
        }


class CompletionRequest(AnyRequest):
    prompt: str | list[str]
    logprobs: int | Literal[False] | None = None

    def options(self) -> GenerationOptions:
        options = super().options()
        options["logprobs"] = self.logprobs is not None and self.logprobs is not False
        options["top_logprobs"] = self.logprobs or 0
        return options


Kind = TypeVar("Kind", bound=BaseModel)


def parse_request(body: bytes, kind: type[Kind]) -> Kind:
    try:
        document: Any = parse_json(body.decode("utf-8-sig"), "the request")
    except (UnicodeDecodeError, InputError) as error:
        raise ApiError(400, error.cause if isinstance(error, InputError) else "the request is not UTF-8.") from None
    if not isinstance(document, dict):
        raise ApiError(400, "the request is not a JSON object.")
    for name, value in document.items():
        if name in _UNSUPPORTED:
            is_refused = value not in (None, *_UNSUPPORTED[name])
        else:
            is_off = not value or (value == 1 and name.endswith(("_p", "_z", "penalty")))
            is_refused = name not in kind.model_fields and not is_off and bool(_ABOUT_SAMPLING.search(name))
        if is_refused:
            raise ApiError(400, f'"{name}" is not supported; leave it out.', "unsupported_parameter", name)
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise ApiError(400, f"{describe_invalid(error)}.", param=str((*error.errors()[0]["loc"], "")[0])) from None
