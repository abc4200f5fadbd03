"""The options that several commands take, and how a result is shown."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from inlay.report import terminal
from inlay.report.documents import to_json
from inlay.task_results import Failure, Transcripts

BundleFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `inlay build` wrote.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on stdout.")]
Where = Annotated[
    Literal["auto", "device", "emulator", "cpu"],
    typer.Option(help="Where to run. auto takes the bundle's hardware if it is here, and else the reference CPU."),
]
ChipName = Annotated[str | None, typer.Option(metavar="CHIP", help="A name from `inlay targets`, or a .toml file.")]
ShapeTexts = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=1,3,224,224", help="The shape of a dynamic input, or the size of a named dimension."),
]
FixedTexts = Annotated[
    list[str] | None, typer.Option("--set", metavar="INPUT=VALUE", help="Fix an input, which becomes a constant.")
]
RecipeFile = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="Options, and choices for single nodes.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page.")]
InputPath = Annotated[
    Path | None,
    typer.Option(
        "--input", metavar="PATH", help="A photo, a recording, arrays, a folder of any of them, or lines of text."
    ),
]
TaskName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="image-classification, object-detection, image-features, text-embedding, text-classification, "
        "token-classification, reranking, speech-to-text, text-generation or tensors.  "
        "[default: what the model's files say]",
    ),
]


def show(result: object, as_json: bool) -> None:
    """Warnings come last, where they are seen."""
    from inlay.report.summaries import summary

    if as_json:
        print(to_json(result), flush=True)
    elif isinstance(getattr(result, "details", None), Transcripts):  # The transcript alone is on stdout.
        print(summary(result), file=sys.stderr, flush=True)
    else:
        print(summary(result), flush=True)
    warn(getattr(result, "warnings", ()))


def exit_on_failures(failures: Sequence[Failure]) -> None:
    """Name each item that gave no result, after the results of the others."""
    for failure in failures:
        name = terminal.printable(terminal.shortened(failure.input))
        print(f"error: no result for {name}: {terminal.printable(failure.error)}", file=sys.stderr)
    for next_step in dict.fromkeys(failure.next for failure in failures):
        print(f"next:  {terminal.printable(next_step)}", file=sys.stderr)
    if failures:
        raise SystemExit(max(failure.exit_status for failure in failures))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {terminal.printable(warning)}", file=sys.stderr)


def show_python_warning(message: Warning | str, *_details: object, **_options: object) -> None:
    """What a program gets as a Python warning, a command shows as it does its own."""
    warn([str(message)])


def warn_if_slow(on: str) -> None:
    if on == "emulator":
        print("The emulator is slow: expect about a second for every billion multiply-adds.", file=sys.stderr)
