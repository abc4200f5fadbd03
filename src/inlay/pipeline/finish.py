"""The manifest of a new bundle, and the last steps of every command that writes one."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import tomli_w

from inlay import progress
from inlay.backends.registry import built_in_targets
from inlay.backends.toolchain import Compiled, Toolchain, Written
from inlay.bundle import layout
from inlay.bundle.draft import Draft
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Changes, Manifest, StoredChip, StoredFallback, StoredRepairCost, StoredTask
from inlay.files import PathLike
from inlay.pipeline.recipes import recorded
from inlay.place.plan import Plan
from inlay.program import Program
from inlay.results import BuildResult, NetworkBuildResult, RepairCost, SampleRun
from inlay.targets.spec import Chip
from inlay.tasklib.task import Task
from inlay.tasklib.tools import Sealed, TaskTools
from inlay.version import __version__


def first_manifest(
    task: Task, program: Program, plans: Sequence[Plan], written: Mapping[str, Written], chip: Chip
) -> Manifest:
    """The manifest of a bundle whose portable files are written, and not yet compiled."""
    operators: Counter[str] = Counter()
    for each in written.values():
        operators.update(each.operators)
    costs: dict[str, RepairCost] = {}
    for name, cost in (each for plan in plans for each in plan.history.costs.items()):
        costs[name] = costs.get(name, RepairCost(0, 0)) + cost
    layers = program.layers
    return Manifest(
        tools={"inlay": __version__},
        source=program.sources[0].changed(sha256=layers.source_sha256) if layers else program.sources[0],
        target=StoredChip(**chip.model_dump(mode="json")),
        backend="gpu" if program.recipe.backend == "gpu" else "npu",
        precision=layers.precision if layers else "+".join(sorted(operators, key=len)) or "float",
        bits_per_weight=layers.bits_per_weight if layers else None,
        calibration=program.calibration,
        recipe=recorded(program.recipe, program.sources),
        task=StoredTask(name=task.name, **program.settings),
        components={name: each.component for name, each in written.items()},
        shares_weights=layers is not None,
        changes=Changes(
            operators=operators,
            fallbacks=tuple(map(StoredFallback.of, dict.fromkeys(node for plan in plans for node in plan.fallbacks()))),
            rewrites=sum((plan.history.counts for plan in plans), Counter[str]()),
            repair_costs={name: StoredRepairCost.of(cost) for name, cost in costs.items()},
        ),
    )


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
