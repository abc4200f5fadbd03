"""The half of a back end that runs a bundle: it chooses where, and opens the graphs there."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from inlay.backends.cpu.onnx_session import GraphSession, StatefulSession, open_on_cpu
from inlay.backends.state_memory import StateMemory
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import StoredComponent, StoredStage
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import Integers, fed_as
from inlay.results import DeviceMemory, On, Place


def as_held(component: StoredComponent, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The inputs as the stages take them. A model that came with an input of bytes keeps it."""
    tensors = dict(inputs)
    for tensor in component.inputs:
        if tensor.is_held_as_integers and tensor.integers and tensors[tensor.name].dtype.kind == "f":
            tensors[tensor.name] = tensor.integers.to(Integers).rounded(tensors[tensor.name])
    return tensors


class LoadedComponent:
    def __init__(self, name: str, stored: StoredComponent, stages: Sequence[GraphSession]) -> None:
        self.name = name
        self.stored = stored
        self.inputs = stored.input_specs
        self.outputs = stored.output_specs
        self.stages = stages

    def run(self, inputs: Mapping[str, Array], first_stage: int = 0) -> dict[str, Array]:
        tensors = self.run_stages(inputs, first_stage)
        return {spec.name: spec.shaped(tensors[spec.name]) for spec in self.outputs}

    def run_stages(self, inputs: Mapping[str, Array], first_stage: int = 0) -> dict[str, Array]:
        """The inputs, and every tensor that the stages from that one on hand over."""
        tensors = as_held(self.stored, inputs)
        for stage in self.stages[first_stage:]:
            tensors |= stage.run(fed_as(stage.input_shapes, tensors))
        return tensors

    def reset(self) -> None:
        """Put any state back as it was before the first run."""
        if not self.stored.state:
            return
        for stage in self.stages:
            if isinstance(stage, StatefulSession):
                stage.reset()


@dataclass(frozen=True)
class Loaded:
    components: dict[str, LoadedComponent]
    # These are the files that were opened.
    files: tuple[str, ...]
    memory: StateMemory

    @property
    def sessions(self) -> list[GraphSession]:
        sessions: list[GraphSession] = []
        for component in self.components.values():
            sessions += component.stages
        return sessions


class Loader(ABC):
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.manifest = bundle.manifest

    @abstractmethod
    def place_for(self, on: On) -> Place:
        """The place that `on` means on this machine. Raises VendorError for one that is not here."""

    @abstractmethod
    def describe(self, place: Place) -> str:
        """What runs there, and on what, as every result says it."""

    @abstractmethod
    def open_stages(
        self, stages: Sequence[StoredStage], place: Place, rpc_latency: int | None
    ) -> Sequence[tuple[str, GraphSession]]:
        """Check the bundle's files, and open these stages of the chip's. Returns each one's file and session."""

    def choose_place(self, on: On) -> Place:
        if on not in get_args(On):
            raise InputError(f"there is no place {on!r} to run on.", f"choose one of {', '.join(get_args(On))}")
        return self.place_for(on)

    def load(self, place: Place, names: Iterable[str] | None = None, rpc_latency: int | None = None) -> Loaded:
        """Open the named components, or all of them."""
        components = {name: self.manifest.components[name] for name in names or self.manifest.components}
        chip_stages = []
        for component in components.values():
            chip_stages += [stage for stage in component.stages if not stage.on_host]
        on_chip = list(self.open_stages(chip_stages, place, rpc_latency))
        chip_sessions = [session for _, session in on_chip]

        loaded = {}
        files = []
        # If a stage of the host's fails to open, the error's traceback would keep the other graphs on the chip.
        with contextlib.ExitStack() as on_failure:
            for session in chip_sessions:
                on_failure.callback(session.close)
            for name, component in components.items():
                sessions = []
                for stage in component.stages:
                    if stage.on_host:
                        file, session = self.on_cpu(stage)
                    else:
                        file, session = on_chip.pop(0)
                    files.append(file)
                    sessions.append(session)
                loaded[name] = LoadedComponent(name, component, sessions)
            on_failure.pop_all()
        return Loaded(loaded, tuple(files), self.state_memory(place, chip_sessions))

    def memory_needed(self) -> DeviceMemory | None:
        """What the open bundle takes of its chip's memory, where bundles share a limit on that."""
        return None

    def state_memory(self, place: Place, sessions: Sequence[GraphSession]) -> StateMemory:
        """The memory in which these graphs read their states most cheaply."""
        return StateMemory()

    def on_cpu(self, stage: StoredStage) -> tuple[str, GraphSession]:
        return stage.portable, open_on_cpu(self.bundle.folder / stage.portable)
