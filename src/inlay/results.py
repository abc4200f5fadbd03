"""What the commands report. A result's fields are the keys of its `--json` document."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Place = Literal["device", "emulator", "cpu"]
Backend = Literal["npu", "gpu"]


@dataclass(frozen=True)
class Placement:
    """Operators of the compiled graphs, counted from the compiler's own assignment."""

    npu_nodes: int  # on the back end that the bundle is for
    cpu_nodes: int


@dataclass(frozen=True)
class Sizes:
    device: int  # every file that an application ships
    binaries: int
    portable: int
    saved_by_sharing: int | None  # None where a binary does not say, as the GPU's does not


@dataclass(frozen=True)
class BuildResult:
    output: str
    model: str
    revision: str | None
    target: str
    backend: Backend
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


@dataclass(frozen=True)
class ExportResult:
    output: str
    purpose: Literal["device", "cpu"]
    files: tuple[str, ...]
    bytes: int
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Agreement:
    """How close one graph's predictions came to the float model's."""

    tokens: int
    kl: float
    top1: float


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


@dataclass(frozen=True)
class RunResult:
    ran_on: Place
    ran: str
    text: str
    prompt_tokens: int
    tokens: tuple[int, ...]
    stop_reason: str | None
    seconds: float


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


@dataclass(frozen=True)
class BenchResult:
    ran_on: Literal["not run"]
    target: str
    context_length: int
    prefill_length: int
    files: tuple[str, ...]
    estimate: Estimate
    note: str
