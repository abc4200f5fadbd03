"""The half of a back end that runs a bundle: it chooses where, and opens the graphs there."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from inlay.backends.cpu.onnx_session import GraphSession, StatefulSession, open_on_cpu
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import StoredComponent, StoredStage
from inlay.errors import InputError
from inlay.graph.arrays import Array, Zeros
from inlay.graph.tensors import fed_as
from inlay.results import On, Place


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
        tensors = dict(inputs)
        for stage in self.stages[first_stage:]:
            tensors |= stage.run(fed_as(stage.input_shapes, tensors))
        return tensors

    def reset(self) -> None:
        """Put any state back as it was before the first run."""
        for stage in self.stages if self.stored.state else ():
            if isinstance(stage, StatefulSession):
                stage.reset()


@dataclass(frozen=True)
class Loaded:
    components: dict[str, LoadedComponent]
    files: tuple[str, ...]  # that were opened
    zeros: Zeros = np.zeros  # makes an input that is fed again and again, such as a cache

    @property
    def sessions(self) -> list[GraphSession]:
        return [stage for component in self.components.values() for stage in component.stages]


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
        stages = [stage for component in components.values() for stage in component.stages]
        on_chip = self.open_stages([stage for stage in stages if not stage.on_host], place, rpc_latency)
        with contextlib.ExitStack() as on_failure:  # An error's traceback would keep the graphs on the chip.
            for _, session in on_chip:
                on_failure.callback(session.close)
            for_chip = iter(on_chip)
            opened = [self.on_cpu(stage) if stage.on_host else next(for_chip) for stage in stages]
            on_failure.pop_all()
        sessions = (session for _, session in opened)
        loaded = {
            name: LoadedComponent(name, stored, [next(sessions) for _ in stored.stages])
            for name, stored in components.items()
        }
        return Loaded(loaded, tuple(file for file, _ in opened), self.allocator(place))

    def allocator(self, place: Place) -> Zeros:
        """What makes arrays that the graphs in that place read most cheaply."""
        return np.zeros

    def on_cpu(self, stage: StoredStage) -> tuple[str, GraphSession]:
        return stage.portable, open_on_cpu(self.bundle.folder / stage.portable)
