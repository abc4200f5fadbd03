"""Settle a build's options against its model, before any slow work."""

from __future__ import annotations

from dataclasses import dataclass

from inlay.bundle import layout
from inlay.bundle.manifest import Llm
from inlay.errors import InputError
from inlay.llm.config import DecoderConfig
from inlay.llm.decoder import Part, split_into_parts
from inlay.load.llm import LlmSource
from inlay.results import Backend

DEFAULT_CONTEXT_LENGTH = 1024
DEFAULT_PREFILL_LENGTH = 64
MAX_CONTEXT_LENGTH = 32768
MAX_PREFILL_LENGTH = 1024
# The HTP compiler's memory grows with the part.
MOST_WEIGHTS_IN_A_PART = 512 * 2**20

_PRECISIONS: dict[Backend, tuple[str, ...]] = {"npu": ("w8a16",), "gpu": ("fp16", "w4a16")}
# On disk, in the graphs and in the embedding. The NPU's graphs are there twice: portable, and compiled.
_BYTES_A_WEIGHT = {"w8a16": (2, 1), "fp16": (2, 2), "w4a16": (0.5625, 0.5625)}


@dataclass(frozen=True)
class Plan:
    backend: Backend
    precision: str
    context_length: int
    prefill_length: int
    parts: list[Part]

    def least_bundle_bytes(self, config: DecoderConfig) -> int:
        in_graphs, in_embedding = _BYTES_A_WEIGHT[self.precision]
        table = config.vocab_size * config.hidden_size
        return int(in_graphs * (config.layers * config.weights_in_a_layer + table) + in_embedding * table)

    def describe(self, source: LlmSource) -> Llm:
        config, single = source.config, self.prefill_length == 1
        return Llm(
            family=config.family.model_type,
            vocab_size=config.vocab_size,
            layers=config.layers,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            context_length=self.context_length,
            prefill_length=self.prefill_length,
            cache_dtype="uint8" if self.backend == "npu" else "float16",
            end_tokens=source.end_tokens,
            prepare=layout.PREPARE,
            write=layout.WRITE,
            parts=tuple(layout.part_files(index, single_graph=single) for index in range(len(self.parts))),
        )


def checked_backend(name: str, precision: str) -> Backend:
    backend = next((each for each in _PRECISIONS if each == name), None)
    if backend is None:
        raise InputError(f'there is no back end "{name}".', f"use {' or '.join(_PRECISIONS)}")
    if precision not in ("auto", *_PRECISIONS[backend]):
        choices = "; ".join(f"{' or '.join(names)} with --backend {name}" for name, names in _PRECISIONS.items())
        raise InputError(f'Inlay cannot build for the {backend.upper()} at precision "{precision}".', f"use {choices}")
    return backend


def make_plan(source: LlmSource, backend: Backend, precision: str, context: int | None, prefill: int | None) -> Plan:
    config = source.config
    if precision == "auto":
        precision = "w4a16" if backend == "gpu" and source.is_quantized else _PRECISIONS[backend][0]
    whole = [Part(range(config.layers), has_head=True)]
    parts = split_into_parts(config, MOST_WEIGHTS_IN_A_PART) if backend == "npu" else whole
    return Plan(backend, precision, *_lengths(config, context, prefill), parts)


def _lengths(config: DecoderConfig, context: int | None, prefill: int | None) -> tuple[int, int]:
    longest = min(config.rope.max_positions, MAX_CONTEXT_LENGTH)
    context = min(DEFAULT_CONTEXT_LENGTH, longest) if context is None else context
    if not isinstance(context, int) or not 2 <= context <= longest:
        limit = "Inlay's limit" if longest == MAX_CONTEXT_LENGTH else 'the model\'s "max_position_embeddings"'
        raise InputError(f"the context length is {context!r}.", f"choose one from 2 to {longest:,}, which is {limit}")
    widest = min(context, MAX_PREFILL_LENGTH)
    prefill = min(DEFAULT_PREFILL_LENGTH, context) if prefill is None else prefill
    if not isinstance(prefill, int) or not 1 <= prefill <= widest:
        raise InputError(
            f"the prefill length is {prefill!r}, with a context of {context:,}.", f"choose one from 1 to {widest:,}"
        )
    config.attention_window(context)  # refuses windows that differ by layer
    return context, prefill
