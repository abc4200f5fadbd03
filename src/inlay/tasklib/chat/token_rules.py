"""The tokens that a model's generation config forbids or favours, given the text so far, as `transformers` has them."""

from collections.abc import Sequence

import numpy as np

from inlay.graph.arrays import Array, Floats
from inlay.tasklib.generation.settings import SamplingDefaults

# A ban is far beyond any logit, yet finite, so that there is a choice where a schema allows only forbidden tokens.
_BAN = 10_000


def under_the_models_rules(
    logits: Floats, prompt: Sequence[int], answer: Sequence[int], rules: SamplingDefaults, end_tokens: Sequence[int]
) -> Floats:
    """The logits of the token after `answer`, before any penalty or sampling."""
    banned: list[int] = []
    if not answer:
        banned += rules.begin_suppress_tokens
    if len(answer) < rules.min_new_tokens or len(prompt) + len(answer) < rules.min_length:
        banned += end_tokens
    if not (banned or rules.no_repeat_ngram_size or rules.bad_words_ids or rules.sequence_bias):
        return logits

    text = (*prompt, *answer)
    for words in rules.bad_words_ids:
        # With an end token banned, the answer could never end.
        is_an_end_token = len(words) == 1 and words[0] in end_tokens
        if not is_an_end_token and _would_complete(text, words):
            banned.append(words[-1])
    if 0 < rules.no_repeat_ngram_size <= len(text):
        banned += _would_repeat(np.array(text), rules.no_repeat_ngram_size).tolist()

    logits = logits.astype(np.float32)
    for tokens, bias in rules.sequence_bias:
        if _would_complete(text, tokens):
            logits[tokens[-1]] += bias
    logits[banned] -= _BAN
    return logits


def _would_complete(text: tuple[int, ...], tokens: tuple[int, ...]) -> bool:
    """Whether the text ends with all but the last of the tokens."""
    start = tokens[:-1]
    return not start or text[-len(start) :] == start


def _would_repeat(text: Array, size: int) -> Array:
    """The tokens after which the text would end with an n-gram that it has already."""
    ngrams = np.lib.stride_tricks.sliding_window_view(text, size)
    ending = text[len(text) - size + 1 :]
    starts_with_ending = (ngrams[:, :-1] == ending).all(axis=1)
    repeating: Array = ngrams[starts_with_ending, -1]
    return repeating
