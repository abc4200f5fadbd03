"""From ONNX models to a bundle."""

from __future__ import annotations

import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from inlay import progress
from inlay.backends.qnn import provider
from inlay.bundle import layout
from inlay.bundle.manifest import Graph, Manifest, Network, NetworkGraph, Origin
from inlay.bundle.staging import require_space
from inlay.errors import InputError, VendorError
from inlay.graph.infer import is_known
from inlay.graph.store import WeightStore
from inlay.graph.values import origin
from inlay.load.images import Preprocessing
from inlay.load.network import NetworkFile
from inlay.load.recipe import Recipe
from inlay.load.samples import Samples, made_up_sample
from inlay.pipeline.compile import compile_graphs
from inlay.pipeline.finish import Built
from inlay.pipeline.network import options
from inlay.pipeline.network.calibration import find_samples, read_through
from inlay.pipeline.network.diagnose import MOST_ROUNDS, learn_refusals
from inlay.pipeline.network.plans import Plan, calibrate, choose_precisions
from inlay.pipeline.network.sample_run import SampleCheck
from inlay.pipeline.network.variants import Variant, open_variants
from inlay.targets import Target
from inlay.version import __version__

DEFAULT_MIN_SQNR = 30.0


def build_network(files: Sequence[NetworkFile], recipe: Recipe, target: Target, folder: Path) -> Built:
    options.check_options(recipe, target)
    provider.require_compiler("npu")
    warnings: list[str] = []
    with progress.step("read the model"):
        variants = open_variants(files, recipe)
        for variant in variants:
            _refuse_unknown_operators(variant)
        samples = find_samples(variants, recipe, warnings)
        calibration = read_through(list(samples.values()))
    weights = {id(v.const_value): v.const_value for each in variants for v in each.original.graph.initializers.values()}
    require_space(folder, 2 * sum(tensor.size for tensor in weights.values() if tensor), Path(recipe.output or ""))
    with progress.step("rewrite"):
        plans = [_rewritten(variant, recipe, target, has_data=bool(samples)) for variant in variants]
    if samples and any(plan.wishes.mentioned != {"fp16"} for plan in plans):
        calibrate(plans, samples)
    for plan in plans:
        plan.keep_given_encodings(has_data=bool(samples))
    if samples:
        warnings += choose_precisions(plans, samples, DEFAULT_MIN_SQNR if recipe.min_sqnr is None else recipe.min_sqnr)
    elif recipe.precision == "auto" and not all(variant.given for variant in variants):
        warnings.append(
            "With no --calibration data the model is fp16. With data it is quantized, and smaller and faster."
        )
    manifest = Manifest(
        tools={"inlay": __version__},
        source=Origin(name=files[0].name, revision=files[0].revision),
        target=target,
        backend="npu",
        precision="",
        calibration=calibration,
        network=_describe(plans),
    )
    built = _write_and_compile(plans, samples, manifest, folder)
    has_images = any(each.preprocessing for each in samples.values())
    settled = recipe.overridden(images=(recipe.images or Preprocessing()).model_dump()) if has_images else recipe
    return replace(built, warnings=list(dict.fromkeys((*warnings, *built.warnings))), recipe=settled)


def _refuse_unknown_operators(variant: Variant) -> None:
    for node in ir.traversal.RecursiveGraphIterator(variant.model.graph):
        if not is_known(node):
            raise InputError(
                f'node "{origin(node)}" of {variant.file.path.name} is a {node.op_type} of the domain '
                f'"{node.domain or "ai.onnx"}", which neither the NPU nor ONNX Runtime has.',
                "export it with standard operators, or leave it out with [cut] in a --recipe",
            )


def _rewritten(variant: Variant, recipe: Recipe, target: Target, *, has_data: bool) -> Plan:
    if has_data or variant.given:
        wishes = variant.wishes(options.wanted_precisions(recipe.precision))
    else:
        wishes = variant.wishes(options.precisions_without_data(recipe.precision, target))
    variant.rewrite(target, wishes)
    return Plan(variant, target, wishes, recipe.cut.at)


def _describe(plans: Sequence[Plan]) -> Network:
    graphs = []
    for plan in plans:
        variant, stages = plan.variant, plan.stages()
        numbers = range(len(stages)) if len(stages) > 1 else [None]
        files = [layout.stage_files(variant.name, n, on_npu=s.on_npu) for n, s in zip(numbers, stages, strict=True)]
        source = Origin(name=variant.file.name, revision=variant.file.revision)
        graphs.append(
            NetworkGraph(
                name=variant.name, source=source, inputs=variant.inputs, outputs=variant.outputs, stages=tuple(files)
            )
        )
    return Network(
        graphs=tuple(graphs),
        binary=layout.NETWORK_BINARY,
        operators=Counter(precision for plan in plans for precision in plan.precisions().values()),
        fallbacks=tuple(dict.fromkeys(verdict for plan in plans for verdict in plan.fallbacks())),
        rewrites=sum((plan.variant.history.counts for plan in plans), Counter[str]()),
    )


def _write_and_compile(plans: Sequence[Plan], samples: dict[str, Samples], manifest: Manifest, folder: Path) -> Built:
    """The compiler has the last word: a node that it refuses is placed again, and the bundle is written anew."""
    warnings: list[str] = []
    while True:
        network = _describe(plans)
        precision = "+".join(sorted(network.operators, key=len)) or "float"
        manifest = manifest.model_copy(update={"held_network": network, "precision": precision})
        with progress.step("quantize and write"):
            _write_stages(plans, network, folder)
        with tempfile.TemporaryDirectory(prefix="inlay-") as scratch:
            with progress.step("run the reference"):
                check = SampleCheck(folder, Path(scratch))
                for plan, graph in zip(plans, network.graphs, strict=True):
                    check.add(plan, graph, samples.get(graph.name) or made_up_sample(graph.inputs))
            try:
                manifest = compile_graphs(folder, manifest, check.trials)
            except VendorError:
                refused = (
                    [] if len(warnings) == MOST_ROUNDS else [node for each in plans for node in learn_refusals(each)]
                )
                if not refused:
                    raise
                names = ", ".join(list(dict.fromkeys(f'"{origin(node)}" ({node.op_type})' for node in refused))[:5])
                warnings.append(f"The compiler refused {names} as first planned, so it has another precision or place.")
                shutil.rmtree(folder)
                folder.mkdir()
                continue
            sample, findings = check.result()
        if not network.npu_stages:
            warnings.append("NOTHING RUNS ON THE NPU: every node stayed on the CPU.")
        return Built(manifest, warnings + findings, sample)


def _write_stages(plans: Sequence[Plan], network: Network, folder: Path) -> None:
    stores: dict[str, WeightStore] = {}
    for plan, graph in zip(plans, network.graphs, strict=True):
        for stage, files in zip(plan.stages(), graph.stages, strict=True):
            file, data = (
                (files.portable, layout.PORTABLE_DATA) if isinstance(files, Graph) else (files, layout.CPU_DATA)
            )
            model = plan.quantized(stage.nodes, Path(file).stem)
            if data not in stores:
                stores[data] = WeightStore(folder / data)
            stores[data].take_weights(model.graph)
            ir.save(model, folder / file)
