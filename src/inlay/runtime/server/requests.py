"""OpenAI's requests and errors."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from inlay.errors import InputError, describe_invalid
from inlay.files import parse_json
from inlay.models.sampling_options import AdditivePenalty, Probability, TokenLimit, TopLogprobs
from inlay.tasklib.generation.options import GenerationOptions, Truncation

# These fields do not change the answer.
_HARMLESS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "cache_salt", "keep_alive"),
    *("request_id", "priority"),
}
# OpenAI's server and others heed these fields, and Inlay cannot. Each is given with the value that asks for nothing.
# Any other field that a request sets is refused: to ignore it might be to answer another question.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("n", "best_of", "typical_p", "tfs_z", "repeat_penalty", "length_penalty"), 1),
    **dict.fromkeys(("min_tokens", "mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("echo", "ignore_eos", "use_beam_search", "include_stop_str_in_output", "logprobs"), False),
    "skip_special_tokens": True,
    "function_call": "none",
    "modalities": ["text"],
    "verbosity": "medium",
}
# A message's other keys go to the template, as in `transformers`. With these it would ask for what no template does.
_REFUSED_IN_A_MESSAGE = ("prefix", "partial", "function_call", "audio", "images")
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


class _ImageUrl(_Strict):
    url: str
    # The context's room decides how much detail the model gets.
    detail: Literal["auto", "high"] | None = None


class _ImagePart(_Strict):
    """A request has no other form of a photo, so it cannot name a file of this machine."""

    type: Literal["image_url"]
    image_url: _ImageUrl


class _Message(_Strict):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_Part | _ImagePart, Field(discriminator="type")]] | None = None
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


class AnyRequest(_Strict):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: Probability | None = None
    top_k: int | None = Field(default=None, ge=-1)  # Other servers take 0 and -1 for no limit.
    seed: int | None = None
    stop: str | list[str] | None = None
    min_p: Probability | None = None
    frequency_penalty: AdditivePenalty | None = None
    presence_penalty: AdditivePenalty | None = None
    repetition_penalty: float | None = Field(default=None, gt=0)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] | None = None
    response_format: dict[str, Any] | None = None

    def options(self) -> GenerationOptions:
        top_k = self.top_k
        if top_k == -1:
            top_k = 0
        logit_bias = self.logit_bias or {}
        return {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "temperature": self.temperature,
            "top_k": top_k,
            "top_p": self.top_p,
            "seed": self.seed,
            "stop": self.stop,
            "min_p": self.min_p,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": {int(token): bias for token, bias in logit_bias.items()},
            "response_format": self.response_format,
        }


class ChatRequest(AnyRequest):
    messages: list[_Message] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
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
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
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
    except UnicodeDecodeError:
        raise ApiError(400, "the request is not UTF-8.") from None
    except InputError as error:
        raise ApiError(400, error.cause) from None
    if not isinstance(document, dict):
        raise ApiError(400, "the request is not a JSON object.")
    for name, value in document.items():
        asks_nothing = value in (None, "", [], {}) or value == _NEUTRAL.get(name)
        if name not in kind.model_fields and name not in _HARMLESS and not asks_nothing:
            raise ApiError(400, f'"{name}" is not supported; leave it out.', "unsupported_parameter", name)
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise invalid_request(error) from None


def invalid_request(error: ValidationError) -> ApiError:
    """The API's error, which names the first field at fault, if the fault is of one field."""
    location = error.errors()[0]["loc"]
    field = ""
    if location:
        field = str(location[0])
    return ApiError(400, f"{describe_invalid(error)}.", param=field)
