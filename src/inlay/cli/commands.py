"""The commands and their options. Each imports its work when it runs, so that `--help` is instant."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer

from inlay.cli.process import working
from inlay.errors import InputError
from inlay.report import terminal
from inlay.report.documents import to_json
from inlay.results import RunResult
from inlay.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

BundleFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `inlay build` wrote.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on stdout.")]
On = Annotated[
    Literal["auto", "device", "emulator", "cpu"],
    typer.Option(help="Where to run. auto takes the bundle's hardware if it is here, and else the reference CPU."),
]
Chip = Annotated[str | None, typer.Option(metavar="CHIP", help="A name from `inlay targets`, or a .toml file.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=1,3,224,224", help="The shape of a dynamic input, or the size of a named dimension."),
]
RecipeFile = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="Options, and choices for single nodes.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page.")]
Samples = Annotated[
    Path | None, typer.Option("--input", metavar="PATH", help="An .npz, or a folder of .npy files or of images.")
]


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


@app.command()
def targets(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A chip's name or alias.")] = None,
    toml: Annotated[bool, typer.Option("--toml", help="Print the spec as a file that --target takes.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the chips that Inlay knows."""
    with working(as_json=as_json, uses_vendor=False):
        from inlay.pipeline.targets import find_targets

        if toml and (name is None or as_json):
            raise InputError("--toml prints one chip's spec, as TOML.", "run `inlay targets NAME --toml`")
        found = find_targets(name)
        specs = [target.model_dump() for target in found]
        if toml:
            print(found[0].to_toml(), end="")
        else:
            print(to_json({"targets": specs}) if as_json else terminal.targets_table(specs))


@app.command()
def check(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="An .onnx file, or a hub name.")] = None,
    target: Chip = None,
    shape: Shapes = None,
    precision: Annotated[str | None, typer.Option(metavar="NAME", help="auto, w8a8, w8a16 or fp16.")] = None,
    recipe: RecipeFile = None,
    html: Html = None,
    require_npu: Annotated[
        bool, typer.Option("--require-npu", help="Exit with status 1 if `build` would leave a node on the CPU.")
    ] = False,
    ask_compiler: Annotated[
        bool, typer.Option("--ask-compiler", help="Also compile the repaired graph, and name any node that fails it.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say where each node of an ONNX model runs, and why."""
    with working(as_json=as_json):
        from inlay.pipeline.network.check import check
        from inlay.report import pages

        with pages.written(html) as page:
            result = check(
                model,
                target=target,
                shape=shape,
                precision=precision,
                recipe=recipe,
                require_npu=require_npu,
                ask_compiler=ask_compiler,
            )
            page(result)
        _show(result, as_json)
    if result.passed is False:
        raise typer.Exit(1)


@app.command()
def build(
    model: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL...", help="ONNX files, or a language model's hub name or folder."),
    ] = None,
    target: Chip = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="DIR", help="The bundle's folder.")] = None,
    backend: Annotated[
        Literal["npu", "gpu"] | None, typer.Option(help="Which of the chip's processors runs it.  [default: npu]")
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="For an ONNX model w8a8, w8a16 or fp16. For a language model w8a16, or on the GPU fp16 or w4a16."
            "  [default: auto]",
        ),
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="An .npz, or a folder of .npy files or of images. For a language model, text or JSONL.",
        ),
    ] = None,
    shape: Shapes = None,
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="What --precision auto must reach.  [default: 30]")
    ] = None,
    recipe: RecipeFile = None,
    context_length: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens of prompt and answer together.  [default: 1024]")
    ] = None,
    prefill_length: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens of the prompt read at a time.  [default: 64]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Quantize and compile a model for a chip."""
    with working(as_json=as_json):
        from inlay.pipeline.build import build

        result = build(
            model,
            target=target,
            output=output,
            backend=backend,
            precision=precision,
            calibration=calibration,
            shape=shape,
            min_sqnr=min_sqnr,
            recipe=recipe,
            context_length=context_length,
            prefill_length=prefill_length,
        )
        _show(result, as_json)


@app.command("compile")
def compile_(
    bundle: BundleFolder,
    target: Annotated[str | None, typer.Option(metavar="CHIP", help="Another chip than the bundle's own.")] = None,
    as_json: AsJson = False,
) -> None:
    """Finish a GPU bundle on its device, or compile a bundle again without quantizing again."""
    with working(as_json=as_json):
        from inlay.pipeline.compile import compile_bundle

        result = compile_bundle(bundle, target)
        _show(result, as_json)


@app.command()
def export(
    bundle: BundleFolder,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT", help="The folder to write.")],
    purpose: Annotated[
        Literal["device", "cpu"],
        typer.Option("--for", help="device: only what an application ships. cpu: the same pipeline, with no NPU."),
    ],
    as_json: AsJson = False,
) -> None:
    """Write a folder for an application to load."""
    with working(as_json=as_json):
        from inlay.pipeline.export import export

        result = export(bundle, output, purpose)
        _show(result, as_json)


@app.command()
def verify(
    bundle: BundleFolder,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plain text to score, in place of a short built-in one.")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens to score.  [default: 2048; two windows on the emulator]")
    ] = None,
    samples: Samples = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The float model, if not the one that the bundle names.")
    ] = None,
    on: On = "auto",
    max_kl: Annotated[float | None, typer.Option(metavar="X", help="Exit with status 1 if KL is above this.")] = None,
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="Exit with status 1 if an output's SQNR is below this.")
    ] = None,
    html: Html = None,
    as_json: AsJson = False,
) -> None:
    """Compare a bundle's results with the float model's."""
    with working(as_json=as_json):
        from inlay.pipeline.verify import verify
        from inlay.report import pages

        _warn_if_slow(on)
        with pages.written(html) as page:
            result = verify(
                bundle,
                text=text,
                tokens=tokens,
                input=samples,
                reference=reference,
                on=on,
                max_kl=max_kl,
                min_sqnr=min_sqnr,
            )
            page(result)
        _show(result, as_json)
    if result.passed is False:
        raise typer.Exit(1)


@app.command()
def run(
    bundle: BundleFolder,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What to ask; it goes through the chat template.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after this many.  [default: when the model ends]")
    ] = None,
    samples: Samples = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.npz", help="Where to write an ONNX model's outputs.")
    ] = None,
    graph: Annotated[str | None, typer.Option(metavar="NAME", help="Which graph, if the samples fit several.")] = None,
    on: On = "auto",
    as_json: AsJson = False,
) -> None:
    """Stream a language model's answer to a prompt, or run an ONNX model on samples."""
    with working(as_json=as_json):
        if prompt is not None and (samples, output, graph) == (None, None, None):
            _answer(bundle, prompt, max_tokens, on, as_json)
        elif samples and output and (prompt, max_tokens) == (None, None):
            from inlay.pipeline.network.run import run_samples

            _show(run_samples(bundle, samples, output, on, graph), as_json)
        else:
            raise InputError(
                "run takes either a prompt, or samples.", "give --prompt TEXT, or --input PATH --output FILE.npz"
            )


def _answer(bundle: Path, prompt: str, max_tokens: int | None, on: On, as_json: bool) -> None:
    from inlay.runtime.prompts import preview
    from inlay.runtime.session import Session

    ran = preview(bundle, prompt, on)
    _warn_if_slow(on)
    with Session(bundle, on=on) as session:
        print(f"running {ran}", file=sys.stderr)
        started, answer, text = time.perf_counter(), session.generate(prompt, max_tokens=max_tokens), ""
        for piece in answer:
            text += piece
            if not as_json:
                print(piece, end="", flush=True)
    result = RunResult(
        ran_on=session.on,
        ran=ran,
        text=text,
        prompt_tokens=len(answer.prompt_tokens),
        tokens=tuple(answer.tokens),
        stop_reason=answer.stop_reason,
        seconds=round(time.perf_counter() - started, 2),
    )
    print(to_json(result) if as_json else "")
    if answer.stop_reason == "context_full":
        _warn(["The answer stops here because the context is full; build with a larger --context-length."])


@app.command()
def bench(bundle: BundleFolder, as_json: AsJson = False) -> None:
    """Give the compiler's estimate of a bundle's speed on its chip."""
    with working(as_json=as_json):
        from inlay.pipeline.bench import bench

        result = bench(bundle)
        _show(result, as_json)


def _show(result: object, as_json: bool) -> None:
    """Warnings come last, where they are seen."""
    from inlay.report.summaries import summary

    print(to_json(result) if as_json else summary(result), flush=True)
    _warn(getattr(result, "warnings", ()))


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {terminal.printable(warning)}", file=sys.stderr)


def _warn_if_slow(on: str) -> None:
    if on == "emulator":
        _warn(["The emulator is slow: expect about a second for every billion multiply-adds."])
