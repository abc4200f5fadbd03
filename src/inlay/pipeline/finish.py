"""The last steps of every command that writes a bundle."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import tomli_w

from inlay import progress
from inlay.backends.registry import built_in_targets
from inlay.backends.toolchain import Compiled, Toolchain
from inlay.bundle import layout
from inlay.bundle.draft import Draft
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.files import PathLike
from inlay.results import BuildResult, NetworkBuildResult, SampleRun
from inlay.tasklib.tools import Sealed, TaskTools


def seal(
    draft: Draft,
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
        tools.write_config(draft, manifest, toolchain.provider(manifest), earlier, for_cpu=for_cpu)
        if manifest.recipe and layout.RECIPE not in edited:
            chip = toolchain.chip
            target = chip.name if chip in built_in_targets() else chip.model_dump(mode="json")
            text = tomli_w.dumps({"target": target, **manifest.recipe})
            draft.add(layout.RECIPE, "config").write_bytes(text.encode(errors="replace"))
        for name in edited:
            draft.mark_edited(name)
        return draft.seal(manifest)


def report(
    tools: TaskTools,
    toolchain: Toolchain,
    compiled: Compiled,
    output: PathLike,
    seconds: dict[str, float],
    warnings: Sequence[str] = (),
    reused_steps: int = 0,
    sample: SampleRun | None = None,
) -> BuildResult | NetworkBuildResult:
    """The result of `build` or `compile`, with the warnings and reused steps that came before the compiler's own."""
    bundle = Bundle(Path(output).expanduser(), compiled.manifest)
    memory, may_not_load = toolchain.device_memory(bundle, tools.cache_bytes(bundle))
    unique = list(dict.fromkeys((*warnings, *compiled.warnings, *may_not_load)))
    if not any(component.partitions for component in compiled.manifest.components.values()):
        unique.append("NOTHING RUNS ON THE NPU: every node stayed on the CPU.")
    reused_steps += compiled.reused_steps
    sealed = Sealed(compiled.manifest, os.fspath(output), seconds, unique, sample, reused_steps, memory)
    result: BuildResult | NetworkBuildResult = tools.build_result(sealed)
    return result
