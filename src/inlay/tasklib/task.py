"""What a task's folder offers, as the `TASK` of its `__init__.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.load.options import TaskOptions
from inlay.tasklib.modalities.modality import Modality

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained
    from inlay.tasklib.tools import TaskTools


class Task(ABC):
    # The manifest records this, and `--task` takes it.
    name: str
    # What its bundles hold, such as "a language model".
    subject: str
    takes: Modality
    # How to run one of its bundles, as the next step of an error.
    usage: str
    # Tasks are asked in this order whether a model is theirs.
    rank = 0

    options: type[TaskOptions] = TaskOptions
    runner: type[Runner]

    @abstractmethod
    def tools(self) -> TaskTools:
        """The half that builds and scores. Running a bundle must not load it, so it is imported inside this method."""

    def suits(self, model: Pretrained) -> bool:
        """Whether a published model's own files say that it is for this task."""
        return False

    def misused(self) -> InputError:
        """The error for a caller that asks of a bundle what its task does not do."""
        return InputError(f"the bundle is of {self.subject}, which takes {self.takes.name}.", self.usage)


@dataclass(frozen=True)
class SessionScope:
    """What a session lends its runner, for work that goes on after the call that started it."""

    # It is entered around each run of a graph, and raises once the session is closed.
    step: AbstractContextManager[object]
    # It checks a power mode and an RPC latency at once, and requests them for as long as what it returns is entered.
    powered: Callable[[str | None, int | None], AbstractContextManager[object]]
    # Whether to guess tokens ahead, where the bundle has the graphs for that.
    drafts: bool = False


class Runner(ABC):
    """Answers a session's calls, for any number of threads. It has those of `verbs.py` that it derives from."""

    @abstractmethod
    def __init__(self, task: Task, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> None: ...

    @classmethod
    def components(cls, bundle: Bundle, *, drafts: bool) -> list[str]:
        """Those that must be loaded. Without `drafts`, any that only check guessed tokens are left out."""
        return list(bundle.manifest.components)

    def close(self) -> None:  # noqa: B027
        """Free what the runner holds beside the graphs."""
