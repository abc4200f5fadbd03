"""`inlay bench --prompts`: count the steps that drafts take over some answers, and what the estimate makes of them."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from inlay import progress
from inlay.backends.loader import Loader
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.results import Drafting, Estimate
from inlay.tasklib.chat.answers import Generation
from inlay.tasklib.chat.prompts import Prompt
from inlay.tasklib.chat.runner import first_guesses, text_tools
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.sequence import Executor, Graphs, TokenSequence
from inlay.tasklib.generation.settings import settings_of

TOKENS_AN_ANSWER = 96


@dataclass
class StepCount:
    """Of some answers, after their first tokens, which prefill gives."""

    prompts: int = 0
    tokens: int = 0
    steps: Counter[tuple[int, str]] = field(default_factory=Counter)  # by context, and "decode" or "draft"
    host_seconds: float = 0.0

    def __add__(self, other: "StepCount") -> "StepCount":
        return StepCount(*(getattr(self, each.name) + getattr(other, each.name) for each in dataclasses.fields(self)))

    def priced(self, estimates: Mapping[int, Estimate], groups: dict[str, Drafting]) -> Drafting:
        tokens = max(self.tokens, 1)
        costs = [
            (count, estimates[context].draft_cycles if kind == "draft" else estimates[context].decode_cycles)
            for (context, kind), count in self.steps.items()
        ]
        cycles = sum(count * (cost or 0) for count, cost in costs)
        return Drafting(
            ran_on="cpu",
            prompts=self.prompts,
            tokens=self.tokens,
            steps=self.steps.total(),
            tokens_per_step=round(tokens / max(self.steps.total(), 1), 3),
            cycles_per_token=round(cycles / tokens) if cycles else None,
            host_ms_per_token=round(1000 * self.host_seconds / tokens, 3),
            groups=groups,
        )


def count_steps(loader: Loader, groups: Mapping[str, Sequence[Prompt]]) -> dict[str, StepCount]:
    """Answer each prompt greedily on the reference CPU, with drafts that start afresh."""
    bundle = loader.bundle
    settings = settings_of(bundle)
    if not settings.draft_length:
        raise InputError(f"{bundle.folder} has no graph for drafts.", "build it again with --draft-length 32")
    bundle.check_files("host")
    encoder, grammars = text_tools(bundle)
    # The model's own sampling would give another count at every run.
    options = {"max_tokens": TOKENS_AN_ANSWER, "temperature": 0, "repetition_penalty": 1}
    prompts = [(group, encoder.question(prompt, options)) for group, members in groups.items() for prompt in members]
    model = static_model(settings, loader.load("cpu", settings.components_to_run(drafts=True)))
    guesses = first_guesses(bundle)
    runs: list[tuple[tuple[int, str, int], float]] = []

    def timed(context: int, kind: str, parts: Sequence[Executor]) -> list[Executor]:
        return [_Timed(part, (context, kind, index), runs.append) for index, part in enumerate(parts)]

    contexts = {
        length: Graphs(each.prefill, timed(length, "decode", each.decode), timed(length, "draft", each.draft))
        for length, each in model.contexts.items()
    }
    model = dataclasses.replace(model, contexts=contexts)
    counts = {group: StepCount() for group in groups}
    with progress.step("answer the prompts", len(prompts)) as advance:
        for group, prompt in prompts:
            sequence = TokenSequence(model)
            answer = Generation(nullcontext(sequence), grammars, prompt, None, guesses)
            with progress.silenced():
                next(answer, None)
                runs.clear()  # of any tokens that the first piece of text took
                first = sequence.length
                started = time.perf_counter()
                "".join(answer)
            on_host = time.perf_counter() - started - sum(seconds for _, seconds in runs)
            steps = Counter((context, kind) for (context, kind, part), _ in runs if part == 0)
            counts[group] += StepCount(1, sequence.length - first, steps, on_host)
            advance(1)
    return counts


@dataclass(frozen=True)
class _Timed:
    graph: Executor
    label: tuple[int, str, int]
    record: Callable[[tuple[tuple[int, str, int], float]], None]

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        started = time.perf_counter()
        results = self.graph.run(tensors)
        self.record((self.label, time.perf_counter() - started))
        return results
