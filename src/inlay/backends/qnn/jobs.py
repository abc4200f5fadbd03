"""What passes between Inlay and the process in which Qualcomm's compiler runs."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from inlay.backends.qnn.binary import BinaryInfo

BINARY_SUFFIX = "_qnn.bin"  # the provider's choice


class Trial(BaseModel):
    graph: str
    inputs: str | None = None  # an .npz of samples for the emulator, its arrays in the order of the graph's inputs
    outputs: str | None = None  # the .npz to write, likewise


class CompileJob(BaseModel):
    """Compile these graphs into one context binary. With more than one, they share their weights."""

    folder: Path
    graphs: dict[str, str]  # the wrapper model to write in `folder`, and the graph's path from there
    binary: str = Field(pattern=f"{BINARY_SUFFIX}$")
    provider_options: dict[str, str]
    fingerprint: str | None = Field(default=None, pattern="^[0-9a-f]+$")  # makes the graphs' names their own
    verbose: bool = False
    must_share: bool = True  # Unrelated models may have no weight in common.
    runs: dict[str, Trial] = {}  # by wrapper. A session that has just compiled can run, even into a shared binary.


class TrialJob(BaseModel):
    folder: Path
    trials: Sequence[Trial]
    provider_options: dict[str, str]


class MetadataJob(BaseModel):
    folder: Path
    binaries: Sequence[str]


Job = CompileJob | TrialJob | MetadataJob


class JobOutcome(BaseModel):
    refused: dict[str, str] = {}  # the nodes left to the CPU, each with the provider's reason
    error: str | None = None  # why the graph as a whole failed


class GraphDone(BaseModel):
    npu_nodes: int
    cpu_nodes: int


class Event(BaseModel):
    """One line of the worker's output."""

    graph: GraphDone | None = None
    binary: BinaryInfo | None = None
    outcome: JobOutcome | None = None
    error: str | None = None
