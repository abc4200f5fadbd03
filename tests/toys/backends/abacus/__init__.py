"""A toy vendor. Its NPU multiplies and adds in int8, and its compiler only compresses the graph."""

from typing import Literal

from inlay.backends.backend import Backend
from inlay.backends.registry import Target


class Abacus(Target):
    family: Literal["abacus"]
    rods: int  # the most inputs that a matrix may have


class AbacusBackend(Backend[Abacus]):
    family = "abacus"
    spec = Abacus

    def columns(self, chip):
        return {"rods": str(chip.rods)}

    def toolchain(self, chip):
        from .toolchain import AbacusToolchain

        return AbacusToolchain(chip)

    def loader(self, chip, bundle):
        from .loader import AbacusLoader

        return AbacusLoader(bundle)


BACKEND = AbacusBackend()
