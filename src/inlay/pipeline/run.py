"""`inlay run --input`: a file or folder of inputs, through the bundle's task."""

import functools
from pathlib import Path

from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.results import On
from inlay.runtime.session import Session
from inlay.tasks.registry import task_of
from inlay.tasks.tools import RunOptions


def run_input(folder: Path, data: Path, output: Path | None, on: On, graph: str | None, power: str) -> object:
    bundle = Bundle.open(folder)
    loader = loader_for(bundle)
    place = loader.choose_place(on)
    options = RunOptions(data, output, graph, functools.partial(Session, folder, on=place, power=power))
    return task_of(bundle).tools().run(loader, place, options)
