"""The commands that run a bundle. Each imports its work when it runs, so that `--help` is instant."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from inlay.cli.common import AsJson, BundleFolder, Html, InputPath, Where, exit_on_failures, show
from inlay.cli.process import working
from inlay.errors import InputError
from inlay.report.documents import to_json
from inlay.report.terminal import printable
from inlay.results import StateUse

Power = Annotated[str, typer.Option(metavar="MODE", help="The NPU's power mode, from extreme_power_saver to burst.")]

Drafts = Annotated[
    bool | None,
    typer.Option("--drafts/--no-drafts", help="Check several guessed tokens a step.  [default: only on a device]"),
]


def run(
    bundle: BundleFolder,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What to ask. With no prompt and no samples, a chat starts.")
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A photo to ask about. Repeat it for several.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message to put first.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after this many.  [default: when the model ends]")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="X", help="Sample at this temperature; 0 is greedy.  [default: the model's]")
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(metavar="N", help="Sample from the N likeliest tokens; 0 is no limit.  [default: the model's]"),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="Sample from the likeliest that add up to X; 1 is no limit.  [default: the model's]"
        ),
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="Sample from those at least X times as likely as the likeliest; 0 is no limit.  "
            "[default: the model's]",
        ),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(metavar="X", help="Above 1, tokens that have occurred get less likely.  [default: the model's]"),
    ] = None,
    thinking: Annotated[
        bool | None,
        typer.Option("--thinking/--no-thinking", help="Whether to think first.  [default: as its template says]"),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Make sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End the answer before this text.")] = None,
    samples: InputPath = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="Arrays as .npz, or a transcript as .srt, .vtt, .txt or .json."
        ),
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each photo there, with its boxes, masks or label.")
    ] = None,
    language: Annotated[
        str | None, typer.Option(metavar="CODE", help="The recordings' language, such as de.  [default: detected]")
    ] = None,
    track: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Which sound track, of a recording that has several.")
    ] = None,
    prompt_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of an embedder's own prompts, such as query.")
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut a text that is too long for the bundle, and do not refuse it.")
    ] = False,
    graph: Annotated[str | None, typer.Option(metavar="NAME", help="Which graph, if the samples fit several.")] = None,
    state: Annotated[
        StateUse | None,
        typer.Option(
            help="What to do with a model's own state between samples.  "
            "[default: carry; clear if each sample is a whole sequence]"
        ),
    ] = None,
    on: Where = "auto",
    power: Power = "balanced",
    drafts: Drafts = None,
    as_json: AsJson = False,
) -> None:
    """Run a bundle on a prompt, or on files.

    A language model answers --prompt, or with none starts a chat. Any other model takes --input: photos, lines of text,
    recordings or arrays.

    A sampling option that is left out comes from the model's generation_config.json.
    """
    with working(as_json=as_json):
        from inlay.tasklib.chat.chat_options import thinking_switch
        from inlay.tasklib.generation.options import GenerationOptions
        from inlay.tasklib.modalities.options import ItemOptions

        template_variables = None
        if thinking is not None:
            template_variables = thinking_switch(thinking)
        options = GenerationOptions(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop or None,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            chat_template_kwargs=template_variables,
        )
        item = ItemOptions(prompt_name, "auto" if truncate else None, track)
        asks_for_files = item != ItemOptions() or _any_is_given(samples, output, draw, graph, language, state)
        asks_for_text = _any_is_given(prompt, image or None, system, drafts, *options.values())
        if not asks_for_files:
            from inlay.cli.chat import talk

            talk(bundle, prompt, image or [], system, options, on, power, drafts, as_json)
        elif samples and not asks_for_text:
            from inlay.pipeline.run import run_input
            from inlay.tasklib.networks.inputs import RangeWarning

            def show_line(line: str) -> None:
                if not as_json:
                    print(printable(line), flush=True)

            # The result has these warnings, with their final counts.
            warnings.simplefilter("ignore", RangeWarning)
            result = run_input(bundle, samples, output, on, graph, power, language, state, item, show_line, draw)
            show(result, as_json)
            exit_on_failures(getattr(result, "failures", ()))
        else:
            raise InputError(
                "run takes either a prompt, or samples.",
                "give --prompt TEXT, or --input PATH, with --output FILE.npz for arrays",
            )


def _any_is_given(*options: object) -> bool:
    return any(option is not None for option in options)


def bench(
    bundles: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Several are set side by side.")],
    on: Where = "auto",
    power: Annotated[
        list[str] | None,
        typer.Option(metavar="MODE", help="A power mode to measure.  [default: on a device, every one]"),
    ] = None,
    runs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs in each power mode.  [default: 100, or 3 answers]")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Measure what drafts save on these prompts, one a line.")
    ] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Give the estimated cycles of each layer.")] = False,
    html: Html = None,
    as_json: AsJson = False,
) -> None:
    """Give a bundle's speed, measured or estimated.

    On the bundle's device it is measured, in each power mode. Elsewhere it is the compiler's estimate.
    """
    with working(as_json=as_json):
        from inlay.pipeline.bench import bench, bench_layers, bench_side_by_side
        from inlay.report import pages

        if layers and len(bundles) > 1:
            raise InputError("--layers takes one bundle.", "run it for each by itself")
        if (layers or len(bundles) > 1) and (on != "auto" or power or runs or prompts):
            raise InputError(
                "--layers, and bundles side by side, give the compiler's estimate and run nothing.",
                "leave out --on, --power, --runs and --prompts",
            )
        with pages.written(html) as page:
            if len(bundles) > 1:
                result: object = bench_side_by_side(bundles)
            elif layers:
                result = bench_layers(bundles[0])
            else:
                result = bench(bundles[0], on, power or (), runs, prompts)
            page(result)
        show(result, as_json)


def serve(
    bundles: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help='A request\'s "model" chooses among several, by folder name.')
    ],
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="The port; 0 takes any free one.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any address but loopback needs an API key.")
    ] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="INLAY_API_KEY", help="The key that clients must send.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="A site whose pages may call, beside localhost. Repeat it for several."),
    ] = None,
    parallel: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Answers that a bundle makes at once.")] = 2,
    queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="Requests that may wait for a bundle; more get 429.")
    ] = 16,
    on: Where = "auto",
    power: Power = "balanced",
    idle_power: Annotated[
        str | None, typer.Option(metavar="MODE", help="The power mode between answers.  [default: that of --power]")
    ] = None,
    drafts: Drafts = None,
    as_json: AsJson = False,
) -> None:
    """Serve bundles on one port, through OpenAI's API.

    Each is of a language model, of text embeddings, of a reranker, or of speech to text.
    """
    with working(as_json=as_json):
        from inlay.runtime.server.serve import Serving, serve

        def announce(serving: Serving) -> None:
            for running in serving.models:
                print(f"{running.model}: running {running.ran}", file=sys.stderr)
            for sentence in serving.fit:
                print(sentence, file=sys.stderr)
            if as_json:
                print(to_json(serving), flush=True)
            else:
                names = ", ".join(running.model for running in serving.models)
                print(f"serving {names} at {serving.url}", flush=True)

        serve(
            bundles,
            host=host,
            port=port,
            api_key=api_key,
            origins=allow_origin or (),
            parallel=parallel,
            waiting=queue,
            on=on,
            power=power,
            idle_power=idle_power,
            drafts=drafts,
            announce=announce,
        )


def doctor(as_json: AsJson = False) -> None:
    """Say what is installed, and what this machine can do."""
    with working(as_json=as_json):
        from inlay.pipeline.doctor import examine

        show(examine(), as_json)
