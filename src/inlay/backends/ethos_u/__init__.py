"""Arm's Ethos-U, through Vela."""
