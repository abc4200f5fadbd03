"""Open a bundle on a Snapdragon, on Qualcomm's emulator, or on the reference CPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from inlay import progress
from inlay.backends.cpu.onnx_session import GraphSession
from inlay.backends.loader import Loader
from inlay.backends.qnn import execute, machine, narrow_paths, provider
from inlay.backends.qnn.memory import memory_needed, memory_of_binaries, reused_io_options
from inlay.backends.qnn.power import HtpSession
from inlay.backends.qnn.shared_memory import WITH_ALLOCATOR, SharedMemory
from inlay.backends.qnn.spec import Hexagon
from inlay.backends.state_memory import StateMemory
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import StoredModel, StoredStage
from inlay.errors import InputError, VendorError
from inlay.results import DeviceMemory, On, Place


class QnnLoader(Loader):
    def __init__(self, chip: Hexagon, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._chip = chip
        self._why_no_allocator: str | None = None

    def place_for(self, on: On) -> Place:
        processor = self.manifest.backend
        if on == "auto":
            if provider.has_hardware(processor):
                return "device"
            return "cpu"
        if on == "device" and not provider.has_hardware(processor):
            raise VendorError(f"this machine has no Qualcomm {processor.upper()}.", "use --on cpu")
        if on == "emulator" and processor == "gpu":
            raise VendorError("Qualcomm has no emulator of its GPU.", "use --on cpu, or --on device on a Snapdragon")
        if on == "emulator" and not provider.has_emulator():
            raise VendorError(
                "Qualcomm's emulator runs only on x86-64 Linux and Windows.", "use --on cpu or --on device"
            )
        return on

    def describe(self, place: Place) -> str:
        processor = self.manifest.backend.upper()
        if place == "device":
            graphs = "context binaries" if self.manifest.compiled else "portable graphs"
            return f"the {graphs}, on this machine's {processor}"
        if place == "cpu":
            return f"the portable graphs, on the reference CPU (nothing ran on the {processor})"
        if self._emulates_own_binary():
            binaries = "binary" if len(self.manifest.binaries) == 1 else "binaries"
            return f"the bundle's context {binaries}, on Qualcomm's HTP emulator"
        return (
            "the portable graphs, each compiled apart, on Qualcomm's HTP emulator "
            "(it cannot load a shared binary, so the bundle's own was not run)"
        )

    def open_stages(
        self, stages: Sequence[StoredStage], place: Place, rpc_latency: int | None
    ) -> Sequence[tuple[str, GraphSession]]:
        manifest = self.manifest
        as_shipped = place == "device" or (place == "emulator" and self._emulates_own_binary())
        if as_shipped:
            self._check_binaries(place)
            with progress.step("check the bundle's files"):
                self.bundle.check_files(*manifest.device_roles)
            files = [manifest.device_file(stage) for stage in stages]
            with progress.step("load the graphs"):
                return list(zip(files, self._as_shipped(stages, place, rpc_latency), strict=True))

        with progress.step("check the bundle's files"):
            self.bundle.check_files("host", "portable")
        if place == "emulator":
            files = [stage.portable for stage in stages]
            paths = [self.bundle.folder / file for file in files]
            return list(zip(files, execute.open_on_emulator(paths, self._chip, rpc_latency), strict=True))
        with progress.step("load the graphs"):
            return self._all_on_cpu(stages)

    def _as_shipped(self, stages: Sequence[StoredStage], place: Place, rpc_latency: int | None) -> list[GraphSession]:
        options = {}
        if any(self._shares_npu_weights(stage) for stage in stages):
            # Such graphs take turns on the same large inputs.
            options = reused_io_options(self.manifest, self._chip)
        if self._wants_shared_memory(place):
            try:
                return self._open_shipped(stages, rpc_latency, options | WITH_ALLOCATOR)
            except VendorError as error:
                # The allocator needs a library of the driver's. Any other cause shows again without it.
                self._why_no_allocator = error.cause
        return self._open_shipped(stages, rpc_latency, options)

    def _open_shipped(
        self, stages: Sequence[StoredStage], rpc_latency: int | None, more_options: Mapping[str, str]
    ) -> list[GraphSession]:
        role = "compiled" if self.manifest.compiled else "portable"
        files = [name for name, file in self.manifest.files.items() if file.role == role]
        with narrow_paths.readable(self.bundle.folder, files) as folder:
            options = {**more_options, **folder.provider_options}
            opener = execute.Opener(self.manifest.backend, self._chip, rpc_latency, options)
            return self._open_in(folder.path, stages, opener)

    def _open_in(self, folder: Path, stages: Sequence[StoredStage], opener: execute.Opener) -> list[GraphSession]:
        paths = self._device_paths(folder, stages)
        sessions: dict[Path, GraphSession] = {}
        try:
            for wrappers in self._wrappers_of_shared_binaries(folder):
                wanted = [path for path in paths if path in wrappers]
                if wanted:
                    sessions.update(zip(wanted, opener.open_shared(wanted, wrappers), strict=True))
            for path in paths:
                if path not in sessions:
                    sessions[path] = opener.open_alone(path)
        except BaseException:
            for session in sessions.values():
                session.close()
            raise
        return [sessions[path] for path in paths]

    def _device_paths(self, folder: Path, stages: Sequence[StoredStage]) -> list[Path]:
        return [folder / self.manifest.device_file(stage) for stage in stages]

    def _wrappers_of_shared_binaries(self, folder: Path) -> list[list[Path]]:
        """For each compiled binary that holds several graphs, the wrapper models of them all."""
        if self.manifest.compiled is None:
            return []
        return [self._device_paths(folder, stages) for stages in self.manifest.binaries.values() if len(stages) > 1]

    def memory_needed(self) -> DeviceMemory | None:
        binaries = memory_of_binaries(self.bundle)
        if not binaries:
            return None
        return memory_needed(binaries, cache_bytes=0, chip=self._chip)

    def state_memory(self, place: Place, sessions: Sequence[GraphSession]) -> StateMemory:
        if not self._wants_shared_memory(place) or not sessions:
            return StateMemory()
        memory = SharedMemory()
        if self._why_no_allocator:
            memory.give_up(f"the provider has no allocator of shared memory: {self._why_no_allocator}")
        else:
            assert isinstance(sessions[0], HtpSession)
            sessions[0].lend_allocator(memory)
        return memory

    def _wants_shared_memory(self, place: Place) -> bool:
        return place == "device" and self.manifest.backend == "npu" and self.manifest.has_states

    def on_cpu(self, stage: StoredStage) -> tuple[str, GraphSession]:
        # Graphs on shared weights are written in the chip's own form, with neither fp16 for the HTP nor int64.
        if stage.on_host or self.manifest.model_of_stage(stage).shares_weights:
            return super().on_cpu(stage)
        from inlay.backends.qnn.reference import open_as_on_the_htp  # An application on a device never loads the IR.

        return stage.portable, open_as_on_the_htp(self.bundle.folder / stage.portable)

    def _shares_npu_weights(self, stage: StoredStage) -> bool:
        return self.manifest.backend == "npu" and self.manifest.model_of_stage(stage).shares_weights

    def _all_on_cpu(self, stages: Sequence[StoredStage]) -> list[tuple[str, GraphSession]]:
        shared = self._on_shared_weights([stage for stage in stages if self._shares_npu_weights(stage)])
        opened = []
        for stage in stages:
            if stage.portable in shared:
                opened.append((stage.portable, shared[stage.portable]))
            else:
                opened.append(self.on_cpu(stage))
        return opened

    def _on_shared_weights(self, stages: Sequence[StoredStage]) -> dict[str, GraphSession]:
        """Open the graphs of each binary over one copy of their weights. Returns the sessions by portable file."""
        if not stages:
            return {}
        # An application on a device never loads the IR.
        from inlay.backends.cpu.shared_weights import open_sharing_weights

        files_by_binary: dict[str, list[str]] = {}
        for stage in stages:
            # The one graph that is in no binary is the head for a whole window, whose weights are the last part's.
            binary = stage.binary or self._last_binary_of(self.manifest.model_of_stage(stage))
            files_by_binary.setdefault(binary, []).append(stage.portable)
        sessions: dict[str, GraphSession] = {}
        for files in files_by_binary.values():
            opened = open_sharing_weights([self.bundle.folder / file for file in files])
            sessions.update(zip(files, opened, strict=True))
        return sessions

    def _last_binary_of(self, model: StoredModel) -> str:
        binaries = []
        for name, stages in self.manifest.binaries.items():
            if self.manifest.model_of_stage(stages[0]) is model:
                binaries.append(name)
        return binaries[-1]

    def _emulates_own_binary(self) -> bool:
        """Whether the emulator can load the bundle's binaries. It crashes on one that has shared weights."""
        return self.manifest.compiled is not None and self.manifest.compiled.bytes_saved_by_sharing == 0

    def _check_binaries(self, place: Place) -> None:
        """Refuse a context binary that this machine cannot load, before the vendor's library can crash on it."""
        compiled = self.manifest.compiled
        if compiled is None or not self.manifest.binaries:
            return
        folder = self.bundle.folder
        if self.manifest.size("portable"):
            source = str(folder)
            again = ""
        else:
            # An export has no portable graphs to compile.
            source = "BUNDLE"
            again = " on the bundle that this was exported from, and export it again"

        installed = provider.tool_versions()["qnn"]
        built = compiled.tools.get("qnn")
        if built != installed:
            package = compiled.tools.get("onnxruntime-qnn")
            raise InputError(
                f"{folder} was compiled with QNN {built}, and this installation has QNN {installed}.",
                f"install onnxruntime-qnn {package}, or run `inlay compile {source}`{again}",
            )
        if place == "device":
            here = machine.this_chip(self._chip)
            if here and here.soc_model != self._chip.soc_model:
                raise InputError(
                    f"{folder} was compiled for {self._chip.name}, and this machine is a {here.name}.",
                    f"run `inlay compile {source} --target {here.name}`{again}",
                )
        if getattr(compiled, "soc_model", None) not in (None, self._chip.soc_model):
            raise InputError(
                f"{folder} names {self._chip.name} as its target, and was compiled for another chip.",
                f"run `inlay compile {source}`{again}",
            )
