"""The toy vendor's emulator runs the compiled files, so a test can tell them from the portable ones."""

import zlib

from inlay.backends.cpu.onnx_session import open_on_cpu
from inlay.backends.loader import Loader
from inlay.errors import VendorError
from inlay.files import scratch_folder


class AbacusLoader(Loader):
    def place_for(self, on):
        if on == "device":
            raise VendorError("this machine has no abacus.", "use --on emulator")
        return "cpu" if on == "auto" else on

    def describe(self, place):
        return (
            "the compiled beads, on the abacus emulator" if place == "emulator" else "the portable graphs, on the CPU"
        )

    def open_stages(self, stages, place, rpc_latency):
        self.bundle.check_files("host", "compiled" if place == "emulator" else "portable")
        return [self._emulated(stage) if place == "emulator" else self.on_cpu(stage) for stage in stages]

    def _emulated(self, stage):
        with scratch_folder() as folder:
            (folder / "graph.onnx").write_bytes(zlib.decompress((self.bundle.folder / stage.compiled).read_bytes()))
            return stage.compiled, open_on_cpu(folder / "graph.onnx")
