"""What a chip is."""

from inlay.targets.spec import Chip, EthosU, Hexagon, Micro, Neutron, Target, built_in_targets
from inlay.targets.stand_ins import stand_in_for

__all__ = ["Chip", "EthosU", "Hexagon", "Micro", "Neutron", "Target", "built_in_targets", "stand_in_for"]
