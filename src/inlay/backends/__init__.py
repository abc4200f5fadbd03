"""Compiling for, and executing on, each kind of hardware."""
