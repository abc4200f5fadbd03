"""What the routes of a language model share: their common fields, and an answer's turn."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal, Protocol, TypeVar

from pydantic import Field
from starlette.responses import Response
from starlette.types import Send

from inlay.models.sampling_options import AdditivePenalty, Probability
from inlay.runtime.server.endpoint import Endpoint, json_response, turn_for
from inlay.runtime.server.models import ServedModel
from inlay.runtime.server.requests import ApiRequest, RequestObject
from inlay.runtime.server.streams import send_stream
from inlay.runtime.server.threads import in_thread
from inlay.tasklib.chat.answers import Generation
from inlay.tasklib.chat.prompts import Prompt
from inlay.tasklib.generation.options import GenerationOptions

# The context's room decides how much detail of a photo the model gets.
PhotoDetail = Literal["auto", "high"]


class ContentPart(RequestObject):
    """A part of a message's content. Clients send an answer's parts back with all that they had."""

    harmless = ("id", "index", "annotations", "logprobs", "parsed", "cache_control", "prompt_cache_breakpoint")


class StreamOptions(RequestObject):
    harmless = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool | None = None


class _PromptCacheOptions(RequestObject):
    harmless = ("mode", "ttl", "comparison_response_id")
    neutral: ClassVar = {"prewarm": False}


class GenerationRequest(ApiRequest, ABC):
    neutral: ClassVar = {
        **dict.fromkeys(("n", "best_of", "typical_p", "tfs_z", "repeat_penalty", "length_penalty"), 1),
        **dict.fromkeys(("min_tokens", "mirostat", "top_a", "dry_multiplier", "xtc_probability"), 0),
        **dict.fromkeys(("echo", "ignore_eos", "use_beam_search", "include_stop_str_in_output"), False),
        "dynatemp_range": 0,
        "logprobs": False,
        "background": False,
        "skip_special_tokens": True,
        "function_call": "none",
        "modalities": ["text"],
        "verbosity": "medium",
    }
    switches = ("web_search_options",)

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    prompt_cache_options: _PromptCacheOptions | None = None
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

    @abstractmethod
    def as_prompt(self) -> Prompt: ...

    def options(self) -> GenerationOptions:
        top_k = self.top_k
        if top_k == -1:
            top_k = 0
        logit_bias = self.logit_bias or {}
        return {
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
        }


class Reply(Protocol):
    async def whole(self) -> dict[str, Any]: ...

    def events(self) -> AsyncIterator[bytes]: ...


_Asked = TypeVar("_Asked", bound=GenerationRequest)


class Generating(Endpoint[_Asked]):
    @abstractmethod
    def reply(self, asked: _Asked, generation: Generation, model: str) -> Reply: ...

    async def answer(self, model: ServedModel, asked: _Asked, send: Send) -> Response | None:
        options = asked.options()
        if "temperature" not in model.session.sampling_defaults:
            # Many clients send these values with every request, which must not make a greedy model sample.
            if asked.top_p == 1:
                options["top_p"] = None
            if asked.min_p == 0:
                options["min_p"] = None

        async def start() -> Generation:
            return await in_thread(lambda: model.session.generate(asked.as_prompt(), **options))

        async with turn_for(model, start) as generation:
            reply = self.reply(asked, generation, model.name)
            if asked.stream:
                await send_stream(reply.events(), send)
                return None
            return json_response(await reply.whole())


def was_cut_short(generation: Generation) -> bool:
    return generation.stop_reason in ("max_tokens", "context_full")
