"""The `inlay` command: arguments in, report out."""

from inlay.cli.process import main

__all__ = ["main"]
