"""NXP's Neutron, through its converter."""
