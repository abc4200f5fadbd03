"""The keywords of `generate`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Truncation = Literal["auto", "disabled"]
Verbosity = Literal["low", "medium", "high"]
# A model thinks as much as it does, which OpenAI's default level stands for, or not at all.
ReasoningEffort = Literal["none", "medium"]


class GenerationOptions(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: bool | None
    top_logprobs: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    response_format: Mapping[str, Any] | None
    verbosity: Verbosity | None
    reasoning_effort: ReasoningEffort | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    truncation: Truncation | None
    power: str | None
    rpc_latency: int | None
