"""The `inlay` command: arguments in, report out."""

from inlay.cli.commands import main

__all__ = ["main"]
