"""`inlay bench --prompts`: count the steps that drafts take over some answers, and what the estimate makes of them."""

import dataclasses
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from inlay import progress
from inlay.backends.loader import Loader
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.task_results import Drafting, Estimate
from inlay.tasklib.chat.answers import Generation
from inlay.tasklib.chat.prompts import Prompt, Question
from inlay.tasklib.chat.runner import built_in_ngrams, text_tools
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.sequence import Executor, Graphs, StaticModel, TokenSequence
from inlay.tasklib.generation.settings import settings_of

TOKENS_AN_ANSWER = 96


@dataclass
class StepCount:
    """What some answers took after their first tokens, which prefill gives."""

    prompts: int = 0
    tokens: int = 0
    # The steps are counted by their context length, and by "decode" or "draft".
    steps: Counter[tuple[int, str]] = field(default_factory=Counter)
    host_seconds: float = 0.0

    def __add__(self, other: "StepCount") -> "StepCount":
        return StepCount(
            prompts=self.prompts + other.prompts,
            tokens=self.tokens + other.tokens,
            steps=self.steps + other.steps,
            host_seconds=self.host_seconds + other.host_seconds,
        )

    def priced(self, estimates: Mapping[int, Estimate], groups: dict[str, Drafting]) -> Drafting:
        tokens = max(self.tokens, 1)
        cycles = 0
        for (context, kind), count in self.steps.items():
            if kind == "draft":
                cycles += count * (estimates[context].draft_cycles or 0)
            else:
                cycles += count * (estimates[context].decode_cycles or 0)
        cycles_per_token = None
        if cycles:
            cycles_per_token = round(cycles / tokens)
        return Drafting(
            ran_on="cpu",
            prompts=self.prompts,
            tokens=self.tokens,
            steps=self.steps.total(),
            tokens_per_step=round(tokens / max(self.steps.total(), 1), 3),
            cycles_per_token=cycles_per_token,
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
    questions: list[tuple[str, Question]] = []
    for group, prompts in groups.items():
        for prompt in prompts:
            questions.append((group, encoder.question(prompt, options)))
    runs: list[_Run] = []
    model = _timed(static_model(settings, loader.load("cpu", settings.components_to_run(drafts=True))), runs)
    ngrams = built_in_ngrams(bundle)

    counts = {group: StepCount() for group in groups}
    with progress.step("answer the prompts", len(questions)) as advance:
        for group, question in questions:
            sequence = TokenSequence(model)
            answer = Generation(nullcontext(sequence), grammars, question, None, ngrams)
            with progress.silenced():
                # The first piece of text may take several tokens, and none of those is counted.
                next(answer, None)
                runs.clear()
                first = sequence.length
                started = time.perf_counter()
                "".join(answer)
            on_host = time.perf_counter() - started - sum(run.seconds for run in runs)
            steps = Counter((run.context, run.kind) for run in runs if run.part == 0)
            counts[group] += StepCount(1, sequence.length - first, steps, on_host)
            advance(1)
    return counts


@dataclass(frozen=True)
class _Run:
    context: int
    kind: str
    part: int
    seconds: float


@dataclass(frozen=True)
class _TimedGraph:
    graph: Executor
    context: int
    kind: str
    part: int
    runs: list[_Run]

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        started = time.perf_counter()
        outputs = self.graph.run(tensors)
        self.runs.append(_Run(self.context, self.kind, self.part, time.perf_counter() - started))
        return outputs


def _timed(model: StaticModel, runs: list[_Run]) -> StaticModel:
    """The model, with decode and draft graphs that append each of their runs to `runs`."""
    contexts = {}
    for length, graphs in model.contexts.items():
        decode = [_TimedGraph(graph, length, "decode", part, runs) for part, graph in enumerate(graphs.decode)]
        draft = [_TimedGraph(graph, length, "draft", part, runs) for part, graph in enumerate(graphs.draft)]
        contexts[length] = Graphs(graphs.prefill, decode, draft)
    return dataclasses.replace(model, contexts=contexts)
