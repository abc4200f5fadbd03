"""What a task's folder offers, as the `TASK` of its `__init__.py`, and how a session runs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import ArrayLike

from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.tasklib.modalities.modality import Modality
from inlay.tasklib.modalities.options import ItemOptions

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained
    from inlay.tasklib.tools import TaskTools


@dataclass(frozen=True)
class SessionScope:
    """What a session lends its runner, for work that goes on after the call that started it."""

    step: AbstractContextManager[object]  # around each run of a graph; it raises once the session is closed
    # Checks a power mode and an RPC latency at once, and requests them for as long as what it returns is entered.
    powered: Callable[[str | None, int | None], AbstractContextManager[object]]
    drafts: bool = False  # whether to guess tokens ahead, where the bundle has the graphs for that


class Task(ABC):
    """Running a bundle must not load the build steps, so a task imports its `TaskTools` inside `tools`."""

    name: str  # as the manifest has it
    subject: str  # what its bundles hold, such as "a language model"
    takes: Modality
    usage: str  # how to run one
    rank = 0  # Tasks are asked in this order whether a model is theirs.
    merges_adapters = False
    served_as: Literal["chat", "embeddings", "transcriptions"] | None = None  # which of OpenAI's routes it answers

    @abstractmethod
    def tools(self) -> TaskTools: ...

    @abstractmethod
    def runner(self, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> Runner: ...

    def suits(self, model: Pretrained) -> bool:
        """Whether a published model's own files say that it is for this task."""
        return False

    def components_to_run(self, bundle: Bundle, *, drafts: bool) -> Sequence[str]:
        """Without `drafts`, those that only check guessed tokens are left out."""
        return list(bundle.manifest.components)

    def can_draft(self, bundle: Bundle) -> bool:
        return False

    def misused(self) -> InputError:
        """The error for a caller that asks of a bundle what its task does not do."""
        return InputError(f"the bundle is of {self.subject}, which takes {self.takes.name}.", self.usage)


class Runner:
    """Answers a session's calls. A task overrides those that it has; `Session` documents them."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def prepare_run(self, inputs: Mapping[str, ArrayLike], graph: str | None) -> Callable[[], dict[str, Array]]:
        """Check the inputs, and return what runs them. Only that is done under the run's power mode."""
        raise self._task.misused()

    def prepare_prediction(self, item: object, options: ItemOptions) -> Callable[[], dict[str, Any]]:
        """Preprocess the item, and return what runs it."""
        raise self._task.misused()

    def transcribe(
        self, item: object, options: ItemOptions, language: str | None, power: str | None, rpc_latency: int | None
    ) -> Any:
        raise self._task.misused()

    def generate(self, prompt: Any, options: Mapping[str, Any]) -> Any:
        raise self._task.misused()

    def conversation(self, system: str | None) -> Any:
        raise self._task.misused()

    def prompts(self) -> dict[str, str]:
        return {}

    def clipping(self) -> list[str]:
        return []

    def close(self) -> None:
        """Free what the runner holds beside the graphs."""
