"""A bundle's estimated speed on its chip, as `build`, `compile` and `bench` give it."""

from dataclasses import replace

from inlay.backends.registry import chip_of, toolchain_for
from inlay.bundle.folder import Bundle
from inlay.results import OnChip
from inlay.tasklib.registry import task_of
from inlay.tasklib.tools import DescribesSteps


def on_chip(bundle: Bundle, *, may_compile: bool) -> OnChip | None:
    """That of the first graph or the longest context, with the others inside it."""
    speeds = toolchain_for(chip_of(bundle)).speeds(bundle.manifest)
    if speeds is None:
        return None
    tools = task_of(bundle).tools()
    found = []
    if isinstance(tools, DescribesSteps):
        found += [speeds.of_decoder(work) for work in tools.decoder_work(bundle)]
    found += speeds.of_graphs(bundle, may_compile=may_compile)
    if not found:
        return None
    return replace(found[0], others=tuple(found[1:]))
