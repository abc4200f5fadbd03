"""What NXP's converter puts on a Neutron, in each of its two flows."""
