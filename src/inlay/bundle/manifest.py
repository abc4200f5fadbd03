"""The schema of `inlay.json`. Released bundles must keep opening: add fields with defaults, or raise the format."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, model_validator

from inlay.results import Place, Placement
from inlay.targets import Target

FORMAT = 1


def _stays_inside(name: str) -> str:
    path = PureWindowsPath(name)  # reads both kinds of slash, and drives
    if path.anchor or not path.parts or ".." in path.parts:
        raise ValueError("a bundle's files lie inside its folder")
    return name


FileName = Annotated[str, AfterValidator(_stays_inside)]
# "host" files serve wherever the bundle runs, "compiled" ones the chip, and "portable" ones the CPU and the compiler.
Role = Literal["host", "compiled", "portable"]


class _Record(BaseModel):
    # Fields that a later release added survive when this one records a verification.
    model_config = ConfigDict(frozen=True, extra="allow")


class File(_Record):
    role: Role
    bytes: int
    sha256: str


class Origin(_Record):
    name: str
    revision: str | None


class Calibration(_Record):
    file: str | None
    tokens: int
    sha256: str  # of the token ids


class Graph(_Record):
    portable: FileName
    compiled: FileName


class Part(_Record):
    binary: FileName
    prefill: Graph
    decode: Graph


class Llm(_Record):
    family: str
    vocab_size: PositiveInt
    layers: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    context_length: PositiveInt
    prefill_length: PositiveInt
    cache_dtype: Literal["uint8"]
    end_tokens: tuple[int, ...]
    prepare: FileName
    write: FileName
    parts: tuple[Part, ...] = Field(min_length=1)

    @property
    def graphs(self) -> list[Graph]:
        """Every prefill graph in order, then every decode graph."""
        return [part.prefill for part in self.parts] + [part.decode for part in self.parts]


class Verification(_Record):
    ran_on: Place
    ran: str
    files: tuple[str, ...]
    reference: Origin
    text: str
    tokens: int
    kl: float
    top1: float
    perplexity: float
    reference_perplexity: float


class Manifest(_Record):
    format: int = FORMAT
    tools: dict[str, str]
    source: Origin
    target: Target
    backend: Literal["npu"]
    precision: str
    calibration: Calibration | None
    placement: Placement
    llm: Llm
    files: dict[FileName, File]
    verified: tuple[Verification, ...] = ()

    @model_validator(mode="after")
    def _lists_its_graphs(self) -> Self:
        graphs = [name for graph in self.llm.graphs for name in (graph.portable, graph.compiled)]
        for name in (self.llm.prepare, self.llm.write, *graphs):
            if name not in self.files:
                raise ValueError(f'{name} is not among its "files"')
        return self
