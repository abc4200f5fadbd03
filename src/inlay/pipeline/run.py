"""`inlay run --input`: a file or folder of inputs, through the bundle's task."""

import functools
from collections.abc import Callable
from pathlib import Path

from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.results import On, RunResult, StateUse
from inlay.runtime.session import Session
from inlay.tasklib.modalities.options import ItemOptions
from inlay.tasklib.registry import task_of
from inlay.tasklib.scores import check_state_option
from inlay.tasklib.tools import RunOptions, RunsFiles
from inlay.tasklib.verbs import Transcribes


def run_input(
    folder: Path,
    data: Path,
    output: Path | None,
    on: On,
    graph: str | None,
    power: str,
    language: str | None,
    state: StateUse | None,
    item: ItemOptions,
    show_line: Callable[[str], None],
    draw: Path | None = None,
) -> RunResult:
    bundle = Bundle.open(folder)
    task = task_of(bundle)
    if language is not None and not issubclass(task.runner, Transcribes):
        raise InputError(f"{folder} is of {task.subject}, and --language is for recordings.", "leave it out")
    check_state_option(bundle, state)
    task.takes.check_options(item, task.subject)
    tools = task.tools()
    if not isinstance(tools, RunsFiles):
        raise task.misused()
    if draw and not tools.draws:
        raise InputError(f"{folder} is of {task.subject}, which gives nothing to draw on a photo.", "leave out --draw")

    loader = loader_for(bundle)
    place = loader.choose_place(on)
    open_session = functools.partial(Session, folder, on=place, power=power)
    options = RunOptions(data, output, graph, open_session, language, show_line, state, item, draw)
    return tools.run(loader, place, options)
