"""The last steps of every command that writes a bundle."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import tomli_w

from inlay import progress
from inlay.backends.registry import built_in_targets, chip_of, toolchain_for
from inlay.backends.toolchain import Toolchain
from inlay.bundle import layout
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.bundle.pending import PendingBundle
from inlay.files import PathLike
from inlay.logs import vendor_log
from inlay.pipeline.speed import on_chip
from inlay.results import BuildResult, DeviceMemory, SampleRun, Sizes
from inlay.targets.spec import Chip
from inlay.tasklib.networks.reporting import network_build
from inlay.tasklib.registry import task_of
from inlay.tasklib.tools import DescribesBuilds, DescribesCosts, TaskTools, WritesConfig


def seal(
    pending: PendingBundle,
    manifest: Manifest,
    tools: TaskTools,
    toolchain: Toolchain,
    earlier: Path | None,
    *,
    for_cpu: bool = False,
    edited: Collection[str] = (),
) -> Manifest:
    """Write the config files, keeping the user's settings from the `earlier` folder, and then the manifest.

    The `edited` files are marked, as the manifest's new hashes would hide those edits from the next command.
    """
    with progress.step("write the bundle"):
        if isinstance(tools, WritesConfig):
            tools.write_config(pending, manifest, toolchain.provider(manifest), earlier, for_cpu=for_cpu)
        if manifest.recipe and layout.RECIPE not in edited:
            text = tomli_w.dumps({"target": _as_a_recipe_names(toolchain.chip), **manifest.recipe})
            pending.add(layout.RECIPE, "config").write_bytes(text.encode(errors="replace"))
        for name in edited:
            pending.mark_edited(name)
        return pending.seal(manifest)


def _as_a_recipe_names(chip: Chip) -> object:
    if chip in built_in_targets():
        return chip.name
    return chip.model_dump(mode="json")


def build_result(
    bundle: Bundle,
    output: PathLike,
    seconds: dict[str, float],
    *,
    warnings: Sequence[str],
    reused_steps: int,
    sample_run: SampleRun | None = None,
) -> BuildResult:
    """The result of `build` or `compile`. The user knows the bundle's folder as `output`."""
    manifest = bundle.manifest
    components = manifest.components.values()
    memory, may_not_load = device_memory(bundle)
    warnings = list(dict.fromkeys([*warnings, *may_not_load]))
    if not any(component.partitions for component in components):
        warnings.append("NOTHING RUNS ON THE NPU: every node stayed on the CPU.")

    tools = task_of(bundle).tools()
    if isinstance(tools, DescribesBuilds):
        details = tools.build_details(manifest, sample_run)
    else:
        details = network_build(manifest, sample_run)
    return BuildResult(
        output=os.fspath(output),
        model=", ".join(dict.fromkeys(component.source.name for component in components)),
        revision=manifest.source.revision,
        target=manifest.target.name,
        backend=manifest.backend,
        precision=manifest.precision,
        compiled=manifest.compiled is not None,
        bytes=_sizes(manifest),
        memory=memory,
        on_chip=on_chip(bundle, may_compile=False),
        seconds=seconds,
        reused_steps=reused_steps,
        log=str(vendor_log()),
        warnings=tuple(warnings),
        verdict=manifest.judgement.verdict,
        verdict_reason=manifest.judgement.reason,
        details=details,
    )


def device_memory(bundle: Bundle) -> tuple[DeviceMemory | None, list[str]]:
    """What the loaded bundle takes of the device's memory, and why it may not load."""
    tools = task_of(bundle).tools()
    state_bytes = 0
    if isinstance(tools, DescribesCosts):
        state_bytes = tools.state_bytes(bundle)
    return toolchain_for(chip_of(bundle)).device_memory(bundle, state_bytes)


def _sizes(manifest: Manifest) -> Sizes:
    device = manifest.size(*manifest.device_roles)
    portable = manifest.size("portable")
    if manifest.compiled is None:
        return Sizes(device, 0, portable, _saved_by_portable_graphs(manifest))
    binaries = sum(manifest.files[name].bytes for name in manifest.binaries)
    return Sizes(device, binaries, portable, manifest.compiled.bytes_saved_by_sharing)


def _saved_by_portable_graphs(manifest: Manifest) -> int:
    """Until there is a binary to ask, each graph beyond the first that reads a model's data file saves a copy of it."""
    copies = {}
    for stages in manifest.binaries.values():
        model = manifest.model_of_stage(stages[0])
        if model.shares_weights:
            copies[model.weights] = len(stages) - 1
    return sum(count * manifest.files[weights].bytes for weights, count in copies.items())
