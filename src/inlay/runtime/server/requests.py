"""OpenAI's requests and errors."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from inlay.errors import InputError, describe_invalid
from inlay.files import parse_json
from inlay.tasks.text_generation.options import GenerationOptions

MAX_EMBEDDINGS = 2048
# What Inlay cannot do, and the values that ask nothing of it. To ignore any other would be to answer another question.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
}
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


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
    content: str | list[_Part]

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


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

    def options(self) -> GenerationOptions:
        return {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "temperature": self.temperature,
            "top_k": max(self.top_k or 0, 0) or None,
            "top_p": None if self.top_p == 1 else self.top_p,
            "seed": self.seed,
            "stop": self.stop,
        }


class ChatRequest(AnyRequest):
    messages: list[_Message] = Field(min_length=1)


class CompletionRequest(AnyRequest):
    prompt: str | list[str]


class EmbeddingRequest(_Strict):
    input: str | list[str]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _holds_texts(cls, given: object) -> object:
        if isinstance(given, list) and not 1 <= len(given) <= MAX_EMBEDDINGS:
            raise ValueError(f"a request takes from 1 to {MAX_EMBEDDINGS:,} texts")
        if isinstance(given, list) and isinstance(given[0], int | list):
            raise ValueError("send text, as this model's tokens are not those of OpenAI's")
        return given


Kind = TypeVar("Kind", bound=BaseModel)


def parse_request(body: bytes, kind: type[Kind]) -> Kind:
    try:
        document: Any = parse_json(body.decode("utf-8-sig"), "the request")
    except (UnicodeDecodeError, InputError) as error:
        raise ApiError(400, error.cause if isinstance(error, InputError) else "the request is not UTF-8.") from None
    if not isinstance(document, dict):
        raise ApiError(400, "the request is not a JSON object.")
    for name, harmless in _UNSUPPORTED.items():
        if document.get(name) not in (None, *harmless):
            raise ApiError(400, f'"{name}" is not supported; leave it out.', "unsupported_parameter", name)
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise ApiError(400, f"{describe_invalid(error)}.", param=str((*error.errors()[0]["loc"], "")[0])) from None
