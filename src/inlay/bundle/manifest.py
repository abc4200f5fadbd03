"""The schema of `inlay.json`. Released bundles must keep opening: add fields with defaults, or raise the format."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt

from inlay.results import Backend, Place, Placement
from inlay.targets import Target

FORMAT = 1


def _stays_inside(name: str) -> str:
    path = PureWindowsPath(name)  # reads both kinds of slash, and drives
    if path.anchor or not path.parts or ".." in path.parts:
        raise ValueError("a bundle's files lie inside its folder")
    return name


FileName = Annotated[str, AfterValidator(_stays_inside)]
# "host" files serve wherever the bundle runs, "compiled" ones the chip, and "portable" ones the CPU and the compiler.
# The "config" is onnxruntime-genai's, which applications edit.
Role = Literal["host", "config", "compiled", "portable"]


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
    """The names hold whether or not the files are there: an export leaves out one kind."""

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
    cache_dtype: Literal["uint8", "float16"]
    end_tokens: tuple[int, ...]
    prepare: FileName
    write: FileName
    parts: tuple[Part, ...] = Field(min_length=1)

    @property
    def graphs(self) -> list[Graph]:
        """Every prefill graph in order, then every decode graph. At a prefill length of 1 they are the same graphs."""
        graphs = [part.prefill for part in self.parts] + [part.decode for part in self.parts]
        return list({graph.portable: graph for graph in graphs}.values())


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
    stale: bool = False  # the bundle has been compiled again since


class Compilation(_Record):
    tools: dict[str, str]
    placement: Placement
    bytes_saved_by_sharing: int | None


class Manifest(_Record):
    format: int = FORMAT
    tools: dict[str, str]
    source: Origin
    target: Target
    backend: Backend
    precision: str
    calibration: Calibration
    llm: Llm
    compiled: Compilation | None = None
    files: dict[FileName, File] = {}
    verified: tuple[Verification, ...] = ()

    @property
    def device_roles(self) -> tuple[Role, ...]:
        """What a device needs. Given portable graphs, it compiles them at every start."""
        return "host", "config", "compiled" if self.compiled else "portable"

    def device_file(self, graph: Graph) -> str:
        return graph.compiled if self.compiled else graph.portable

    def size(self, *roles: Role) -> int:
        return sum(file.bytes for file in self.files.values() if file.role in roles)

    def needed_files(self, role: Role) -> list[str]:
        """Those that the manifest names for the role, whether or not `files` has them."""
        llm = self.llm
        named = {
            "host": [llm.prepare, llm.write],
            "portable": [graph.portable for graph in llm.graphs],
            "compiled": [*(graph.compiled for graph in llm.graphs), *(part.binary for part in llm.parts)],
        }
        return named.get(role, [])
