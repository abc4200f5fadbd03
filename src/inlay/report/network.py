"""A network's results, as a person reads them."""

from collections.abc import Sequence

from inlay.graph.tensors import spelled
from inlay.report.placement import estimate_rows, figures, reasons, repair_costs, tally
from inlay.report.speed import speed_paragraphs, speed_rows
from inlay.report.terminal import (
    PLACES,
    Row,
    command,
    counted,
    decibels,
    measured,
    memory_row,
    met_or_missed,
    paragraphs,
    shortened,
    size,
    table,
    time_taken,
    verdict_row,
    within,
)
from inlay.results import BenchResult, BuildResult, OutputScore, PrecisionTried, RunResult, VerifyResult
from inlay.task_results import (
    Difference,
    GraphSummary,
    LabelledScore,
    NetworkBench,
    NetworkBuild,
    NetworkScores,
    SavedArrays,
    SpeechBench,
    SpeechScores,
    TaskScore,
)

LAYER_COLUMNS = ("output with its error only", "its own SQNR", "SQNR so far", "cause")
_DIFFERENCES_SHOWN = 3
_INPUTS_SHOWN = 6
_WORST_LAYERS = 8


def build_summary(details: NetworkBuild, result: BuildResult) -> str:
    sizes = result.bytes
    placement = details.placement
    rows: list[Row] = [("bundle", f"{result.output}, from {result.model} for the NPU of {result.target}")]
    if details.task:
        rows.append(_task_row(details.task))
    for graph in details.graphs:
        rows.append(("graph", f"{graph.name}: {_inputs(graph)}"))
    rows.append(("operators", tally(details.operators)))
    partitions = counted(placement.partitions or 0, "NPU partition")
    rows.append(("placement", f"{partitions}, {counted(placement.cpu_nodes, 'node')} on the CPU"))
    rows.append(("rewrites", tally(details.rewrites)))
    if details.calibration_samples:
        rows.append(("calibration", counted(details.calibration_samples, "sample")))
    else:
        rows.append(("calibration", "none"))

    if figures(details.estimate):
        rows += estimate_rows(details.estimate)
    else:
        rows.append(("device files", f"{size(sizes.device)}; {size(sizes.portable)} more are portable graphs"))
    if result.memory:
        rows.append(memory_row(result.memory))
    rows += speed_rows(result.on_chip)
    if not result.compiled:
        rows.append(("compiled", f"no; finish with {command('inlay', 'compile', result.output)}"))
    if sizes.saved_by_sharing:
        rows.append(("sharing", f"{size(sizes.saved_by_sharing)} saved"))

    rows += [
        ("time", time_taken(result.seconds)),
        verdict_row(result.verdict, result.verdict_reason),
        ("log", result.log),
        ("next", command("inlay", "verify", result.output, "--input", "SAMPLES")),
    ]
    parts = [*reasons(placement.fallbacks), *repair_costs(details.repair_costs)]
    if details.candidates:
        parts.append(_candidates(details.candidates))
    return paragraphs([*parts, table(rows)])


def _candidates(candidates: Sequence[PrecisionTried]) -> str:
    has_several_graphs = len({candidate.graph for candidate in candidates}) > 1
    rows: list[Row] = [("auto tried", "on the reference CPU", "loss", "estimated cycles", "")]
    for candidate in candidates:
        name = candidate.precision
        if has_several_graphs:
            name = f"{candidate.graph}: {name}"
        cycles = "-"
        if candidate.cycles is not None:
            cycles = f"{candidate.cycles:,}"
        remark = ""
        if candidate.chosen:
            remark = "chosen"
        elif not candidate.enough:
            remark = "not accurate enough"
        rows.append((name, measured(candidate.metric, candidate.value), f"{candidate.loss:.2g}", cycles, remark))
    return table(rows)


def _task_row(task: TaskScore) -> Row:
    return "task", f"{task.name}; {measured(task.metric, task.value)}"


def _inputs(graph: GraphSummary) -> str:
    inputs = [f"{name} {spelled(shape)}" for name, shape in graph.inputs.items()]
    text = ", ".join(inputs[:_INPUTS_SHOWN])
    if len(inputs) > _INPUTS_SHOWN:
        text += f", and {len(inputs) - _INPUTS_SHOWN:,} more"
    return text


def verify_summary(details: NetworkScores, result: VerifyResult) -> str:
    parts = [_what_ran(details, result), _outputs(details.outputs)]
    if details.differences:
        parts.append(_differences(details.differences))
    if details.layers:
        parts.append(_worst_layers(details))
    if result.passed is not None:
        parts.append(f"--min-sqnr {details.min_sqnr:g} is {met_or_missed(result.passed)}")
    parts.append(table([verdict_row(result.verdict, result.verdict_reason)]))
    return paragraphs(parts)


def speech_verify_summary(details: SpeechScores, result: VerifyResult) -> str:
    parts = [_what_ran(details, result)]
    if details.differences:
        parts.append(_differences(details.differences))
    parts.append(table([verdict_row(result.verdict, result.verdict_reason)]))
    return paragraphs(parts)


def _what_ran(details: NetworkScores | SpeechScores, result: VerifyResult) -> str:
    rows: list[Row] = [
        ("ran", result.ran),
        ("reference", result.reference),
        ("data", f"{counted(details.samples, 'sample')} of {details.data}"),
    ]
    if details.task:
        rows.append(_task_row(details.task))
    if isinstance(details, NetworkScores) and details.labelled:
        rows.append(("labels", against_labels(details.labelled)))
    return table(rows)


def against_labels(score: LabelledScore) -> str:
    photos = counted(score.photos, "photo")
    if score.value is None or score.float_value is None:
        return f"no {score.metric}, as the {photos} have nothing to find"
    return f"{score.metric} {score.value:.1%}, and in float {score.float_value:.1%}, over {photos}"


def _outputs(scores: Sequence[OutputScore]) -> str:
    has_several_graphs = len({score.graph for score in scores}) > 1
    rows = [("output", "SQNR", "worst sample", "cosine", "top-1")]
    for score in scores:
        name = score.name
        if has_several_graphs:
            name = f"{score.graph}: {score.name}"
        sqnr = decibels(score.sqnr_db)
        if score.part:
            sqnr += f" (its part {shortened(score.part, 40)})"
        worst_sample = f"{decibels(score.worst_sample_db)} (sample {score.worst_sample})"
        top1 = "-"
        if score.top1 is not None:
            top1 = f"{score.top1:.1%}"
        rows.append((name, sqnr, worst_sample, f"{score.cosine:.5f}", top1))
    return table(rows)


def _differences(differences: Sequence[Difference]) -> str:
    rows: list[Row] = [("differs most", "the bundle", "float")]
    for difference in differences[:_DIFFERENCES_SHOWN]:
        rows.append([shortened(text, 38) for text in (difference.input, difference.ours, difference.expected)])
    return table(rows)


def _worst_layers(details: NetworkScores) -> str:
    rows: list[Row] = [(f"error enters, on {PLACES[details.layers_ran_on]}", "operator", *LAYER_COLUMNS)]
    for layer in details.layers[:_WORST_LAYERS]:
        levels = decibels(layer.output_db), decibels(layer.own_db), decibels(layer.sqnr_db)
        rows.append((shortened(layer.name), layer.op, *levels, layer.cause))
    return table(rows)


def run_summary(details: SavedArrays, result: RunResult) -> str:
    arrays = ", ".join(f"{name} {spelled(shape)}" for name, shape in details.outputs.items())
    samples = f"{counted(details.samples, 'sample')} through {details.graph}{within(result.seconds)}"
    return table([("ran", result.ran), ("samples", samples), ("wrote", f"{details.output}: {arrays}")])


def bench_summary(details: NetworkBench, result: BenchResult) -> str:
    return paragraphs([*speed_paragraphs(result.on_chip), _estimates(details, result), *_memory_and_note(result)])


def speech_bench_summary(details: SpeechBench, result: BenchResult) -> str:
    parts = [*speed_paragraphs(result.on_chip), _estimates(details, result)]
    speech = details.speech
    if speech.real_time_factor:
        parts.append(
            f"The real-time factor is {speech.real_time_factor:.2g}, with the encoder run once for "
            f"{speech.seconds_a_window:.3g} s of speech, and the decoder {speech.tokens_a_second} times a second."
        )
    return paragraphs([*parts, *_memory_and_note(result)])


def _estimates(details: NetworkBench, result: BenchResult) -> str:
    by_graph = {}
    labels: dict[str, str] = {}
    for name, estimate in details.graphs.items():
        texts = {"cycles": "-", "time": "-"} | figures(estimate)
        if result.on_chip:
            # The simulation's own time is for another chip, and would contradict that above it.
            del texts["time"]
        if estimate.bytes_read and not estimate.flash_bytes:
            texts["bytes read"] = size(estimate.bytes_read)
        by_graph[name] = texts
        labels.update(texts)
    rows: list[Row] = [("estimate", *labels)]
    for name, texts in by_graph.items():
        rows.append((name, *[texts.get(label, "-") for label in labels]))
    return table(rows)


def _memory_and_note(result: BenchResult) -> list[str]:
    if result.memory is None:
        return [result.note]
    return [table([memory_row(result.memory)]), result.note]
