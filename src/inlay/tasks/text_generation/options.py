"""The keywords of `generate`."""

from collections.abc import Sequence
from typing import TypedDict


class GenerationOptions(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    power: str | None
    rpc_latency: int | None
