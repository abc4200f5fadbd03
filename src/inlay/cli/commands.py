"""The list of commands."""

from __future__ import annotations

from typing import Annotated

import typer

from inlay.cli import building, running
from inlay.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"inlay {__version__}")
        raise typer.Exit


@app.callback()
def inlay(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Put a neural network on an edge NPU, and prove that the result is right."""


for command in (
    building.targets,
    building.check,
    building.build,
    building.compile_,
    building.verify,
    running.run,
    running.bench,
    building.export,
    running.serve,
    building.cache,
    running.doctor,
):
    app.command(command.__name__.rstrip("_"))(command)
