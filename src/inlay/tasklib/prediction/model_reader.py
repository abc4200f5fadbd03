"""How a published model becomes a program, which differs between one that takes photos and one that takes text."""

from abc import ABC, abstractmethod

from inlay.load.models.opened import Found, Opened
from inlay.load.models.pretrained import Pretrained
from inlay.load.recipe import Recipe
from inlay.tasklib.modalities.encoder import InputsByGraph, ItemEncoder
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.program import LibraryComparison, Program

AS_TENSORS = "build it as plain arrays, with --task tensors"


class ModelReader(ABC):
    # An error names this as what the model must have beside its config.json.
    needed_file: str
    # It also reads a model that is one file, with no config beside it.
    takes_lone_files = False

    @abstractmethod
    def accepts(self, model: Pretrained) -> bool:
        """Whether the model has that file."""

    def check_options(self, recipe: Recipe) -> None:  # noqa: B027
        """Refuse options that contradict each other."""

    @abstractmethod
    def read(self, model: Found, recipe: Recipe) -> tuple[Opened, Program]:
        """The program has the settings and the files that the modality's encoder needs."""

    @abstractmethod
    def encoder(self, program: Program) -> ItemEncoder:
        """The encoder that the program's bundle will have."""

    @abstractmethod
    def add_calibration(self, program: Program) -> None: ...

    @abstractmethod
    def comparison(self, model: Pretrained, opened: Opened, head: Head, recipe: Recipe) -> LibraryComparison:
        """What holds the build to the model's own library. The `recipe` is the user's, with nothing filled in."""


def graphs_of(program: Program) -> InputsByGraph:
    return {component.name: component.inputs for component in program.components}
