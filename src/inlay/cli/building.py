"""The commands that make and prove a bundle. Each imports its work when it runs, so that `--help` is instant."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from inlay.cli.common import (
    AsJson,
    BundleFolder,
    FixedTexts,
    Html,
    InputPath,
    RecipeFile,
    ShapeTexts,
    TaskName,
    Where,
    show,
    warn_if_slow,
)
from inlay.cli.process import working
from inlay.errors import InputError
from inlay.report.documents import to_json
from inlay.report.housekeeping import targets_table
from inlay.results import StateUse


def targets(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A chip's name or alias.")] = None,
    toml: Annotated[bool, typer.Option("--toml", help="Print the spec as a file that --target takes.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the chips that Inlay knows."""
    with working(as_json=as_json, uses_vendor=False):
        from inlay.pipeline.targets import find_targets, target_rows

        if toml and (name is None or as_json):
            raise InputError("--toml prints one chip's spec, as TOML.", "run `inlay targets NAME --toml`")
        found = find_targets(name)
        if toml:
            print(found[0].to_toml(), end="")
        elif as_json:
            print(to_json({"targets": [target.model_dump() for target in found]}))
        else:
            print(targets_table(target_rows(found)))


def check(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A hub name, a folder, or an .onnx, .tflite or .pt2 file.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="CHIP", help="A name from `inlay targets`, or a .toml file. Repeat it to compare chips."),
    ] = None,
    task: TaskName = None,
    shape: ShapeTexts = None,
    fixed: FixedTexts = None,
    precision: Annotated[str | None, typer.Option(metavar="NAME", help="auto, w8a8, w8a16 or fp16.")] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="The samples for `build`, which give shapes and settle what depends on values."
        ),
    ] = None,
    signature: Annotated[str | None, typer.Option(metavar="NAME", help="One of a TFLite file's signatures.")] = None,
    recipe: RecipeFile = None,
    html: Html = None,
    require_npu: Annotated[
        bool,
        typer.Option("--require-npu", help="Exit with status 1 if `build` would leave a node on the CPU, or refuse."),
    ] = False,
    ask_compiler: Annotated[
        bool, typer.Option("--ask-compiler", help="Also compile the repaired graph, and name any node that fails it.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say where each node of a model runs, and why.

    It needs no samples and writes no bundle. Each node that would fall to the CPU gets a reason, and either the repair
    that `build` will make, or advice.
    """
    with working(as_json=as_json):
        from inlay.pipeline.check import check
        from inlay.report import pages

        chips: list[str] | str | None = target or None
        if target and len(target) == 1:  # A list, even of one, asks for a comparison.
            chips = target[0]
        with pages.written(html) as page:
            result = check(
                model,
                target=chips,
                task=task,
                shape=shape,
                set=fixed,
                precision=precision,
                calibration=calibration,
                signature=signature,
                recipe=recipe,
                require_npu=require_npu,
                ask_compiler=ask_compiler,
            )
            page(result)
        show(result, as_json)
    if result.passed is False:
        raise typer.Exit(1)


def compile_(
    bundle: BundleFolder,
    target: Annotated[str | None, typer.Option(metavar="CHIP", help="Another chip than the bundle's own.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compile a bundle again, without quantizing again.

    This moves a bundle to another chip or compiler release. It also finishes one for a GPU or a Neutron, on a machine
    that has its compiler.
    """
    with working(as_json=as_json):
        from inlay.pipeline.compile import compile_bundle

        result = compile_bundle(bundle, target)
        show(result, as_json)
    if result.verdict == "wrong":
        raise typer.Exit(1)


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that no running build is using.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the cache of finished build steps."""
    with working(as_json=as_json, uses_vendor=False):
        from inlay.cache import describe

        show(describe(clear=clear), as_json)


def export(
    bundle: BundleFolder,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT", help="The folder to write.")],
    purpose: Annotated[
        Literal["device", "cpu"],
        typer.Option("--for", help="device: only what an application ships. cpu: the same pipeline, with no NPU."),
    ],
    force: Annotated[bool, typer.Option("--force", help="Export for a device even if the verdict is wrong.")] = False,
    sample: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An input of yours for the device's self-test, in place of a made-up one."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a folder for an application to load."""
    with working(as_json=as_json):
        from inlay.pipeline.export import export

        result = export(bundle, output, purpose, force=force, sample=sample)
        show(result, as_json)


def verify(
    bundle: BundleFolder,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Text to score, in place of a built-in one; or the recordings' transcripts."),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens to score.  [default: 2048; two windows on the emulator]")
    ] = None,
    samples: InputPath = None,
    labels: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="The photos' true labels: a folder for each class, a CSV, COCO's JSON, YOLO's text files, or masks.",
        ),
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The float model, if not the one that the bundle names.")
    ] = None,
    on: Where = "auto",
    max_kl: Annotated[float | None, typer.Option(metavar="X", help="Exit with status 1 if KL is above this.")] = None,
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="Exit with status 1 if an output's SQNR is below this.")
    ] = None,
    state: Annotated[
        StateUse | None,
        typer.Option(help="What to do with a model's own state between samples.  [default: carry]"),
    ] = None,
    html: Html = None,
    as_json: AsJson = False,
) -> None:
    """Compare a bundle's results with the original model's.

    It ends with a verdict, which is recorded in the bundle: good, unchecked, doubtful or wrong. KL is the divergence of
    a language model's predictions, where 0 is equal. SQNR is signal over error in decibels, where more is better.
    """
    with working(as_json=as_json):
        from inlay.pipeline.verify import verify
        from inlay.report import pages

        warn_if_slow(on)
        with pages.written(html) as page:
            result = verify(
                bundle,
                text=text,
                tokens=tokens,
                input=samples,
                labels=labels,
                reference=reference,
                on=on,
                max_kl=max_kl,
                state=state,
                min_sqnr=min_sqnr,
            )
            page(result)
        show(result, as_json)
    if result.passed is False or result.verdict == "wrong":
        raise typer.Exit(1)
