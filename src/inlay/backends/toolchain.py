"""The half of a back end that builds for one chip: its rules, its quantization policy, and its compiler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx_ir as ir

from inlay.backends.handover import Handover
from inlay.backends.loader import Loader
from inlay.backends.speeds import Speeds
from inlay.bundle.folder import Bundle
from inlay.bundle.layout import DataFiles
from inlay.bundle.manifest import Manifest, StoredComponent, StoredStage
from inlay.bundle.pending import PendingBundle
from inlay.component import Component
from inlay.errors import VendorError
from inlay.graph.arrays import Array
from inlay.graph.ranges import Range
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample
from inlay.place.explain import Forecast
from inlay.place.plan import MOST_COMPILER_ROUNDS, Plan
from inlay.quantize.decoder.policy import DecoderPolicy
from inlay.quantize.evaluator import Evaluator
from inlay.quantize.policy import QuantPolicy
from inlay.results import Ability, BuildResult, DeviceMemory, GraphEstimate, LayerCost, Place
from inlay.targets.rule import RuleSet
from inlay.targets.spec import Chip
from inlay.verdicts import Judgement

# Each compiled file has here the emulator's outputs, in order, for each of the samples that it was fed.
Emulated = Mapping[str, Sequence[Sequence[Array]]]
# "decoders" are quantized a layer at a time. "encoder-decoders" pass megabytes of keys and values between their graphs.
Capability = Literal["decoders", "encoder-decoders"]


@dataclass(frozen=True)
class Written:
    """A component whose portable files are in the pending bundle."""

    component: StoredComponent
    # This counts the operators on the NPU, by precision.
    operators: Mapping[str, int] = field(default_factory=dict)
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Compiled:
    # The manifest includes what the compiler found.
    manifest: Manifest
    warnings: Sequence[str] = ()
    reused_steps: int = 0
    emulated: Emulated = field(default_factory=dict)
    # This judges a run on the device's own runtime, where that installs on this machine.
    runtime_check: Judgement | None = None


@dataclass(frozen=True)
class Estimates:
    components: dict[str, GraphEstimate]
    # The estimates are of these files.
    files: tuple[str, ...]
    # The note says whose estimates they are.
    note: str
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Shipped:
    next_step: str
    warnings: Sequence[str] = ()
    # Firmware must register these operators.
    operators: Sequence[str] = ()


@dataclass(frozen=True)
class Provider:
    """How an application asks ONNX Runtime for the chip."""

    name: str
    options: Mapping[str, str]
    session_settings: Mapping[str, str]
    # These are all the options that Inlay ever sets, for any chip.
    option_names: Collection[str]
    # The user's own choice overrides these.
    default_options: Mapping[str, str] = field(default_factory=dict)


class Toolchain(ABC):
    rules: RuleSet
    policy: QuantPolicy
    # A bundle can be compiled again for any chip whose toolchain has the same portable form.
    portable_form: str
    # For these processors, a build leaves compiling to `inlay compile`.
    compiled_on_device: Collection[str] = ()

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def supports(self, capability: Capability) -> bool:
        """Every chip runs networks. This says which other kinds of model it runs."""
        return False

    @abstractmethod
    def write(self, plans: Sequence[Plan], pending: PendingBundle, data_files: DataFiles) -> dict[str, Written]:
        """Write each planned component, quantized, as the compiler reads it."""

    def evaluator(self) -> Evaluator | None:
        """What tries the precisions among which `auto` chooses, where the chip has several."""
        return None

    def decoder_policy(self, recipe: Recipe, is_quantized: bool) -> DecoderPolicy:
        """The chip's form of a decoder, which may have come quantized. A toolchain that supports decoders has one."""
        raise NotImplementedError

    def write_graph(
        self, model: ir.Model, name: str, pending: PendingBundle, part: str | None, *, on_host: bool
    ) -> StoredStage:
        """Write a decoder's graph as it stands. Those of one `part` are compiled together, and one of none never is."""
        raise NotImplementedError

    @abstractmethod
    def compile(self, pending: PendingBundle, manifest: Manifest, feeds: Mapping[str, Sequence[Sample]]) -> Compiled:
        """Compile the portable files. Where there is an emulator, also run it on the `feeds` of each compiled file."""

    @abstractmethod
    def estimate(self, bundle: Bundle) -> Estimates: ...

    @abstractmethod
    def probe(
        self, bundle: Bundle, component: Component, wanted: Collection[str], sample: Sample, place: Place
    ) -> Probed:
        """Run a stored component so as to see those of the `wanted` inner tensors that it has."""

    def speeds(self, manifest: Manifest) -> Speeds | None:
        """The estimates of time on the chip itself, if measurements of devices give any."""
        return None

    def estimate_layers(self, bundle: Bundle) -> tuple[Estimates, list[LayerCost]]:
        """The estimate, and how its cycles divide among the user's layers."""
        raise VendorError(f"the compiler for {self.chip.name} gives no cycles by layer.", "leave out --layers")

    def device_memory(self, bundle: Bundle, cache_bytes: int) -> tuple[DeviceMemory | None, list[str]]:
        """What the loaded bundle takes of a memory that the chip shares with its host, and why it may not load."""
        return None, []

    def to_pass_through(self, component: Component) -> set[str]:
        """The operators of a TFLite file that Inlay can read, and should yet hand to the compiler as they came."""
        return set()

    def require_tools(self, processor: str) -> None:  # noqa: B027
        """Raise VendorError, before a build's slow work, if a tool that it needs is not installed."""

    def require_compiler(self, manifest: Manifest, build_again: str) -> None:
        """Raise if `inlay compile` cannot compile this bundle for the chip, on this machine."""
        self.require_tools(manifest.backend)

    def unfit_for(self, manifest: Manifest, earlier: Chip) -> str | None:
        """Why a bundle that was quantized for an earlier chip may be less accurate on this one.

        This is for what the reference CPU does not show.
        """
        return None

    def refusals(self, plan: Plan) -> dict[ir.Node, str]:
        """Ask the compiler which of the nodes planned for the NPU it will not take, and why."""
        return {}

    def miscomputed(self, plan: Plan, sample: Sample) -> ir.Node | None:
        """The first node with which the emulator differs from the reference CPU on this sample."""
        return None

    def forecast(self, plan: Plan, *, ask_compiler: bool) -> Forecast:
        """What `inlay check` can add to the rules' word."""
        if ask_compiler:
            self.require_tools("npu")
            plan.assume_ranges()
            for _ in range(MOST_COMPILER_ROUNDS):
                if not plan.learn(self.refusals(plan)):
                    break
        return Forecast(ask_compiler)

    def provider(self, manifest: Manifest) -> Provider | None:
        return None

    def ship(
        self, pending: PendingBundle, manifest: Manifest, handover: Handover, source: Loader, *, for_device: bool
    ) -> Shipped:
        """Add whatever else an export needs. `source` runs the bundle that it is made from."""
        if not for_device:
            return Shipped(f"load the folder with {handover.opened_by} on the CPU")
        next_step = f"load the folder with {handover.opened_by} on the device"
        if manifest.compiled:
            return Shipped(next_step)
        warning = "The bundle is not compiled, so the device will compile it at every start; see `inlay compile`."
        return Shipped(next_step, [warning])

    def abilities(self, build_tiny: Callable[[Chip], BuildResult]) -> Iterator[Ability]:
        """Try what this machine can do for the vendor's chips, for `inlay doctor`."""
        yield Ability(f"compile for {self.chip.name}", build_tiny(self.chip).compiled, "tried with a tiny model")


class Probed(NamedTuple):
    tensors: Sample
    # Each tensor's values matter to its readers only within these limits.
    limits: dict[str, tuple[float, float]]
    # Each quantized tensor's integers hold this range.
    spans: dict[str, Range]
