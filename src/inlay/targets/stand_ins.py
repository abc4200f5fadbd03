"""The compiler estimates cycles for only a few chips. One of the same architecture stands in for the others."""

from __future__ import annotations

from inlay.targets.spec import Hexagon

# By architecture: the name and soc_model of a chip that has a cost model.
_MODELLED_CHIPS = {73: ("qcs9100", 77), 81: ("sa8797", 72)}


def stand_in_for(target: Hexagon) -> Hexagon | None:
    """A chip that has a cost model, given the target's own amount of VTCM."""
    if target.htp_arch not in _MODELLED_CHIPS:
        return None
    name, soc_model = _MODELLED_CHIPS[target.htp_arch]
    return target.model_copy(update={"name": name, "aliases": (), "soc_model": soc_model})
