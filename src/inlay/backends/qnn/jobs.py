"""What passes between Inlay and the process in which Qualcomm's compiler runs."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from inlay.backends.qnn.binary import BinaryInfo

# The provider gives every context binary this suffix.
BINARY_SUFFIX = "_qnn.bin"


class Trial(BaseModel):
    """A graph to compile, and perhaps to run on the emulator.

    `inputs` is an .npz of samples, with its arrays in the order of the graph's inputs. `outputs` is written likewise.
    """

    graph: str
    inputs: str | None = None
    outputs: str | None = None


class CompileJob(BaseModel):
    """Compile these graphs into one context binary. With more than one, they share their weights."""

    folder: Path
    # Each key is a wrapper model to write in `folder`, and its value is the graph's path from there.
    graphs: dict[str, str]
    binary: str = Field(pattern=f"{BINARY_SUFFIX}$")
    provider_options: dict[str, str]
    # The fingerprint goes into the graphs' names, so that no other binary's graphs have the same.
    fingerprint: str | None = Field(default=None, pattern="^[0-9a-f]+$")
    verbose: bool = False
    must_share: bool = True  # Unrelated models may have no weight in common.
    # The keys are wrappers. A session that has just compiled can run, even into a shared binary.
    runs: dict[str, Trial] = {}


class TrialJob(BaseModel):
    folder: Path
    trials: Sequence[Trial]
    provider_options: dict[str, str]


class MetadataJob(BaseModel):
    folder: Path
    binaries: Sequence[str]


Job = CompileJob | TrialJob | MetadataJob


class JobOutcome(BaseModel):
    # These nodes were left to the CPU, each with the provider's reason.
    refused: dict[str, str] = {}
    # This says why the graph as a whole failed.
    error: str | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.error or self.refused)


class GraphDone(BaseModel):
    npu_nodes: int
    cpu_nodes: int


class Event(BaseModel):
    """One line of the worker's output."""

    graph: GraphDone | None = None
    binary: BinaryInfo | None = None
    outcome: JobOutcome | None = None
    error: str | None = None
