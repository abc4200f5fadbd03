"""The spec of a Snapdragon's Hexagon NPU."""

from typing import Literal

from pydantic import Field, StrictBool

from inlay.backends.registry import Target

# The compiler has a cost model of this chip, and Qualcomm has measured it too.
REFERENCE_SOC_MODEL = 77
# For each architecture that has one, this is the name and the soc_model of a chip with a cost model.
_MODELLED_CHIPS = {73: ("qcs9100", REFERENCE_SOC_MODEL), 81: ("sa8797", 72)}


class Hexagon(Target):
    """Qualcomm's HTP."""

    family: Literal["hexagon"]
    soc_model: int = Field(strict=True, ge=1, le=9999)
    htp_arch: int = Field(strict=True, ge=68, le=999)
    vtcm_mb: int = Field(strict=True, ge=1, le=64)
    fp16: StrictBool
    windows: StrictBool = False
    # One process of the NPU can map this much. Its addresses have 32 bits, and 3,483 MiB has failed on a Snapdragon 8
    # Elite.
    mappable_mb: int = Field(default=3400, strict=True, ge=1, le=2**20)

    @property
    def has_16_bit_weights(self) -> bool:
        return self.htp_arch >= 73

    @property
    def has_coarse_products(self) -> bool:
        """On the emulator, its products of 16-bit activations are about 7 steps off, and a later chip's about 1."""
        return self.htp_arch < 73

    @property
    def can_share_weights(self) -> bool:
        """This follows Qualcomm's word. The compiler writes a shared binary for any architecture."""
        return self.htp_arch >= 73


def stand_in_for(target: Hexagon) -> Hexagon | None:
    """The chip whose estimate stands in for the target's: one of its architecture that has a cost model."""
    if target.htp_arch in _MODELLED_CHIPS:
        return nearest_modelled(target)
    return None


def nearest_modelled(target: Hexagon) -> Hexagon:
    """The chip of the nearest architecture that has a cost model, with the target's VTCM."""
    htp_arch = min(_MODELLED_CHIPS, key=lambda arch: abs(arch - target.htp_arch))
    name, soc_model = _MODELLED_CHIPS[htp_arch]
    return target.model_copy(update={"name": name, "aliases": (), "soc_model": soc_model, "htp_arch": htp_arch})


def reference_chip() -> Hexagon:
    return Hexagon(name="qcs9100", family="hexagon", soc_model=REFERENCE_SOC_MODEL, htp_arch=73, vtcm_mb=8, fp16=True)
