"""From ONNX or TFLite models to a microcontroller's bundle."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from inlay import progress
from inlay.backends.litert_session import RunError
from inlay.backends.litert_trial import require_runnable
from inlay.bundle import layout
from inlay.bundle.manifest import Manifest, NetworkGraph
from inlay.graph.closeness import EXACT_DB
from inlay.load.network import NetworkFile
from inlay.load.recipe import Recipe
from inlay.load.samples import Samples, made_up_sample
from inlay.pipeline.finish import Built
from inlay.pipeline.micro import int8_file
from inlay.pipeline.micro.compile import compile_files, cpu_warnings, require_compiler
from inlay.pipeline.network.plans import Plan, calibrate
from inlay.pipeline.network.sample_run import POOR_DB, changed_by_rewriting, closing_samples, scored
from inlay.pipeline.network.start import describe, describe_graph, start
from inlay.results import OutputScore, SampleRun
from inlay.runtime.loading import open_int8_file
from inlay.runtime.network import LoadedGraph
from inlay.targets import EthosU, Micro
from inlay.tflite.flatbuffer import require_litert


def build_micro(files: Sequence[NetworkFile], recipe: Recipe, target: Micro, folder: Path) -> Built:
    require_litert()
    if isinstance(target, EthosU):
        require_compiler(target)
    started = start(files, recipe, target, folder)
    samples, warnings, plans = started.samples, started.warnings, []
    with progress.step("rewrite"):
        for variant in started.variants:
            variant.rewrite(target, wishes := variant.wishes(("w8a8",)))
            plans.append(Plan(variant, target, wishes, ()))
            plans[-1].decide()
            int8_file.refuse_unwritable(plans[-1])
    if samples:
        calibrate(plans, samples)
    graphs, scores = [], list[OutputScore]()
    data = {plan.variant.name: samples.get(plan.variant.name) or made_up_sample(plan.variant.inputs) for plan in plans}
    for plan in plans:
        stage = layout.tflite_files(plan.variant.name)
        with progress.step("quantize and write"):
            record = int8_file.write_int8_file(plan, int8_file.quantize(plan, target), folder / stage.portable)
        graphs.append(describe_graph(plan, [stage]).model_copy(update={"tflite": record}))
        warnings += int8_file.requantized(plan)
        with progress.step("run the reference"):
            try:
                scores += _run_samples(plan, graphs[-1], data[plan.variant.name], folder, warnings)
            except RunError as error:
                if samples:
                    raise
                warnings.append(f"Nothing was proved, as a made-up sample does not suit the model. {error.cause}")
    operators = {"w8a8": sum(len(graph.int8.origins) for graph in graphs)}
    network = describe(plans, graphs, None).model_copy(update={"operators": operators})
    manifest = started.manifest.model_copy(update={"held_network": network, "precision": "w8a8"})
    manifest = compile_files(folder, manifest, target)
    sources = ", ".join(dict.fromkeys(each.name for each in data.values()))
    sample = SampleRun("cpu", sources, tuple(scores), tuple(scores), agrees=None) if scores else None
    return Built(
        manifest, list(dict.fromkeys((*warnings, *placement_warnings(manifest)))), sample, recipe=started.recipe
    )


def placement_warnings(manifest: Manifest) -> list[str]:
    records = [graph.int8 for graph in manifest.network.graphs]
    warnings = [each for record in records for each in cpu_warnings(len(record.fallbacks), record.estimate)]
    if not any(record.partitions for record in records):
        warnings.append("NOTHING RUNS ON THE NPU: every node stayed on the CPU.")
    if manifest.compiled is None:
        warnings.append(
            "NXP's converter is not installed, so the bundle is not compiled, and its placement follows published "
            "rules. Install eiq_neutron_sdk from NXP, and finish with `inlay compile`."
        )
    return warnings


def _run_samples(
    plan: Plan, graph: NetworkGraph, data: Samples, folder: Path, warnings: list[str]
) -> list[OutputScore]:
    variant, tensors = plan.variant, closing_samples(plan, data)
    original = list(map(variant.open_reference(), tensors))
    if variant.given:
        require_runnable(variant.file.path.name, (folder / graph.npu_stages[0].portable).read_bytes())
    loaded = LoadedGraph(graph, [open_int8_file(folder, graph)])
    ours = [loaded.run(dict(sample)) for sample in tensors]
    warnings += changed_by_rewriting(variant, tensors, original)
    scores = scored(graph.name, ours, original)
    for score in scores:
        if score.sqnr_db < POOR_DB:
            warnings.append(
                f'THE RESULT IS FAR FROM THE ORIGINAL: "{score.name}" of {graph.name} has only {score.sqnr_db:.1f} dB. '
                "`inlay verify` names the layers."
            )
        elif variant.given and variant.file.is_tflite and score.sqnr_db < EXACT_DB:
            warnings.append(
                f'"{score.name}" is {score.sqnr_db:.1f} dB from the quantized original, and not bit for bit.'
            )
    return scores
