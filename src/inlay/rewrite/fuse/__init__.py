"""Rewrites that make a graph cheaper or more accurate once it is quantized. They are tried on every node."""
