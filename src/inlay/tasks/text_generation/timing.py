"""Time a decoder. A step costs the same whatever its tokens are, and here no end token cuts an answer short."""

import time

import numpy as np

from inlay.graph.arrays import Floats
from inlay.results import Timing
from inlay.tasklib.generation.sequence import StaticModel, TokenSequence
from inlay.tasklib.latency import percentiles

_PROMPT_WINDOWS = 2
_DECODED_TOKENS = 32


def time_answers(model: StaticModel, mode: str, answers: int) -> tuple[list[Timing], str]:
    prompt_length = min(_PROMPT_WINDOWS * model.prefill_length, model.context_length // 2)
    decoded = min(_DECODED_TOKENS, model.context_length - prompt_length)
    warm_up = TokenSequence(model)
    next(warm_up.prefill([0]))
    warm_up.decode(0)

    first_token_seconds = []
    step_seconds = []
    for _ in range(answers):
        durations = _time_one_answer(model, prompt_length, decoded)
        first_token_seconds.append(durations[0])
        step_seconds.append(durations[1:])
    steps = np.array(step_seconds)
    first_token_ms = round(1000 * float(np.median(first_token_seconds)), 3)
    tokens_per_second = round(1 / float(steps.mean()), 2)
    timing = Timing(mode, None, percentiles(steps), first_token_ms, tokens_per_second)
    note = f"The prompt has {prompt_length} tokens, and the percentiles are of the {decoded} decoded after it."
    return [timing], note


def _time_one_answer(model: StaticModel, prompt_length: int, decoded: int) -> Floats:
    """The seconds until the first token, and then those of each step."""
    sequence = TokenSequence(model)
    clock = [time.perf_counter()]
    logits = list(sequence.prefill([0] * prompt_length))[-1]
    for _ in range(decoded):
        token = int(logits[-1].argmax())
        clock.append(time.perf_counter())
        logits = sequence.decode(token)
    clock.append(time.perf_counter())
    return np.diff(clock)
