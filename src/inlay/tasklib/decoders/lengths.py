"""Settle the context and prefill lengths against the model, before any slow work."""

from collections.abc import Sequence

from inlay.errors import InputError
from inlay.models.config import DecoderConfig

DEFAULT_CONTEXT_LENGTH = 1024
MAX_CONTEXT_LENGTH = 32768
MAX_CONTEXT_LENGTHS = 4
MAX_PREFILL_LENGTH = 1024
MAX_DRAFT_LENGTH = 128
# Each context is compiled by itself, so they are few. Below the first, a step's time is nearly all the weights'.
_SHORTER_LENGTHS = (1024, 4096, 16384)


def context_lengths(config: DecoderConfig, given: Sequence[int], *, only_given: bool = False) -> tuple[int, ...]:
    """The lengths to build, from the shortest. A single long one comes with shorter ones, unless `only_given`."""
    longest = min(config.max_positions, MAX_CONTEXT_LENGTH)
    contexts = sorted(set(given))
    if not contexts:
        contexts = [min(DEFAULT_CONTEXT_LENGTH, longest)]
    for context in contexts:
        if not 2 <= context <= longest:
            limit = 'the model\'s "max_position_embeddings"'
            if longest == MAX_CONTEXT_LENGTH:
                limit = "Inlay's limit"
            raise InputError(f"the context length is {context}.", f"choose one from 2 to {longest:,}, which is {limit}")
    if len(contexts) > MAX_CONTEXT_LENGTHS:
        raise InputError(f"there are {len(contexts)} context lengths.", f"choose at most {MAX_CONTEXT_LENGTHS}")
    if len(contexts) == 1 and not only_given:
        shorter = [length for length in _SHORTER_LENGTHS if 2 * length <= contexts[0]]
        contexts = [*shorter, *contexts]
    return tuple(contexts)


def prefill_length(given: int | None, usual: int, context: int) -> int:
    widest = min(context, MAX_PREFILL_LENGTH)
    prefill = given
    if prefill is None:
        prefill = min(usual, context)
    if not 1 <= prefill <= widest:
        raise InputError(
            f"the prefill length is {prefill}, with a context of {context:,}.", f"choose one from 1 to {widest:,}"
        )
    return prefill


def draft_length(given: int | None, usual: int, context: int) -> int:
    widest = min(context, MAX_DRAFT_LENGTH)
    draft = given
    if draft is None:
        draft = min(usual, context)
    if draft != 0 and not 2 <= draft <= widest:
        raise InputError(
            f"the draft length is {draft}, with a context of {context:,}.",
            f"choose one from 2 to {widest}, or 0 for no drafts",
        )
    return draft
