"""Settle a build's options against its model, before any slow work."""

from __future__ import annotations

from dataclasses import dataclass

from inlay.bundle import layout
from inlay.bundle.manifest import Llm
from inlay.bundle.manifest import Part as PartFiles
from inlay.errors import InputError
from inlay.llm.config import DecoderConfig
from inlay.llm.decoder import Part, split_into_parts
from inlay.load.llm import LlmSource
from inlay.load.recipe import Recipe
from inlay.results import Backend

DEFAULT_CONTEXT_LENGTH = 1024
DEFAULT_PREFILL_LENGTH = 64
MAX_CONTEXT_LENGTH = 32768
MAX_CONTEXT_LENGTHS = 4
MAX_PREFILL_LENGTH = 1024
DEFAULT_BITS_PER_WEIGHT = 4.6
# The HTP compiler's memory grows with the part.
MOST_WEIGHTS_IN_A_PART = 256 * 2**20

_PRECISIONS: dict[Backend, tuple[str, ...]] = {"npu": ("w8a16", "w4a16"), "gpu": ("fp16", "w4a16")}


@dataclass(frozen=True)
class Plan:
    backend: Backend
    precision: str
    context_lengths: tuple[int, ...]  # from the shortest
    prefill_length: int
    parts: list[Part]
    budget: float | None  # bits a weight, where matrices may differ in width
    compensates: bool  # rounds floats to 4 bits

    @property
    def context_length(self) -> int:
        return self.context_lengths[-1]

    def describe(self, source: LlmSource) -> Llm:
        config, single = source.config, self.prefill_length == 1

        def files(context: int | None) -> tuple[PartFiles, ...]:
            return tuple(layout.part_files(index, context, single_graph=single) for index in range(len(self.parts)))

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
            parts=files(None),
            shorter_contexts={context: files(context) for context in self.context_lengths[:-1]},
            window_head=None if single else layout.WINDOW_HEAD,
            keys_are_columns=self.backend == "npu",
        )


def checked_backend(name: str, precision: str) -> Backend:
    backend = next((each for each in _PRECISIONS if each == name), None)
    if backend is None:
        raise InputError(f'there is no back end "{name}".', f"use {' or '.join(_PRECISIONS)}")
    if precision not in ("auto", *_PRECISIONS[backend]):
        choices = "; ".join(f"{' or '.join(names)} with --backend {name}" for name, names in _PRECISIONS.items())
        raise InputError(f'Inlay cannot build for the {backend.upper()} at precision "{precision}".', f"use {choices}")
    return backend


def make_plan(source: LlmSource, backend: Backend, recipe: Recipe) -> Plan:
    config, precision = source.config, recipe.precision
    if precision == "auto":
        is_implied = recipe.bits_per_weight is not None or (backend == "gpu" and source.is_quantized)
        precision = "w4a16" if is_implied else _PRECISIONS[backend][0]
    whole = [Part(range(config.layers), has_head=True)]
    contexts = _context_lengths(config, recipe.context_length)
    return Plan(
        backend,
        precision,
        contexts,
        _prefill_length(recipe.prefill_length, contexts[0]),
        parts=split_into_parts(config, MOST_WEIGHTS_IN_A_PART) if backend == "npu" else whole,
        budget=_budget(recipe.bits_per_weight, backend, precision),
        # On the GPU, a matrix that a quantized export left in floats was left so on purpose.
        compensates=precision == "w4a16" and not (backend == "gpu" and source.is_quantized),
    )


def _budget(bits: float | None, backend: Backend, precision: str) -> float | None:
    has_budget = (backend, precision) == ("npu", "w4a16")
    if bits is None:
        return DEFAULT_BITS_PER_WEIGHT if has_budget else None
    if not has_budget:
        raise InputError("a budget of bits is for w4a16 on the NPU.", "leave out --bits-per-weight")
    if not 4 <= bits <= 8:
        raise InputError(f"the budget is {bits:g} bits a weight.", "choose one from 4 to 8")
    return bits


def _context_lengths(config: DecoderConfig, given: tuple[int, ...]) -> tuple[int, ...]:
    longest = min(config.rope.max_positions, MAX_CONTEXT_LENGTH)
    contexts = sorted(set(given or [min(DEFAULT_CONTEXT_LENGTH, longest)]))
    for context in contexts:
        if not 2 <= context <= longest:
            limit = "Inlay's limit" if longest == MAX_CONTEXT_LENGTH else 'the model\'s "max_position_embeddings"'
            raise InputError(f"the context length is {context}.", f"choose one from 2 to {longest:,}, which is {limit}")
    if len(contexts) > MAX_CONTEXT_LENGTHS:
        raise InputError(f"there are {len(contexts)} context lengths.", f"choose at most {MAX_CONTEXT_LENGTHS}")
    config.attention_window(contexts[-1])  # refuses windows that differ by layer
    return tuple(contexts)


def _prefill_length(given: int | None, context: int) -> int:
    widest = min(context, MAX_PREFILL_LENGTH)
    prefill = min(DEFAULT_PREFILL_LENGTH, context) if given is None else given
    if not 1 <= prefill <= widest:
        raise InputError(
            f"the prefill length is {prefill}, with a context of {context:,}.", f"choose one from 1 to {widest:,}"
        )
    return prefill
