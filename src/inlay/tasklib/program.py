"""A program is what a task makes of the user's files: models, each of which quantizes, writes and checks itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from inlay.backends.loader import Loader
from inlay.backends.toolchain import Emulated, Toolchain
from inlay.bundle.manifest import Calibration, Changes, Origin, StoredComponent, StoredModel, StoredSamples
from inlay.bundle.pending import PendingBundle
from inlay.component import Component
from inlay.load.pytorch.library import Inquiry
from inlay.load.pytorch.questions import LibraryReply
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample
from inlay.results import SampleRun
from inlay.verdicts import Judgement


@dataclass
class Program:
    # They stand in the order in which they run.
    models: list[Model]
    # There is one for each name in the recipe's `model`.
    sources: Sequence[Origin]
    # It has the defaults that the task has settled.
    recipe: Recipe
    # What the task needs to run the bundle. The manifest keeps these.
    settings: dict[str, Any] = field(default_factory=dict)
    # These travel with the graphs, as a tokenizer does.
    files: dict[str, bytes] = field(default_factory=dict)
    # It holds config files of the user's, whose settings the bundle's take over.
    config_folder: Path | None = None
    calibration: Calibration = field(default_factory=lambda: Calibration(file=None, sha256=""))
    # The chip's compiler takes a TFLite file's operators that Inlay cannot read.
    passes_operators_through: bool = False
    # What is known of the way from a raw item to the graph's inputs, and from its outputs to the answer, such as that
    # the preprocessing is a guess. No comparison of graphs can show it, so it bounds every verdict on the bundle.
    findings: list[Judgement] = field(default_factory=list)
    # It adds to the findings, where the model's library is installed.
    comparison: LibraryComparison | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def components(self) -> list[Component]:
        components = []
        for model in self.models:
            components += model.components
        return components


class LibraryComparison(Protocol):
    """Holds a build to the model's own library. `load/pytorch/library.py` shows how a task writes one."""

    def inquiry(self, program: Program) -> Inquiry | None:
        """What to ask the library, once the program has its samples."""

    def findings(self, program: Program, reply: LibraryReply, loader: Loader) -> list[Judgement]:
        """What the reply shows of the program, and of the finished bundle."""


@dataclass(frozen=True)
class Build:
    """What every model of one build works with."""

    program: Program
    toolchain: Toolchain
    pending: PendingBundle


@dataclass(frozen=True)
class WrittenModel:
    """The manifest's records of a model whose portable files are written."""

    record: StoredModel
    components: Mapping[str, StoredComponent]
    changes: Changes = field(default_factory=Changes)


@dataclass(frozen=True)
class ModelOutcome:
    """What a model's checks came to."""

    judgement: Judgement
    # The samples that the judgement is on, if they are not the calibration's.
    samples: StoredSamples | None = None
    sample_run: SampleRun | None = None
    warnings: Sequence[str] = ()
    # What was changed to keep the accuracy, each as a sentence with its cost.
    repairs: Sequence[str] = ()
    # How many steps the build cache already held.
    reused_steps: int = 0


class Model(ABC):
    """`pipeline/steps.py` calls these methods, in the order in which they stand here.

    Three of them say whether the model has changed. If it has, its own files are cleared, and it is written and checked
    again. The other models of the program stay as they are.
    """

    def __init__(self, name: str, components: Sequence[Component]) -> None:
        self.name = name
        self.components = list(components)

    def require_room(self, build: Build) -> None:  # noqa: B027
        """Raise InputError, before any slow work, if the machine has too little memory or disk."""

    @abstractmethod
    def quantize(self, build: Build) -> None:
        """Settle every range and width. This is the slow step, and it is taken once."""

    @abstractmethod
    def write(self, build: Build) -> WrittenModel:
        """Write the portable files."""

    @abstractmethod
    def check(self, build: Build, loader: Loader) -> None:
        """Run the model on the reference CPU. The loader has the whole bundle, with the other models."""

    def mend(self, build: Build) -> bool:
        """Change whatever that check has found fault with, if a change is likely to help."""
        return False

    @property
    def is_checked_beside_compiler(self) -> bool:
        """Whether the check may run while the compiler does. It must seldom fail, and have nothing for an emulator."""
        return False

    def emulator_feeds(self) -> Mapping[str, Sequence[Sample]]:
        """The samples that the emulator is to run, by compiled file."""
        return {}

    def replan_refused(self, build: Build) -> bool:
        """After the compiler has failed, find any nodes of this model that it refuses, and plan them again."""
        return False

    def repair_miscomputed(self, build: Build, emulated: Emulated) -> bool:
        """Find any nodes that the emulator has computed wrongly, and plan them again."""
        return False

    @abstractmethod
    def outcome(self, emulated: Emulated) -> ModelOutcome:
        """The verdict on the model as it is shipped."""
