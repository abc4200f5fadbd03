"""The sections that tasks add to the results of `build`, `verify`, `run` and `bench`.

Any dataclass can be a section. `report/summaries.py` shows one that it does not know as a row for each field.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from inlay.errors import InlayError
from inlay.results import (
    ONLY_ON_A_PAGE,
    GraphEstimate,
    OutputScore,
    Place,
    Placement,
    PrecisionTried,
    RepairCost,
    SampleRun,
)

# The sections of networks


@dataclass(frozen=True)
class TaskScore:
    """The task's own measure, against the float model. It has no value until real items have been run."""

    name: str
    metric: str
    value: float | None


@dataclass(frozen=True)
class GraphSummary:
    name: str
    inputs: dict[str, tuple[int | None, ...] | None]
    stages: tuple[str, ...]


@dataclass(frozen=True)
class NetworkBuild:
    # How many have each precision.
    operators: dict[str, int]
    graphs: tuple[GraphSummary, ...]
    calibration_samples: int
    placement: Placement
    rewrites: dict[str, int]
    repair_costs: dict[str, RepairCost]
    sample: SampleRun | None
    # A microcontroller's compiler gives this, of the first graph.
    estimate: GraphEstimate | None
    # Plain tensors have none.
    task: TaskScore | None
    # These are the precisions among which `auto` chose.
    candidates: tuple[PrecisionTried, ...]


@dataclass(frozen=True)
class LayerScore:
    name: str
    op: str
    graph: str
    position: int
    # The SQNR of its result, with all the error that came before.
    sqnr_db: float
    # That of its result against the float layer's, for the same inputs.
    own_db: float
    # That of the worst output if this layer's error were the only one, or None if it was not measured.
    output_db: float | None
    # What most of its own error comes from.
    cause: Literal["rounding", "clipping"] = "rounding"


@dataclass(frozen=True)
class Difference:
    """An item on which the bundle is furthest from the float model, with what each makes of it."""

    input: str
    ours: str
    expected: str
    agreement: float | None
    # Small JPEGs of a photo, with each answer drawn on it.
    our_picture: bytes | None = field(default=None, repr=False, metadata={ONLY_ON_A_PAGE: True})
    expected_picture: bytes | None = field(default=None, repr=False, metadata={ONLY_ON_A_PAGE: True})


@dataclass(frozen=True)
class LabelledScore:
    """The bundle and its float model, against the user's labels. There are no values if those have nothing to find."""

    metric: str
    value: float | None
    float_value: float | None
    photos: int


@dataclass(frozen=True)
class NetworkScores:
    data: str
    samples: int
    outputs: tuple[OutputScore, ...]
    # The worst comes first.
    layers: tuple[LayerScore, ...]
    layers_ran_on: Place
    min_sqnr: float | None
    # Plain tensors have none.
    task: TaskScore | None = None
    # The largest comes first.
    differences: tuple[Difference, ...] = ()
    labelled: LabelledScore | None = None


@dataclass(frozen=True)
class NetworkBench:
    # That of the first graph.
    estimate: GraphEstimate
    graphs: dict[str, GraphEstimate]


@dataclass(frozen=True)
class SavedArrays:
    graph: str
    samples: int
    output: str
    outputs: dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Failure:
    """An item that gave no result."""

    input: str
    error: str
    next: str
    exit_status: int

    @classmethod
    def of(cls, name: str, error: InlayError) -> Self:
        return cls(name, error.cause, error.next_step, error.exit_status)


@dataclass(frozen=True)
class ItemResults:
    task: str
    # Each is what `Session.predict` gives for an item, with its `input`.
    results: tuple[dict[str, Any], ...]
    failures: tuple[Failure, ...]
    # The answers were drawn in this folder.
    pictures: str | None = field(default=None, kw_only=True)


# The sections of decoders

# "weights" is the rounding of a matrix, and "rounding" that of an activation. "clipping" is an activation out of range.
Cause = Literal["weights", "rounding", "clipping"]


@dataclass(frozen=True)
class Agreement:
    """How close one graph's predictions came to the float model's."""

    tokens: int
    kl: float
    top1: float


@dataclass(frozen=True)
class TensorLoss:
    name: str
    cause: Cause
    # The KL that it would cause if it were the only error, to second order.
    kl: float
    # The SQNR of the activation, or of the matrix's product, against the float one.
    own_db: float


@dataclass(frozen=True)
class LayerLoss:
    """What one of a decoder's layers, its embedding or its head adds to the KL divergence."""

    name: str
    # Its place in the model, where the embedding is 0.
    position: int
    kl: float
    # The worst comes first.
    tensors: tuple[TensorLoss, ...]


@dataclass(frozen=True)
class Estimate:
    """A decoder's steps. Cycles and times are None where the compiler has no cost model for the architecture."""

    stand_in: str | None
    prefill_cycles: int | None
    decode_cycles: int | None
    prefill_ms: float | None
    decode_ms: float | None
    prefill_bytes_read: int
    decode_bytes_read: int
    # These three are None for a bundle without drafts.
    draft_cycles: int | None = None
    draft_ms: float | None = None
    draft_bytes_read: int | None = None
    # What goes into the NPU and out of it in a step, by graph.
    bytes_crossing: dict[str, int] = field(default_factory=dict)
    # The cache is among those bytes.
    cache_bytes: int = 0


@dataclass(frozen=True)
class Drafting:
    """Steps counted over greedy answers. The cycles are the estimate's, and the host's time is this machine's."""

    ran_on: Literal["cpu"]
    prompts: int
    tokens: int
    steps: int
    tokens_per_step: float
    cycles_per_token: int | None
    host_ms_per_token: float
    # It has entries where the file names groups of prompts.
    groups: dict[str, Drafting]


@dataclass(frozen=True)
class DecoderBuild:
    context_length: int
    # They run from the shortest to `context_length`.
    context_lengths: tuple[int, ...]
    prefill_length: int
    draft_length: int
    parts: int
    calibration_tokens: int
    placement: Placement | None
    cpu_stages: tuple[str, ...]
    # The average, where a budget of bits was spent.
    bits_per_weight: float | None
    # The verdict rests on this.
    kl: float | None
    # What the build changed to keep its accuracy, and what that cost.
    repairs: tuple[str, ...]


@dataclass(frozen=True)
class DecoderScores:
    text: str
    tokens: int
    kl: float
    top1: float
    perplexity: float
    reference_perplexity: float
    graphs: dict[str, Agreement]
    max_kl: float | None
    # The worst comes first.
    layers: tuple[LayerLoss, ...]


@dataclass(frozen=True)
class DecoderBench:
    context_length: int
    prefill_length: int
    draft_length: int
    estimate: Estimate
    shorter_contexts: dict[int, Estimate]
    drafting: Drafting | None = None


@dataclass(frozen=True)
class GeneratedText:
    text: str
    reasoning: str
    prompt_tokens: int
    tokens: tuple[int, ...]
    stop_reason: str | None


# The sections of speech models


@dataclass(frozen=True)
class WordErrorRates:
    """A rate is None where no words were expected."""

    float_words: int
    against_float: float | None
    # The words of those recordings that have a true transcript.
    true_words: int
    against_truth: float | None
    float_against_truth: float | None


@dataclass(frozen=True)
class SpeechScores:
    data: str
    samples: int
    task: TaskScore
    # The largest comes first.
    differences: tuple[Difference, ...]
    word_errors: WordErrorRates


@dataclass(frozen=True)
class SpeechEstimate:
    window_cycles: int | None
    token_cycles: int | None
    # These two are assumed.
    seconds_a_window: float
    tokens_a_second: int
    # The estimated seconds of the target's NPU for a second of speech.
    real_time_factor: float | None


@dataclass(frozen=True)
class SpeechBench(NetworkBench):
    speech: SpeechEstimate


@dataclass(frozen=True)
class Transcripts(ItemResults):
    output: str | None
