"""From ONNX or TFLite models to a bundle for Hexagon."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from inlay import progress
from inlay.backends.qnn import provider
from inlay.bundle import layout
from inlay.bundle.manifest import Graph, Manifest, Network
from inlay.errors import VendorError
from inlay.graph.store import WeightStore
from inlay.graph.values import origin
from inlay.load.network import NetworkFile
from inlay.load.recipe import Recipe
from inlay.load.samples import Samples, made_up_sample
from inlay.pipeline.compile import compile_graphs
from inlay.pipeline.finish import Built
from inlay.pipeline.network import options
from inlay.pipeline.network.diagnose import MOST_ROUNDS, learn_refusals
from inlay.pipeline.network.htp_plans import HtpPlan, choose_precisions
from inlay.pipeline.network.plans import calibrate
from inlay.pipeline.network.sample_run import SampleCheck
from inlay.pipeline.network.start import describe, describe_graph, start
from inlay.pipeline.network.variants import Variant
from inlay.targets import Hexagon

DEFAULT_MIN_SQNR = 30.0


def build_network(files: Sequence[NetworkFile], recipe: Recipe, target: Hexagon, folder: Path) -> Built:
    provider.require_compiler("npu")
    started = start(files, recipe, target, folder)
    variants, samples, warnings = started.variants, started.samples, started.warnings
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
    built = _write_and_compile(plans, samples, started.manifest, folder)
    return replace(built, warnings=list(dict.fromkeys((*warnings, *built.warnings))), recipe=started.recipe)


def _rewritten(variant: Variant, recipe: Recipe, target: Hexagon, *, has_data: bool) -> HtpPlan:
    if has_data or variant.given:
        wishes = variant.wishes(options.wanted_precisions(recipe.precision))
    else:
        wishes = variant.wishes(options.precisions_without_data(recipe.precision, target))
    variant.rewrite(target, wishes)
    return HtpPlan(variant, target, wishes, recipe.cut.at)


def _describe(plans: Sequence[HtpPlan]) -> Network:
    graphs = []
    for plan in plans:
        variant, stages = plan.variant, plan.stages()
        numbers = range(len(stages)) if len(stages) > 1 else [None]
        files = [layout.stage_files(variant.name, n, on_npu=s.on_npu) for n, s in zip(numbers, stages, strict=True)]
        graphs.append(describe_graph(plan, files))
    return describe(plans, graphs, layout.NETWORK_BINARY)


def _write_and_compile(
    plans: Sequence[HtpPlan], samples: dict[str, Samples], manifest: Manifest, folder: Path
) -> Built:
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


def _write_stages(plans: Sequence[HtpPlan], network: Network, folder: Path) -> None:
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
