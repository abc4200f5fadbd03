"""The manifest of a bundle whose portable files are written, and not yet compiled."""

from collections import Counter
from collections.abc import Iterable, Mapping

from inlay.bundle.manifest import (
    Changes,
    Manifest,
    StoredCandidate,
    StoredChip,
    StoredComponent,
    StoredFallback,
    StoredRepairCost,
    StoredTask,
)
from inlay.pipeline.recipes import recorded
from inlay.results import RepairCost
from inlay.targets.spec import Chip
from inlay.tasklib.program import Program, WrittenModel
from inlay.tasklib.task import Task
from inlay.version import __version__


def new_manifest(task: Task, program: Program, models: Mapping[str, WrittenModel], chip: Chip) -> Manifest:
    components: dict[str, StoredComponent] = {}
    precisions: list[str] = []
    for model in models.values():
        components.update(model.components)
        precisions += model.record.precision.split("+")
    return Manifest(
        tools={"inlay": __version__},
        source=program.sources[0],
        target=StoredChip(**chip.model_dump(mode="json")),
        backend="gpu" if program.recipe.backend == "gpu" else "npu",
        precision="+".join(dict.fromkeys(precisions)),
        calibration=program.calibration,
        recipe=recorded(program.recipe, program.sources),
        task=StoredTask(name=task.name, **program.settings),
        models={name: model.record for name, model in models.items()},
        components=components,
        changes=_added_up(model.changes for model in models.values()),
    )


def _added_up(changes_of_models: Iterable[Changes]) -> Changes:
    operators: Counter[str] = Counter()
    fallbacks: list[StoredFallback] = []
    rewrites: Counter[str] = Counter()
    costs: dict[str, RepairCost] = {}
    candidates: list[StoredCandidate] = []
    for changes in changes_of_models:
        candidates += changes.candidates
        operators.update(changes.operators)
        fallbacks += changes.fallbacks
        rewrites.update(changes.rewrites)
        for name, cost in changes.repair_costs.items():
            costs[name] = costs.get(name, RepairCost(0, 0)) + cost.to(RepairCost)
    return Changes(
        operators=operators,
        fallbacks=tuple(fallbacks),
        rewrites=rewrites,
        repair_costs={name: StoredRepairCost.of(cost) for name, cost in costs.items()},
        candidates=tuple(candidates),
    )
