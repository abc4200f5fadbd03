"""What passes between Inlay and the process in which Qualcomm's compiler runs."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, Field

from inlay.backends.qnn.binary import BinaryInfo

BINARY_SUFFIX = "_qnn.bin"  # the provider's choice


class Job(BaseModel):
    """Compile these graphs into one context binary. With more than one, they share their weights."""

    folder: Path
    graphs: dict[str, str]  # the wrapper model to write in `folder`, and the graph's path from there
    binary: str = Field(pattern=f"{BINARY_SUFFIX}$")
    provider_options: dict[str, str]
    verbose: bool = False


class GraphDone(BaseModel):
    npu_nodes: int
    cpu_nodes: int


class Event(BaseModel):
    """One line of the worker's output."""

    graph: GraphDone | None = None
    binary: BinaryInfo | None = None
    error: str | None = None
