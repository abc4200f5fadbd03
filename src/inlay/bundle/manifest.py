"""The schema of `inlay.json`. Released bundles must keep opening: add fields with defaults, or raise the format."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, model_validator

from inlay.errors import InputError
from inlay.graph.tensors import TensorSpec
from inlay.results import Backend, Cost, GraphEstimate, NodeVerdict, OutputScore, Place, Placement, Precision
from inlay.targets import Chip, Hexagon

FORMAT = 1


def _stays_inside(name: str) -> str:
    path = PureWindowsPath(name)  # reads both kinds of slash, and drives
    if path.anchor or not path.parts or ".." in path.parts:
        raise ValueError("a bundle's files lie inside its folder")
    return name


FileName = Annotated[str, AfterValidator(_stays_inside)]
# "host" files serve wherever the bundle runs, "compiled" ones the chip, and "portable" ones the CPU and the compiler.
# "config" files are the user's to edit: onnxruntime-genai's, and the recipe. "firmware" is a device's file, as C.
Role = Literal["host", "config", "compiled", "portable", "firmware"]


class _Record(BaseModel):
    # Fields that a later release added survive when this one records a verification.
    model_config = ConfigDict(frozen=True, extra="allow", serialize_by_alias=True)


class File(_Record):
    role: Role
    bytes: int
    sha256: str


class Origin(_Record):
    name: str
    revision: str | None


class Calibration(_Record):
    file: str | None
    tokens: int = 0
    samples: int = 0
    sha256: str  # of the token ids, or of the samples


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
    parts: tuple[Part, ...] = Field(min_length=1)  # of the longest context
    shorter_contexts: dict[PositiveInt, tuple[Part, ...]] = {}
    window_head: FileName | None = None  # the head for every position of a window, which only `verify` needs
    keys_are_columns: bool = False
    bits_per_weight: float | None = None

    @model_validator(mode="after")
    def _contexts_match(self) -> Self:
        for length, parts in self.shorter_contexts.items():
            if length >= self.context_length or [p.binary for p in parts] != [p.binary for p in self.parts]:
                raise ValueError(f"the context of {length} does not match the longest")
        return self

    @property
    def contexts(self) -> dict[int, tuple[Part, ...]]:
        return dict(sorted(self.shorter_contexts.items())) | {self.context_length: self.parts}

    @property
    def graphs(self) -> list[Graph]:
        return [graph for parts in reversed(self.contexts.values()) for graph in graphs_of(parts)]


def graphs_of(parts: Sequence[Part]) -> list[Graph]:
    """Every prefill graph in order, then every decode graph. At a prefill length of 1 they are the same graphs."""
    graphs = [part.prefill for part in parts] + [part.decode for part in parts]
    return list({graph.portable: graph for graph in graphs}.values())


class Int8File(_Record):
    """What a microcontroller's TFLite file does not say of itself."""

    channels_last: tuple[str, ...]  # the tensors, edges included, whose second axis in the model is their last there
    origins: dict[str, tuple[str, str]]  # the user's node and operator behind each operator, by its output
    npu_operators: int
    partitions: int
    fallbacks: tuple[NodeVerdict, ...]
    estimate: GraphEstimate | None = None


class NetworkGraph(_Record):
    """One model at one set of shapes. Its stages run in order; one that is only a file name runs on the CPU."""

    name: str
    source: Origin
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    stages: tuple[Graph | FileName, ...] = Field(min_length=1)
    tflite: Int8File | None = None  # It then has one stage, which holds its CPU operators too.

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def int8(self) -> Int8File:
        assert self.tflite is not None
        return self.tflite

    @property
    def npu_stages(self) -> list[Graph]:
        return [stage for stage in self.stages if isinstance(stage, Graph)]


class Network(_Record):
    graphs: tuple[NetworkGraph, ...] = Field(min_length=1)
    binary: FileName | None  # None where each compiled file is whole
    operators: dict[Precision, int]
    fallbacks: tuple[NodeVerdict, ...]
    rewrites: dict[str, int]
    repair_costs: dict[str, Cost] = {}

    @property
    def npu_stages(self) -> list[Graph]:
        return [stage for graph in self.graphs for stage in graph.npu_stages]


class _Verification(_Record):
    ran_on: Place
    ran: str
    files: tuple[str, ...]
    reference: Origin
    stale: bool = False  # the bundle has been compiled again since


class Verification(_Verification):
    text: str
    tokens: int
    kl: float
    top1: float
    perplexity: float
    reference_perplexity: float


class NetworkVerification(_Verification):
    data: str
    samples: int
    outputs: tuple[OutputScore, ...]


class Compilation(_Record):
    tools: dict[str, str]
    placement: Placement
    bytes_saved_by_sharing: int | None
    soc_model: int | None = None


class Manifest(_Record):
    format: int = FORMAT
    tools: dict[str, str]
    source: Origin
    target: Annotated[Chip, Field(discriminator="family")]
    backend: Backend
    precision: str
    calibration: Calibration
    recipe: dict[str, Any] = {}
    held_llm: Llm | None = Field(default=None, alias="llm")
    held_network: Network | None = Field(default=None, alias="network")
    compiled: Compilation | None = None
    files: dict[FileName, File] = {}
    verified: tuple[Verification | NetworkVerification, ...] = ()

    @model_validator(mode="after")
    def _holds_one_kind(self) -> Self:
        if (self.held_llm is None) == (self.held_network is None):
            raise ValueError('"llm" is missing and so is "network", or both are there')
        graphs = self.held_network.graphs if self.held_network else ()
        if ({bool(each.tflite and len(each.stages) == len(each.npu_stages) == 1) for each in graphs} or {False}) != {
            self.is_micro
        }:
            raise ValueError("its graphs are not for its target's family")
        return self

    @property
    def is_micro(self) -> bool:
        return not isinstance(self.target, Hexagon)

    @property
    def hexagon(self) -> Hexagon:
        assert isinstance(self.target, Hexagon)
        return self.target

    @property
    def llm(self) -> Llm:
        if self.held_llm is None:
            raise self.other_kind()
        return self.held_llm

    @property
    def network(self) -> Network:
        if self.held_network is None:
            raise self.other_kind()
        return self.held_network

    def other_kind(self) -> InputError:
        """For a caller that took the bundle for the kind that it is not."""
        if self.held_llm:
            return InputError("the bundle is of a language model, which takes text.", "use --prompt, or `generate`")
        return InputError(
            "the bundle is of an ONNX or TFLite model, which takes arrays.", "use --input and --output, or `run`"
        )

    @property
    def binaries(self) -> dict[str, list[Graph]]:
        """The graphs that go into each."""
        if self.held_llm:
            alike = zip(*reversed(self.llm.contexts.values()), strict=True)
            return {parts[0].binary: graphs_of(parts) for parts in alike}
        if self.network.binary is None:
            return {stage.compiled: [stage] for stage in self.network.npu_stages}
        return {self.network.binary: self.network.npu_stages} if self.network.npu_stages else {}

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
        graphs = [graph for listed in self.binaries.values() for graph in listed]
        stages = [stage for graph in self.network.graphs for stage in graph.stages] if self.held_network else []
        heads = [self.llm.window_head] if self.held_llm and self.llm.window_head else []
        named = {
            "host": [self.llm.prepare, self.llm.write] if self.held_llm else [s for s in stages if isinstance(s, str)],
            "portable": [
                *(graph.portable for graph in graphs),
                *heads,
            ],
            "compiled": [*(graph.compiled for graph in graphs), *self.binaries],
        }
        return named.get(role, [])
