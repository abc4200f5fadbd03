"""Time a decoder. A step costs the same whatever its tokens are, and here no end token cuts an answer short."""

import time

import numpy as np

from inlay.results import Timing
from inlay.tasklib.generation.sequence import StaticModel, TokenSequence
from inlay.tasklib.latency import percentiles

_PROMPT_WINDOWS = 2
_DECODED_TOKENS = 32


def time_answers(model: StaticModel, mode: str, answers: int) -> tuple[list[Timing], str]:
    prompt = min(_PROMPT_WINDOWS * model.prefill_length, model.context_length // 2)
    decoded = min(_DECODED_TOKENS, model.context_length - prompt)
    warming = TokenSequence(model)
    next(warming.prefill([0]))
    warming.decode(0)

    clocks = []
    for _ in range(answers):
        sequence = TokenSequence(model)
        clock = [time.perf_counter()]
        *_, logits = sequence.prefill([0] * prompt)
        for _ in range(decoded):
            token = int(logits[-1].argmax())
            clock.append(time.perf_counter())
            logits = sequence.decode(token)
        clocks.append([*clock, time.perf_counter()])
    first_tokens, steps = np.split(np.diff(clocks), [1], axis=1)
    first_token_ms = round(1000 * float(np.median(first_tokens)), 3)
    timing = Timing(mode, None, percentiles(steps), first_token_ms, round(1 / float(steps.mean()), 2))
    return [timing], f"The prompt has {prompt} tokens, and the percentiles are of the {decoded} decoded after it."
