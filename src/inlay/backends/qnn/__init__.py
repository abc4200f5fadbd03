"""Qualcomm's Hexagon NPU and Adreno GPU, through QNN and the `onnxruntime-qnn` plugin provider."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.backends.backend import Backend
from inlay.backends.qnn.spec import Hexagon

if TYPE_CHECKING:
    from inlay.backends.loader import Loader
    from inlay.backends.toolchain import Toolchain
    from inlay.bundle.folder import Bundle


class QnnBackend(Backend[Hexagon]):
    family = "hexagon"
    spec = Hexagon
    rank = 0
    brand = "snapdragon"
    packages = ("onnxruntime-qnn",)

    def columns(self, chip: Hexagon) -> dict[str, str]:
        return {
            "aliases": ", ".join(chip.aliases),
            "soc_model": str(chip.soc_model),
            "Hexagon": f"v{chip.htp_arch}",
            "VTCM": f"{chip.vtcm_mb} MB",
            "fp16": "yes" if chip.fp16 else "no",
        }

    def toolchain(self, chip: Hexagon) -> Toolchain:
        from inlay.backends.qnn.toolchain import QnnToolchain

        return QnnToolchain(chip)

    def loader(self, chip: Hexagon, bundle: Bundle) -> Loader:
        from inlay.backends.qnn.loader import QnnLoader

        return QnnLoader(chip, bundle)


BACKEND = QnnBackend()
