"""What the commands report. A result's fields are the keys of its `--json` document.

`build`, `verify`, `run` and `bench` each have one result, with a section for the task. `task_results.py` has those.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from inlay.verdicts import Verdict

# In a field's metadata, this says that `--json` leaves it out.
ONLY_ON_A_PAGE = "only on a page"

Place = Literal["device", "emulator", "cpu"]
# Where the user asks to run.
On = Literal["auto", "device", "emulator", "cpu"]
Processor = Literal["npu", "gpu"]
# The precision of one operator on the NPU.
Precision = Literal["w8a8", "w8a16", "fp16"]
# What a model's state is for. A "stream" comes a step at a time. LSTMs that take a whole "sequence" in each run keep
# their state too, though the next run is usually of another sequence.
NetworkStateKind = Literal["stream", "sequence"]
# What becomes of that state from one sample to the next.
StateUse = Literal["carry", "clear"]


@dataclass(frozen=True)
class WithDetails:
    """A result with a section for the task. The section's fields read as the result's own, in Python as in JSON."""

    details: Any = field(kw_only=True)

    def __getattr__(self, name: str) -> Any:
        if name == "details":  # Only a copy that is still being made lacks them.
            raise AttributeError(name)
        return getattr(self.details, name)


@dataclass(frozen=True)
class NodeVerdict:
    name: str
    op: str
    # A folded node is worked out when the model is built, and never runs.
    place: Literal["npu", "cpu", "folded"]
    reason: str | None = None
    advice: str | None = None
    rule: str | None = None
    # How `build` gets the node onto the NPU.
    repair: str | None = None


@dataclass(frozen=True)
class Placement:
    """Operators of the compiled graphs, counted from the compiler's own assignment."""

    # In a bundle for the GPU, these are the GPU's.
    npu_nodes: int
    cpu_nodes: int
    # The most that one run of a network passes through.
    partitions: int | None = None
    fallbacks: tuple[NodeVerdict, ...] = ()


@dataclass(frozen=True)
class Sizes:
    # This counts every file that an application ships.
    device: int
    binaries: int
    portable: int
    # It is None where a binary does not say, as the GPU's does not.
    saved_by_sharing: int | None


@dataclass(frozen=True)
class DeviceMemory:
    """The bytes that a loaded bundle takes on a Snapdragon, by its binaries' own metadata."""

    # The graphs' code is counted with them.
    weights: int
    # The keys and values, at the longest context.
    cache: int
    # Those of every graph, as loading counts them, beyond that one cache.
    inputs_and_outputs: int
    # The inner tensors that do not fit the NPU's own memory.
    spill: int
    total: int
    # What one process of the NPU can map.
    limit: int


@dataclass(frozen=True)
class Ranged:
    """An estimate, and the range in which about nine in ten of the measurements that it was tried on lie."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class OnChip:
    """The estimated speed on the target itself: a graph's milliseconds, or a language model's tokens a second."""

    # This names the graph, or the context.
    of: str
    milliseconds: Ranged | None = None
    tokens_per_second: Ranged | None = None
    prefill_tokens_per_second: Ranged | None = None
    # These are the bundle's other graphs, or its shorter contexts.
    others: tuple[OnChip, ...] = ()
    # It says what the estimate rests on.
    note: str = ""


@dataclass(frozen=True)
class BuildResult(WithDetails):
    output: str
    model: str
    revision: str | None
    target: str
    backend: Processor
    precision: str
    compiled: bool
    bytes: Sizes
    memory: DeviceMemory | None
    on_chip: OnChip | None
    seconds: dict[str, float]
    # How many steps the build cache already held.
    reused_steps: int
    log: str
    warnings: tuple[str, ...]
    verdict: Verdict
    verdict_reason: str


@dataclass(frozen=True)
class VerifyResult(WithDetails):
    ran_on: Place
    ran: str
    files: tuple[str, ...]
    reference: str
    # It is None unless a threshold was asked for.
    passed: bool | None
    warnings: tuple[str, ...]
    verdict: Verdict
    verdict_reason: str


@dataclass(frozen=True)
class RunResult(WithDetails):
    ran_on: Place
    ran: str
    seconds: float
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class BenchResult(WithDetails):
    """The compiler's estimate."""

    ran_on: Literal["not run"]
    target: str
    files: tuple[str, ...]
    note: str
    memory: DeviceMemory | None
    on_chip: OnChip | None
    warnings: tuple[str, ...]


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
    # The operators that firmware must register.
    operators: tuple[str, ...]
    # What to do with the folder.
    next: str


@dataclass(frozen=True)
class GraphEstimate:
    """A figure is None if the chip's tools do not give it. The sizes of memory are a microcontroller's."""

    stand_in: str | None
    cycles: int | None
    ms: float | None
    bytes_read: int | None
    sram_bytes: int | None = None
    flash_bytes: int | None = None
    dram_bytes: int | None = None
    # TensorFlow Lite Micro's arena is part of the SRAM, or of the DRAM if there is any.
    arena_bytes: int | None = None
    # Whether its own allocator measured the arena. Otherwise that is an estimate.
    arena_measured: bool | None = None

    def __add__(self, other: GraphEstimate) -> GraphEstimate:
        """The cost of running one graph after the other."""
        cycles = None
        if self.cycles is not None and other.cycles is not None:
            cycles = self.cycles + other.cycles
        ms = None
        if self.ms is not None and other.ms is not None:
            ms = round(self.ms + other.ms, 4)
        return GraphEstimate(self.stand_in, cycles, ms, (self.bytes_read or 0) + (other.bytes_read or 0))


@dataclass(frozen=True)
class PrecisionTried:
    """A precision that `auto` has tried, on the reference CPU."""

    graph: str
    precision: str
    metric: str
    value: float
    # This is the task's smooth loss, or else the worst output's ratio of noise to signal.
    loss: float
    # This is the compiler's estimate, where it has one.
    cycles: int | None
    enough: bool
    chosen: bool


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
    # This is why `build` will refuse the model, if it will.
    refusal: str | None = None
    # These nodes are on the NPU unless the samples' values are too far apart for it. With samples, there are none.
    depends_on_samples: tuple[str, ...] = ()


@dataclass(frozen=True)
class CheckResult:
    model: str
    target: str
    precision: str
    decided_by: Literal["rules", "rules and compiler"]
    nodes: tuple[NodeVerdict, ...]
    # Each goes from a node to its reader, as indices into `nodes`.
    edges: tuple[tuple[int, int], ...]
    partitions: int
    # The NPU's share of the multiply-adds, from 0 to 1.
    npu_share: float
    # Only a run can tell the multiply-adds of these. With any, the share is an upper limit.
    unsized_nodes: int
    reasons: tuple[Reason, ...]
    after_build: Outlook
    # It is None unless every node was required to run on the NPU.
    passed: bool | None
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
    # It is None where there is nothing to choose between.
    top1: float | None
    graph: str
    # The tensor that the worst part comes from, if the output joins several.
    part: str | None
    median_sample_db: float
    worst_sample_db: float
    # Its place among the samples that were scored.
    worst_sample: int
    # For so many samples the output has another shape than the original's. Each counts as 0 dB.
    misshapen_samples: int
    # It is set where the source came quantized, and its own rounding noise, which is this SQNR, explains the error.
    own_noise_db: float | None = None


@dataclass(frozen=True)
class SampleRun:
    """The check with which a network's build ends, on the model's own outputs."""

    ran_on: Place
    data: str
    outputs: tuple[OutputScore, ...]
    on_reference_cpu: tuple[OutputScore, ...]
    # It is None if only the reference CPU ran.
    agrees: bool | None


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
    # That of the first graph.
    estimate: GraphEstimate
    graphs: dict[str, GraphEstimate]
    # They come graph by graph, the costliest first.
    layers: tuple[LayerCost, ...]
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
    # The estimate for a decoded token, or for the first graph.
    cycles: int | None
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
    """The latency is of one run of the `graph`, or with no graph of a decoded token."""

    power: str
    graph: str | None
    latency_ms: Latency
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
