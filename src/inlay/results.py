"""What the commands report. A result's fields are the keys of its `--json` document."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from inlay.errors import InlayError
from inlay.verdicts import Verdict

ONLY_ON_A_PAGE = "only on a page"  # in the metadata of a field that `--json` leaves out

Place = Literal["device", "emulator", "cpu"]
On = Literal["auto", "device", "emulator", "cpu"]  # where the user asks to run
Processor = Literal["npu", "gpu"]
Precision = Literal["w8a8", "w8a16", "fp16"]  # of one operator on the NPU
# What a model's state is for. A "stream" comes a step at a time. LSTMs that take a whole "sequence" in each run keep
# their state too, though the next run is usually of another sequence.
StateKind = Literal["stream", "sequence"]
StateUse = Literal["carry", "clear"]  # from one sample to the next


@dataclass(frozen=True)
class NodeVerdict:
    name: str
    op: str
    place: Literal["npu", "cpu", "folded"]  # A folded node is worked out when the model is built, and never runs.
    reason: str | None = None
    advice: str | None = None
    rule: str | None = None
    repair: str | None = None  # how `build` gets it onto the NPU


@dataclass(frozen=True)
class Placement:
    """Operators of the compiled graphs, counted from the compiler's own assignment."""

    npu_nodes: int  # on the back end that the bundle is for
    cpu_nodes: int
    partitions: int | None = None  # the most that one run of an ONNX model passes through
    fallbacks: tuple[NodeVerdict, ...] = ()


@dataclass(frozen=True)
class Sizes:
    device: int  # every file that an application ships
    binaries: int
    portable: int
    saved_by_sharing: int | None  # None where a binary does not say, as the GPU's does not


@dataclass(frozen=True)
class DeviceMemory:
    """The bytes that a loaded bundle takes on a Snapdragon, by its binaries' own metadata."""

    weights: int  # with the graphs' code
    cache: int  # of keys and values, at the longest context
    inputs_and_outputs: int  # of every graph, as loading counts them, beyond that one cache
    spill: int  # inner tensors that do not fit the NPU's own memory
    total: int
    limit: int  # what one process of the NPU can map


@dataclass(frozen=True)
class BuildResult:
    output: str
    model: str
    revision: str | None
    target: str
    backend: Processor
    precision: str
    context_length: int
    prefill_length: int
    parts: int
    calibration_tokens: int
    compiled: bool
    placement: Placement | None
    cpu_stages: tuple[str, ...]
    bytes: Sizes
    seconds: dict[str, float]
    log: str
    warnings: tuple[str, ...]
    context_lengths: tuple[int, ...]  # from the shortest to `context_length`
    bits_per_weight: float | None  # where a budget was spent
    reused_steps: int  # that the build cache already held
    verdict: Verdict
    verdict_reason: str
    draft_length: int = 0
    memory: DeviceMemory | None = None
    kl: float | None = None  # that the verdict rests on
    repairs: tuple[str, ...] = ()  # what the build changed to keep its accuracy, and what that cost


@dataclass(frozen=True)
class CacheResult:
    folder: str
    entries: int
    bytes: int
    limit_bytes: int
    freed_bytes: int


@dataclass(frozen=True)
class ExportResult:
    output: str
    purpose: Literal["device", "cpu"]
    files: tuple[str, ...]
    bytes: int
    warnings: tuple[str, ...]
    operators: tuple[str, ...]  # that firmware must register
    next: str  # what to do with the folder


@dataclass(frozen=True)
class Agreement:
    """How close one graph's predictions came to the float model's."""

    tokens: int
    kl: float
    top1: float


# "weights" is the rounding of a matrix, and "rounding" that of an activation. "clipping" is an activation out of range.
Cause = Literal["weights", "rounding", "clipping"]


@dataclass(frozen=True)
class TensorLoss:
    name: str
    cause: Cause
    kl: float  # that it would cause if it were the only error, to second order
    own_db: float  # of the activation, or of the matrix's product, against the float one


@dataclass(frozen=True)
class LayerLoss:
    """What one of a decoder's layers, its embedding or its head adds to the KL divergence."""

    name: str
    position: int  # in the model, where the embedding is 0
    kl: float
    tensors: tuple[TensorLoss, ...]  # the worst first


@dataclass(frozen=True)
class VerifyResult:
    ran_on: Place
    ran: str
    files: tuple[str, ...]
    reference: str
    text: str
    tokens: int
    kl: float
    top1: float
    perplexity: float
    reference_perplexity: float
    graphs: dict[str, Agreement]
    max_kl: float | None
    passed: bool | None  # None when no threshold was asked for
    warnings: tuple[str, ...]
    verdict: Verdict
    verdict_reason: str
    layers: tuple[LayerLoss, ...] = ()  # the worst first


@dataclass(frozen=True)
class RunResult:
    ran_on: Place
    ran: str
    text: str
    prompt_tokens: int
    tokens: tuple[int, ...]
    stop_reason: str | None
    seconds: float
    reasoning: str


@dataclass(frozen=True)
class Estimate:
    """The compiler's estimate. Cycles and times are None where it has no cost model for the architecture."""

    stand_in: str | None
    prefill_cycles: int | None
    decode_cycles: int | None
    prefill_ms: float | None
    decode_ms: float | None
    prefill_bytes_read: int
    decode_bytes_read: int
    draft_cycles: int | None = None  # These three are None for a bundle without drafts.
    draft_ms: float | None = None
    draft_bytes_read: int | None = None
    bytes_crossing: dict[str, int] = field(default_factory=dict)  # into the NPU and out of it in a step, by graph
    cache_bytes: int = 0  # which are among those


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
    groups: dict[str, Drafting]  # where the file names groups of prompts


@dataclass(frozen=True)
class BenchResult:
    ran_on: Literal["not run"]
    target: str
    context_length: int
    prefill_length: int
    files: tuple[str, ...]
    estimate: Estimate
    note: str
    shorter_contexts: dict[int, Estimate]
    draft_length: int = 0
    drafting: Drafting | None = None
    memory: DeviceMemory | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class GraphEstimate:
    """None for what the chip's tools do not give. The sizes of memory are a microcontroller's."""

    stand_in: str | None
    cycles: int | None
    ms: float | None
    bytes_read: int | None
    sram_bytes: int | None = None
    flash_bytes: int | None = None
    dram_bytes: int | None = None
    arena_bytes: int | None = None  # TensorFlow Lite Micro's, which is part of the SRAM, or of the DRAM if there is any
    arena_measured: bool | None = None  # by its own allocator. Otherwise it is an estimate.

    def __add__(self, other: GraphEstimate) -> GraphEstimate:
        """The cost of running one graph after the other."""
        return GraphEstimate(
            self.stand_in,
            None if self.cycles is None or other.cycles is None else self.cycles + other.cycles,
            None if self.ms is None or other.ms is None else round(self.ms + other.ms, 4),
            (self.bytes_read or 0) + (other.bytes_read or 0),
        )


@dataclass(frozen=True)
class RepairCost:
    """What a repair adds to each run, and to the model."""

    multiply_adds: int
    weights: int

    def __add__(self, other: RepairCost) -> RepairCost:
        return RepairCost(self.multiply_adds + other.multiply_adds, self.weights + other.weights)


@dataclass(frozen=True)
class Reason:
    """One reason, and all the nodes that it keeps off the NPU."""

    rule: str
    sentence: str
    advice: str
    repair: str | None
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Outlook:
    """Where the model stands once `build` has rewritten it."""

    partitions: int
    npu_share: float
    unsized_nodes: int
    fallbacks: tuple[NodeVerdict, ...]
    rewrites: dict[str, int]
    repair_costs: dict[str, RepairCost]
    estimate: GraphEstimate | None


@dataclass(frozen=True)
class CheckResult:
    model: str
    target: str
    precision: str
    decided_by: Literal["rules", "rules and compiler"]
    nodes: tuple[NodeVerdict, ...]
    edges: tuple[tuple[int, int], ...]  # from a node to its reader, as indices into `nodes`
    partitions: int
    npu_share: float  # of the multiply-adds, from 0 to 1
    unsized_nodes: int  # whose multiply-adds only a run can tell. With any, the share is an upper limit.
    reasons: tuple[Reason, ...]
    after_build: Outlook
    passed: bool | None  # None unless every node was required to run on the NPU
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Comparison:
    """One model's check on each of several chips."""

    model: str
    targets: tuple[CheckResult, ...]
    passed: bool | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class OutputScore:
    """The figures in decibels are of the output's worst part. Every sample has the same weight in them."""

    name: str
    sqnr_db: float
    cosine: float
    top1: float | None  # None where there is nothing to choose between
    graph: str
    part: str | None  # the tensor that the worst part comes from, if the output joins several
    median_sample_db: float
    worst_sample_db: float
    worst_sample: int  # its place among the samples that were scored
    misshapen_samples: int  # for which the output has another shape than the original's. Each counts as 0 dB.


@dataclass(frozen=True)
class SampleRun:
    """The check with which a build ends, on the model's own outputs."""

    ran_on: Place
    data: str
    outputs: tuple[OutputScore, ...]
    on_reference_cpu: tuple[OutputScore, ...]
    agrees: bool | None  # None if only the reference CPU ran


@dataclass(frozen=True)
class TaskScore:
    """The task's own measure, against the float model. It has no value until real items have been run."""

    name: str
    metric: str
    value: float | None


@dataclass(frozen=True)
class Difference:
    """An item on which the bundle is furthest from the float model, with what each makes of it."""

    input: str
    ours: str
    expected: str
    agreement: float | None
    picture: bytes | None = field(default=None, repr=False, metadata={ONLY_ON_A_PAGE: True})  # a small JPEG


@dataclass(frozen=True)
class GraphSummary:
    name: str
    inputs: dict[str, tuple[int | None, ...] | None]
    stages: tuple[str, ...]


@dataclass(frozen=True)
class NetworkBuildResult:
    output: str
    model: str
    revision: str | None
    target: str
    backend: Processor
    precision: str
    operators: dict[str, int]  # by precision
    graphs: tuple[GraphSummary, ...]
    calibration_samples: int
    compiled: bool
    placement: Placement
    rewrites: dict[str, int]
    repair_costs: dict[str, RepairCost]
    sample: SampleRun | None
    estimate: GraphEstimate | None  # of the first graph, for a microcontroller
    bytes: Sizes
    seconds: dict[str, float]
    log: str
    warnings: tuple[str, ...]
    verdict: Verdict
    verdict_reason: str
    task: TaskScore | None = None  # None for plain tensors
    memory: DeviceMemory | None = None


@dataclass(frozen=True)
class LayerScore:
    name: str
    op: str
    graph: str
    position: int
    sqnr_db: float  # of its result, with all the error that came before
    own_db: float  # of its result, against the float layer's for the same inputs
    output_db: float | None  # of the worst output, if this layer's error were the only one; None if not measured
    cause: Literal["rounding", "clipping"] = "rounding"  # of most of its own error


@dataclass(frozen=True)
class WordErrorRates:
    """A rate is None where no words were expected."""

    float_words: int
    against_float: float | None
    true_words: int  # of the recordings that have a true transcript
    against_truth: float | None
    float_against_truth: float | None


@dataclass(frozen=True)
class NetworkVerifyResult:
    ran_on: Place
    ran: str
    files: tuple[str, ...]
    reference: str
    data: str
    samples: int
    outputs: tuple[OutputScore, ...]
    layers: tuple[LayerScore, ...]  # worst first
    layers_ran_on: Place
    min_sqnr: float | None
    passed: bool | None
    warnings: tuple[str, ...]
    verdict: Verdict
    verdict_reason: str
    task: TaskScore | None = None  # None for plain tensors
    differences: tuple[Difference, ...] = ()  # largest first
    word_errors: WordErrorRates | None = None  # of a speech model, which has no `outputs` or `layers`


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
class PredictionResult:
    ran_on: Place
    ran: str
    task: str
    results: tuple[dict[str, Any], ...]  # what `Session.predict` gives for each item, with its `input`
    seconds: float
    warnings: tuple[str, ...]
    failures: tuple[Failure, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class TranscriptResult(PredictionResult):
    output: str | None


@dataclass(frozen=True)
class NetworkRunResult:
    ran_on: Place
    ran: str
    graph: str
    samples: int
    output: str
    outputs: dict[str, tuple[int, ...]]
    seconds: float
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class SpeechEstimate:
    window_cycles: int | None
    token_cycles: int | None
    seconds_a_window: float  # These two are assumed.
    tokens_a_second: int
    real_time_factor: float | None  # the NPU's seconds for a second of speech


@dataclass(frozen=True)
class NetworkBenchResult:
    ran_on: Literal["not run"]
    target: str
    files: tuple[str, ...]
    estimate: GraphEstimate  # of the first graph
    graphs: dict[str, GraphEstimate]
    note: str
    warnings: tuple[str, ...] = ()
    speech: SpeechEstimate | None = None
    memory: DeviceMemory | None = None


@dataclass(frozen=True)
class LayerCost:
    name: str
    op: str
    cycles: int
    graph: str


@dataclass(frozen=True)
class LayersResult:
    ran_on: Literal["not run"]
    target: str
    estimate: GraphEstimate  # of the first graph
    graphs: dict[str, GraphEstimate]
    layers: tuple[LayerCost, ...]  # graph by graph, the costliest first
    note: str
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class BundleSummary:
    bundle: str
    task: str
    target: str
    precision: str
    device_bytes: int
    verdict: Verdict
    metric: str | None
    value: float | None
    judged_on: Place | Literal["not run"]
    cycles: int | None  # estimated, of a decoded token or of the first graph
    stand_in: str | None


@dataclass(frozen=True)
class SideBySide:
    ran_on: Literal["not run"]
    bundles: tuple[BundleSummary, ...]
    note: str
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Latency:
    """Percentiles, in milliseconds."""

    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Timing:
    power: str
    graph: str | None  # of an ONNX model
    latency_ms: Latency  # of a run, or of a decoded token
    first_token_ms: float | None = None
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class MeasuredResult:
    ran_on: Place
    ran: str
    runs: int
    timings: tuple[Timing, ...]
    note: str
    memory: DeviceMemory | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ability:
    name: str
    available: bool
    detail: str


@dataclass(frozen=True)
class DoctorResult:
    machine: dict[str, str]
    packages: dict[str, str | None]
    abilities: tuple[Ability, ...]
    log: str
