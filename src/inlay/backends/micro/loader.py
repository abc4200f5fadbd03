"""Run a microcontroller's bundle here: the int8 file that went into the compiler, on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from inlay.backends.cpu.onnx_session import GraphSession
from inlay.backends.loader import Loader
from inlay.backends.tflite_runtimes.choice import open_tflite, runtime_for
from inlay.backends.tflite_runtimes.session import TfliteSession
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Record, StoredComponent, StoredStage
from inlay.errors import VendorError
from inlay.results import On, Place

if TYPE_CHECKING:
    from inlay.tflite.objects import Flatbuffer


class Int8Layout(Record):
    """What a TFLite file does not say of itself. It is the `vendor` field of its component."""

    # These tensors, inputs and outputs included, have as their last axis what is their second in the model.
    channels_last: tuple[str, ...]
    # Each operator's label has the name and the type of the user's node that it came from.
    origins: dict[str, tuple[str, str]]
    # A file that is kept has the operators and the integers of the user's own file.
    is_kept: bool = False

    def name_origins(self, file: "Flatbuffer") -> None:
        """Give the operators of the int8 file, or of what a compiler has made of it, the names of the user's nodes."""
        for operator in file.operators:
            operator.origin, _ = self.origins.get(operator.label, (operator.label, operator.code))


def open_int8_file(folder: Path, component: StoredComponent) -> TfliteSession:
    """Open the component's one stage."""
    file = component.stages[0].portable
    return open_tflite(file, (folder / file).read_bytes(), component.vendor["channels_last"], component.output_specs)


def check_components(bundle: Bundle) -> None:
    for component in bundle.manifest.components.values():
        if component.placement is None or len(component.stages) > 1 or not component.stages[0].compiled:
            raise bundle.damaged("its graphs are not for its target's family")
        bundle.parse(Int8Layout, component.vendor)


class MicroLoader(Loader):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        check_components(bundle)

    def place_for(self, on: On) -> Place:
        if on not in ("auto", "cpu"):
            raise VendorError(
                f"only a board, or its maker's simulator, can run a file compiled for {self.manifest.target.name}.",
                "use --on cpu for the int8 file that it came from, or `inlay export --for device`",
            )
        return "cpu"

    def describe(self, place: Place) -> str:
        runtimes = []
        for stage in self.manifest.stages:
            content = (self.bundle.folder / stage.portable).read_bytes()
            runtimes.append(runtime_for(stage.portable, content))
        kernels = " and ".join(f"{runtime}'s" for runtime in dict.fromkeys(runtimes))
        return f"the int8 TFLite file, on {kernels} reference kernels on the CPU (nothing ran on the NPU)"

    def open_stages(
        self, stages: Sequence[StoredStage], place: Place, rpc_latency: int | None
    ) -> Sequence[tuple[str, GraphSession]]:
        self.bundle.check_files("portable")
        owners = {component.stages[0].portable: component for component in self.manifest.components.values()}
        sessions = []
        for stage in stages:
            sessions.append((stage.portable, open_int8_file(self.bundle.folder, owners[stage.portable])))
        return sessions
