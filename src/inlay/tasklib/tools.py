"""The half of a task that the commands use. `TaskTools` is what every task has, and the classes below it are optional.

A command that finds one of those missing treats the bundle as plain graphs, or says that the task does not do that.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inlay.backends.handover import Handover
from inlay.backends.loader import Loaded, Loader
from inlay.backends.speeds import DecoderWork
from inlay.backends.toolchain import Estimates, Provider, Toolchain
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.bundle.pending import PendingBundle
from inlay.load.recipe import Recipe
from inlay.results import OnChip, Place, RunResult, SampleRun, StateUse, Timing
from inlay.tasklib.modalities.options import ItemOptions
from inlay.tasklib.program import Program
from inlay.tasklib.scores import Score, VerifyOptions


class TaskTools(ABC):
    # The fields of `VerifyOptions` that `score` reads, beside the reference.
    verify_options: tuple[str, ...] = ("input",)
    # Why `inlay check` has nothing to explain, for a task whose graphs are not the user's.
    why_no_check: str | None = None

    @abstractmethod
    def match(self, recipe: Recipe) -> Sequence[Any] | None:
        """The recipe's models, found and not yet read, if they are for this task."""

    @abstractmethod
    def program(self, found: Sequence[Any], recipe: Recipe, toolchain: Toolchain) -> Program:
        """Read what `match` found."""

    @abstractmethod
    def score(self, loader: Loader, place: Place, options: VerifyOptions) -> Score:
        """Run the bundle in that place, and hold it to the model that it came from."""


class ReadsSamples(ABC):
    @abstractmethod
    def add_samples(self, program: Program) -> None:
        """Give the components their calibration samples."""

    def refuse_unbuildable(self, program: Program) -> None:  # noqa: B027
        """Raise InputError for what no build could get past. `inlay check` tells of it, and explains the rest."""


@dataclass(frozen=True)
class RunOptions:
    """The options of `inlay run --input`."""

    input: Path
    output: Path | None
    graph: str | None
    # Opening is slow, so the input is checked first.
    open_session: Callable[[], AbstractContextManager[Any]]
    # The language of recordings.
    language: str | None
    # It shows a result that comes bit by bit.
    show_line: Callable[[str], None]
    state: StateUse | None = None
    item: ItemOptions = field(default_factory=ItemOptions)
    # Each photo is written to this folder, with its answer drawn on it.
    draw: Path | None = None


class RunsFiles(ABC):
    # Its answers can be drawn on their items.
    draws = False

    @abstractmethod
    def run(self, loader: Loader, place: Place, options: RunOptions) -> RunResult:
        """What `inlay run --input` does."""


class DescribesBuilds(ABC):
    @abstractmethod
    def build_details(self, manifest: Manifest, sample_run: SampleRun | None) -> object:
        """The task's section of the result of `build` and `compile`."""


class DescribesCosts(ABC):
    @abstractmethod
    def bench_details(self, bundle: Bundle, estimates: Estimates, on_chip: OnChip | None) -> object:
        """The task's section of the result of `bench`."""

    @abstractmethod
    def headline_cycles(self, bundle: Bundle, estimates: Estimates) -> int | None:
        """The one figure by which bundles of this task are set side by side."""

    @abstractmethod
    def state_bytes(self, bundle: Bundle) -> int:
        """How much of the graphs' inputs is state, such as a cache of keys and values."""


class DescribesSteps(ABC):
    @abstractmethod
    def decoder_work(self, bundle: Bundle) -> list[DecoderWork]:
        """What the decoder's steps do at each context length, from the longest. Its tokens a second follow from it."""


class TimesItself(ABC):
    # How many runs `inlay bench` takes in each power mode, unless it is told.
    timed_runs: int

    @abstractmethod
    def time(self, bundle: Bundle, loaded: Loaded, mode: str, runs: int) -> tuple[list[Timing], str]:
        """Time the bundle in the power mode that is in force. Returns the timings, and a note on what was run."""


class BenchesPrompts(ABC):
    @abstractmethod
    def bench_prompts(self, loader: Loader, prompts: Path, estimate: Callable[[], Estimates]) -> object:
        """The section of `bench`, with what follows from the estimate for the answers to these prompts."""


class HandsOver(ABC):
    @abstractmethod
    def handover(self, bundle: Bundle, sample: Path | None) -> Handover:
        """What an export tells an application's developer. `sample` is the user's data for its self-test."""


class WritesConfig(ABC):
    @abstractmethod
    def write_config(
        self,
        pending: PendingBundle,
        manifest: Manifest,
        provider: Provider | None,
        earlier: Path | None,
        *,
        for_cpu: bool,
    ) -> None:
        """Describe the bundle to other runtimes, keeping the user's settings from the `earlier` folder."""
