"""What every build of a network begins and ends with, whatever the chip."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from inlay import progress
from inlay.bundle.manifest import Graph, Manifest, Network, NetworkGraph, Origin
from inlay.bundle.staging import require_space
from inlay.errors import InputError
from inlay.graph.infer import is_known
from inlay.graph.values import origin
from inlay.load.images import Preprocessing
from inlay.load.network import NetworkFile
from inlay.load.recipe import Recipe
from inlay.load.samples import Samples
from inlay.pipeline.network import options
from inlay.pipeline.network.calibration import find_samples, read_through
from inlay.pipeline.network.plans import Plan
from inlay.pipeline.network.variants import Variant, open_variants
from inlay.results import Cost
from inlay.targets import Chip
from inlay.version import __version__


@dataclass(frozen=True)
class Started:
    variants: list[Variant]
    samples: dict[str, Samples]
    manifest: Manifest  # with no graphs yet
    recipe: Recipe  # with the defaults that were settled
    warnings: list[str]


def start(files: Sequence[NetworkFile], recipe: Recipe, target: Chip, folder: Path) -> Started:
    options.check_options(recipe, target)
    warnings: list[str] = []
    with progress.step("read the model"):
        variants = open_variants(files, recipe)
        for variant in variants:
            _refuse_unknown_operators(variant)
        samples = find_samples(variants, recipe, warnings)
        calibration = read_through(list(samples.values()))
    weights = {id(v.const_value): v.const_value for each in variants for v in each.original.graph.initializers.values()}
    require_space(folder, 2 * sum(tensor.size for tensor in weights.values() if tensor), Path(recipe.output or ""))
    manifest = Manifest.model_construct(
        tools={"inlay": __version__},
        source=Origin(name=files[0].name, revision=files[0].revision),
        target=target,
        backend="npu",
        precision="",
        calibration=calibration,
    )
    if any(each.preprocessing for each in samples.values()):
        recipe = recipe.overridden(images=(recipe.images or Preprocessing()).model_dump())
    return Started(variants, samples, manifest, recipe, warnings)


def _refuse_unknown_operators(variant: Variant) -> None:
    for node in ir.traversal.RecursiveGraphIterator(variant.model.graph):
        if not is_known(node):
            what = f'of the domain "{node.domain or "ai.onnx"}", which neither the NPU nor ONNX Runtime has'
            raise InputError(
                f'node "{origin(node)}" of {variant.file.path.name} is a {node.op_type} '
                f"{'in a form that Inlay cannot read' if variant.file.is_tflite else what}.",
                "export it with standard operators, or leave it out with [cut] in a --recipe",
            )


def describe_graph(plan: Plan, stages: Sequence[Graph | str]) -> NetworkGraph:
    variant = plan.variant
    source = Origin(name=variant.file.name, revision=variant.file.revision)
    return NetworkGraph(
        name=variant.name, source=source, inputs=variant.inputs, outputs=variant.outputs, stages=tuple(stages)
    )


def describe(plans: Sequence[Plan], graphs: Sequence[NetworkGraph], binary: str | None) -> Network:
    costs: dict[str, Cost] = {}
    for name, cost in (each for plan in plans for each in plan.variant.history.costs.items()):
        costs[name] = costs.get(name, Cost(0, 0)) + cost
    return Network(
        graphs=tuple(graphs),
        binary=binary,
        operators=Counter(precision for plan in plans for precision in plan.precisions().values()),
        fallbacks=tuple(dict.fromkeys(verdict for plan in plans for verdict in plan.fallbacks())),
        rewrites=sum((plan.variant.history.counts for plan in plans), Counter[str]()),
        repair_costs=costs,
    )
