"""What `verify` asks of a task, what the task answers, and how the float model is found again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Origin
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.results import StateUse
from inlay.verdicts import Judgement

BUILT_IN_TEXT = "the built-in text"
MAX_TOKENS = 262_144
NAME_THE_REFERENCE = "name the float model with --reference"


@dataclass(frozen=True)
class VerifyOptions:
    """The options of `inlay verify`, which documents them."""

    reference: PathLike | None = None
    input: PathLike | None = None
    text: PathLike | None = None
    tokens: int | None = None
    max_kl: float | None = None
    min_sqnr: float | None = None
    state: StateUse | None = None
    labels: PathLike | None = None

    def check_limits(self) -> None:
        if self.tokens is not None and not (isinstance(self.tokens, int) and 1 <= self.tokens <= MAX_TOKENS):
            raise InputError(f"cannot verify on {self.tokens!r} tokens.", f"choose a number from 1 to {MAX_TOKENS:,}")
        if self.max_kl is not None and not 0 <= self.max_kl < math.inf:
            raise InputError(f"the KL limit is {self.max_kl}.", "give a number, 0 or more")
        if self.min_sqnr is not None and not math.isfinite(self.min_sqnr):
            raise InputError(f"the SQNR limit is {self.min_sqnr}.", "give a number of decibels")


@dataclass(frozen=True)
class Score:
    """How one run of a bundle compares with the float model. The manifest keeps the judgement's metric and value."""

    judgement: Judgement
    # The task's section of the result, which is a dataclass.
    details: Any
    # The float models that the bundle was held to.
    references: Sequence[Origin]
    # The bundle's files that ran.
    files: Sequence[str]
    # How many samples or tokens were scored.
    count: int
    # What the manifest keeps of the details, in what JSON can hold.
    recorded: Mapping[str, Any] = field(default_factory=dict)
    # Whether the user's threshold was met, or None if there was none.
    passed: bool | None = None
    warnings: Sequence[str] = ()


def check_state_option(bundle: Bundle, state: StateUse | None) -> None:
    if state is None:
        return
    if state not in get_args(StateUse):
        raise InputError(f"state cannot be {state!r}.", f"choose {' or '.join(get_args(StateUse))}")
    if not any(component.state for component in bundle.manifest.components.values()):
        raise InputError(f"{bundle.folder} keeps no state from sample to sample.", "leave out --state")


def require_source(name: str, revision: str | None) -> None:
    """A hub model is fetched again by its revision, but a local one must still be where it was."""
    if not revision and not Path(name).exists():
        raise InputError(f"the bundle was built from {name}, which is not there now.", NAME_THE_REFERENCE)


def refuse_changed_source(stored: Origin, sha256: str | None) -> None:
    if stored.sha256 not in (None, sha256):
        raise InputError(
            f"the source, {stored.name}, has changed since the bundle was built from it.",
            "build the bundle again, or name the model to hold it to with --reference",
        )
