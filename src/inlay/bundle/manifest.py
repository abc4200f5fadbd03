"""The schema of `inlay.json`. Released bundles must keep opening: add fields with defaults, or raise the format."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, model_validator

from inlay.graph.tensors import FrameFormat, TensorSpec

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

FORMAT = 3


def _stays_inside(name: str) -> str:
    # A Windows path knows both kinds of slash, and drives.
    path = PureWindowsPath(name)
    if path.anchor or not path.parts or ".." in path.parts:
        raise ValueError("a bundle's files lie inside its folder")
    return name


FileName = Annotated[str, AfterValidator(_stays_inside)]
# "host" files serve wherever the bundle runs, "compiled" ones the chip, and "portable" ones the CPU and the compiler.
# "config" files are the user's to edit: onnxruntime-genai's, and the recipe. "firmware" is a device's file, as C.
# "application" files are what an export adds for a program that has no Inlay: one model to open, a README and a proof.
Role = Literal["host", "config", "compiled", "portable", "firmware", "application"]
_Other = TypeVar("_Other")


class Record(BaseModel):
    """A part of the manifest. It keeps the fields that it does not know, as a later release may have added them."""

    model_config = ConfigDict(frozen=True, extra="allow")

    @classmethod
    def of(cls, result: DataclassInstance) -> Self:
        """The record of a dataclass that has its fields."""
        return cls.model_validate(dataclasses.asdict(result))

    def to(self, kind: type[_Other]) -> _Other:
        """The record as a dataclass that has some of its fields."""
        return _adapter(kind).validate_python(self.model_dump())  # type: ignore[no-any-return]

    def changed(self, **fields: object) -> Self:
        return self.model_copy(update=fields)


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class StoredFile(Record):
    role: Role
    bytes: int
    sha256: str
    # An edited file holds changes of the user's, which a command has carried over.
    edited: bool = False


class Origin(Record):
    name: str
    revision: str | None
    # A later change to the source's files is noticed by their hash.
    sha256: str | None = None


class Calibration(Record):
    file: str | None
    tokens: int = 0
    samples: int = 0
    # This is the hash of the token ids, or of the samples.
    sha256: str


class StoredChip(Record):
    """The whole spec. Its other fields are those of its family, which that family's back end reads."""

    name: str
    family: str


class StoredTask(Record):
    """The task's name. The other fields are its own settings."""

    name: str


class StoredIntegerForm(Record):
    dtype: str
    scale: float
    zero_point: int


class StoredTensor(Record):
    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    # An input may also be given in this form.
    integers: StoredIntegerForm | None = None
    # The stages take the input in that form only.
    is_held_as_integers: bool = False
    # The input is a camera's frame in this format.
    frame: FrameFormat | None = None
    # This is what the signature of a TFLite file calls it.
    signature_name: str | None = None
    # This is the range of an input in the calibration samples.
    calibrated: tuple[float, float] | None = None
    # The NPU clips an input's values to these limits.
    lowest: float | None = None
    highest: float | None = None


class StoredFallback(Record):
    name: str
    op: str
    place: Literal["npu", "cpu", "folded"]
    reason: str | None = None
    advice: str | None = None
    rule: str | None = None
    repair: str | None = None


class StoredPlacement(Record):
    npu_nodes: int
    cpu_nodes: int
    partitions: int | None = None
    fallbacks: tuple[StoredFallback, ...] = ()


class StoredEstimate(Record):
    stand_in: str | None
    cycles: int | None
    ms: float | None
    bytes_read: int | None
    sram_bytes: int | None = None
    flash_bytes: int | None = None
    dram_bytes: int | None = None
    arena_bytes: int | None = None
    arena_measured: bool | None = None


class StoredStage(Record):
    """One graph file. Its names hold whether or not the files are there, as an export leaves out some roles."""

    # A CPU can run this file.
    portable: FileName
    # Such a stage stays on the CPU, wherever the bundle runs.
    on_host: bool = False
    # The chip runs this file. A graph that never ships has none.
    compiled: FileName | None = None
    # This file holds the compiled code, with that of other stages. It may be `compiled` itself.
    binary: FileName | None = None


class StoredComponent(Record):
    """One graph of the program, as stages that run in order and pass tensors by name."""

    source: Origin
    stages: tuple[StoredStage, ...] = Field(min_length=1)
    inputs: tuple[StoredTensor, ...] = ()
    outputs: tuple[StoredTensor, ...] = ()
    # The build made constants of these inputs of the model, with these values.
    fixed: dict[str, list[Any]] = {}
    # This is set if the component keeps any state from run to run.
    state: Literal["stream", "sequence"] | None = None
    # This is set where one file holds both the NPU's operators and the CPU's.
    placement: StoredPlacement | None = None
    # This is set where the compiler gives an estimate as it compiles.
    estimate: StoredEstimate | None = None
    # Only the back end reads this.
    vendor: dict[str, Any] = {}

    @property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(tensor.to(TensorSpec) for tensor in self.inputs)

    @property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(tensor.to(TensorSpec) for tensor in self.outputs)

    @property
    def partitions(self) -> int:
        """How often one run enters the NPU."""
        if self.placement is not None:
            return self.placement.partitions or 0
        return sum(not stage.on_host for stage in self.stages)


class StoredModel(Record):
    """Components that were quantized together."""

    components: tuple[str, ...] = Field(min_length=1)
    precision: str
    # This is the average, where a budget of bits was spent.
    bits_per_weight: float | None = None
    # Its portable graphs refer to this data file, if their format keeps weights apart.
    weights: FileName
    # The graphs of each binary are of the same weights, and must hold one copy.
    shares_weights: bool = False


class StoredRepairCost(Record):
    multiply_adds: int
    weights: int


class StoredCandidate(Record):
    graph: str
    precision: str
    metric: str
    value: float
    loss: float
    cycles: int | None
    enough: bool
    chosen: bool


class Changes(Record):
    """What the build did to the user's graphs."""

    # This counts the operators on the NPU, by precision.
    operators: dict[str, int] = {}
    fallbacks: tuple[StoredFallback, ...] = ()
    rewrites: dict[str, int] = {}
    repair_costs: dict[str, StoredRepairCost] = {}
    # Each repair of a decoder is a sentence that gives its cost.
    repairs: tuple[str, ...] = ()
    # These are the precisions among which `auto` chose.
    candidates: tuple[StoredCandidate, ...] = ()


class StoredMemory(Record):
    """The bytes of device memory that one binary needs, by its own metadata."""

    # This includes the graphs' code.
    weights: int
    # This is the sum over all the binary's graphs.
    inputs_and_outputs: int
    spill: int
    largest_graph_io: int

    @property
    def total(self) -> int:
        return self.weights + self.inputs_and_outputs + self.spill


class Compilation(Record):
    tools: dict[str, str]
    placement: StoredPlacement
    bytes_saved_by_sharing: int | None
    # A key is the name of a binary.
    memory: dict[str, StoredMemory] = {}
    # This is the compiler's estimate of each portable file, for the chip to which the vendor's others are compared.
    reference_ms: dict[str, float] = {}


class Verification(Record):
    """The latest result of `verify` in one place. The other fields are the task's own measures."""

    ran_on: Literal["device", "emulator", "cpu"]
    ran: str
    files: tuple[str, ...]
    reference: Origin
    # A result is stale if the bundle has been compiled again since.
    stale: bool = False


class StoredJudgement(Record):
    verdict: Literal["good", "unchecked", "doubtful", "wrong"]
    reason: str
    ran_on: Literal["not run", "cpu", "emulator", "device"] = "not run"
    metric: str | None = None
    value: float | None = None
    # This is set if the value was measured elsewhere than `ran_on`.
    measured_on: Literal["cpu", "emulator", "device"] | None = None


class StoredSamples(Record):
    name: str
    # This is a hash of their files, or the name of a built-in text.
    identity: str
    # This counts samples, or a language model's tokens.
    count: int


class StoredFault(Record):
    """A verdict of `doubtful` or `wrong`, with the samples that found it unless they were made up."""

    judgement: StoredJudgement
    samples: StoredSamples | None = None


NOT_RUN = StoredJudgement(verdict="unchecked", reason="The bundle has not been run. `inlay verify` gives a verdict.")


class Manifest(Record):
    format: int = FORMAT
    tools: dict[str, str]
    source: Origin
    target: StoredChip
    # This is the chip's processor, which the stored key calls a back end.
    backend: Literal["npu", "gpu"]
    # The precisions of all the models are joined by plus signs.
    precision: str
    calibration: Calibration
    recipe: dict[str, Any] = {}
    task: StoredTask
    models: dict[str, StoredModel] = Field(min_length=1)
    components: dict[str, StoredComponent] = Field(min_length=1)
    changes: Changes = Changes()
    compiled: Compilation | None = None
    files: dict[FileName, StoredFile] = {}
    verified: tuple[Verification, ...] = ()
    # No later check has cleared these faults.
    faults: tuple[StoredFault, ...] = ()
    # The build found these about how items are read. They limit every verdict.
    findings: tuple[StoredJudgement, ...] = ()
    # This is the verdict that stands.
    judgement: StoredJudgement = NOT_RUN
    # An export has here the name of its bundle's folder.
    exported_from: str | None = None

    @property
    def has_states(self) -> bool:
        """Whether the task's settings list any states, which the host feeds to every step."""
        return bool(getattr(self.task, "states", None))

    @model_validator(mode="after")
    def _each_component_is_of_one_model(self) -> Self:
        claimed: list[str] = []
        for model in self.models.values():
            claimed += model.components
        for name in claimed:
            if name not in self.components:
                raise ValueError(f'"{name}" is not among the "components"')
        for name in self.components:
            if claimed.count(name) != 1:
                raise ValueError(f'"{name}" is not of just one of the "models"')
        return self

    def model_of(self, component: str) -> StoredModel:
        for model in self.models.values():
            if component in model.components:
                return model
        raise KeyError(component)

    def model_of_stage(self, stage: StoredStage) -> StoredModel:
        for name, component in self.components.items():
            if any(own.portable == stage.portable for own in component.stages):
                return self.model_of(name)
        raise KeyError(stage.portable)

    @property
    def components_with_own_weights(self) -> list[str]:
        return [name for name in self.components if not self.model_of(name).shares_weights]

    @property
    def stages(self) -> list[StoredStage]:
        stages: list[StoredStage] = []
        for component in self.components.values():
            stages += component.stages
        return stages

    @property
    def binaries(self) -> dict[str, list[StoredStage]]:
        """The stages that go into each binary."""
        binaries: dict[str, list[StoredStage]] = {}
        for stage in self.stages:
            if stage.binary:
                binaries.setdefault(stage.binary, []).append(stage)
        return binaries

    @property
    def device_roles(self) -> tuple[Role, ...]:
        """The roles of the files that a device needs. Given portable graphs, it compiles them at every start."""
        if self.compiled:
            return "host", "config", "compiled"
        return "host", "config", "portable"

    @property
    def is_an_export(self) -> bool:
        """Some releases wrote exports without `exported_from`, and those are known by their files."""
        if self.exported_from is not None:
            return True
        roles = {file.role for file in self.files.values()}
        lacks_portable_graphs = bool(self.binaries) and "portable" not in roles
        return lacks_portable_graphs or "application" in roles or "firmware" in roles

    def device_file(self, stage: StoredStage) -> str:
        if self.compiled and stage.compiled:
            return stage.compiled
        return stage.portable

    def size(self, *roles: Role) -> int:
        return sum(file.bytes for file in self.files.values() if file.role in roles)

    def needed_files(self, role: Role) -> list[str]:
        """The files of this role that the stages name, whether or not `files` lists them."""
        if role == "host":
            return [stage.portable for stage in self.stages if stage.on_host]
        if role == "portable":
            return [stage.portable for stage in self.stages if not stage.on_host]
        if role == "compiled":
            graphs = [stage.compiled for stage in self.stages if stage.compiled]
            return graphs + list(self.binaries)
        return []


def known_fields(kind: type[BaseModel], document: Mapping[str, Any]) -> dict[str, Any]:
    """A stored document without what a later release added at any depth, for a schema that refuses unknown fields."""
    known = {}
    for key, value in document.items():
        if key in kind.model_fields:
            known[key] = _known_within(kind.model_fields[key].annotation, value)
    return known


def _known_within(annotation: Any, value: Any) -> Any:
    """The same for one field's value, if its type is a schema or has one as an argument."""
    for candidate in (annotation, *get_args(annotation)):
        if not hasattr(candidate, "model_fields"):
            continue
        if isinstance(value, list):
            return [_known_within(annotation, item) for item in value]
        if isinstance(value, dict):
            return known_fields(candidate, value)
    return value
