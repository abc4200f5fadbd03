"""An ONNX or TFLite model's results, as a person reads them."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from inlay.graph.tensors import spelled
from inlay.report.terminal import (
    command,
    duration,
    kibibytes,
    memory_paragraphs,
    memory_rows,
    printable,
    size,
    table,
    time_taken,
    verdict_row,
    within,
)
from inlay.results import (
    CheckResult,
    Comparison,
    GraphEstimate,
    GraphSummary,
    NetworkBenchResult,
    NetworkBuildResult,
    NetworkRunResult,
    NetworkVerifyResult,
    NodeVerdict,
    Outlook,
    OutputScore,
    RepairCost,
    TaskScore,
)

_EXAMPLES = 3
_INPUTS_SHOWN = 6
_WORST_LAYERS = 8
PLACES = {"device": "the device", "emulator": "the vendor's emulator", "cpu": "the reference CPU"}
LAYER_COLUMNS = ("output with its error only", "its own SQNR", "SQNR so far", "cause")


def decibels(level: float | None) -> str:
    return "-" if level is None else f"{level:.1f} dB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(fraction: float) -> str:
    """The fraction as a percentage, which is 100% only if it is exactly that."""
    return "100%" if fraction == 1 else f"{min(fraction, 0.999):.1%}"


def measured(metric: str | None, value: float | None) -> str:
    return f"{metric} {'not measured' if value is None else f'{value:.4g}'}"


def _task_rows(task: TaskScore | None) -> list[tuple[str, str]]:
    return [("task", f"{task.name}; {measured(task.metric, task.value)}")] if task else []


def npu_share(state: CheckResult | Outlook) -> str:
    unknown = f" at most: the work of {counted(state.unsized_nodes, 'node')} on the CPU is unknown"
    return share(state.npu_share) + unknown * bool(state.unsized_nodes)


def shortened(name: str, length: int = 80) -> str:
    """For a table, as TensorFlow names a fused operator after all its parts. `--json` has the whole name."""
    return name if len(name) <= length else f"{name[: length - 3]}..."


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(counts).most_common()) or "none"


def _reasons(verdicts: Iterable[NodeVerdict]) -> list[str]:
    """One paragraph for each group of nodes that have the same rule and the same way out."""
    groups: dict[tuple[str | None, bool], list[NodeVerdict]] = {}
    for verdict in verdicts:
        groups.setdefault((verdict.rule, bool(verdict.repair)), []).append(verdict)
    paragraphs = []
    for (rule, is_repaired), members in sorted(groups.items(), key=lambda item: (item[0][1], -len(item[1]))):
        lines = [f"{_tally(Counter(each.op for each in members))}  [{rule}]"]
        lines += [f"  {shortened(each.name)}: {each.reason}" for each in members[:_EXAMPLES]]
        lines += [f"  and {len(members) - _EXAMPLES:,} more"] * (len(members) > _EXAMPLES)
        repair = statistics.mode(each.repair for each in members)
        lines.append(
            f"  -> build repairs this ({repair})"
            if is_repaired
            else f"  -> stays on the CPU. What to do: {members[0].advice}"
        )
        paragraphs.append("\n".join(map(printable, lines)))
    return paragraphs


def _repair_costs(costs: Mapping[str, RepairCost]) -> list[str]:
    rows = [
        (name, f"{cost.multiply_adds:+,}", f"{cost.weights:+,}")
        for name, cost in costs.items()
        if cost != RepairCost(0, 0)
    ]
    return [table([("repair", "multiply-adds", "weights"), *rows])] if rows else []


def _figures(estimate: GraphEstimate | None) -> dict[str, str]:
    """The figures that the estimate has, as text."""
    if estimate is None:
        return {}
    sizes = {"SRAM": estimate.sram_bytes, "flash": estimate.flash_bytes, "DRAM": estimate.dram_bytes}
    timed = {} if estimate.cycles is None else {"cycles": f"{estimate.cycles:,}", "time": duration(estimate.ms or 0)}
    figures = timed | {name: kibibytes(count) for name, count in sizes.items() if count}
    if estimate.arena_bytes:
        figures["arena"] = (
            f"{kibibytes(estimate.arena_bytes)} ({'measured' if estimate.arena_measured else 'estimated'})"
        )
    return figures


def _estimate_rows(estimate: GraphEstimate | None) -> list[tuple[str, str]]:
    return [("estimate", ", ".join(map(" ".join, _figures(estimate).items())))] if _figures(estimate) else []


def comparison_summary(result: Comparison) -> str:
    def place(check: CheckResult, name: str) -> str:
        node = on_cpu[check.target].get(name)
        return "npu" if node is None else f"repaired ({node.repair})" if node.repair else f"CPU [{node.rule}]"

    checks = result.targets
    on_cpu = {
        each.target: {node.name: node for node in (*each.nodes, *each.after_build.fallbacks) if node.place == "cpu"}
        for each in checks
    }
    columns = [
        {
            "decided by": each.decided_by,
            "CPU nodes as it is": f"{sum(node.place == 'cpu' for node in each.nodes):,}",
            "CPU nodes after build": f"{len(each.after_build.fallbacks):,}",
            "NPU partitions": f"{each.after_build.partitions:,}",
            "multiply-adds on the NPU": npu_share(each.after_build),
            **{
                name if name == "arena" else f"estimated {name}": text
                for name, text in _figures(each.after_build.estimate).items()
            },
        }
        for each in checks
    ]
    labels = dict.fromkeys(label for column in sorted(columns, key=len, reverse=True) for label in column)
    rows = [(label, *(column.get(label, "-") for column in columns)) for label in labels]
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, op in {node.name: node.op for nodes in on_cpu.values() for node in nodes.values()}.items():
        alike.setdefault((op, *(place(each, name) for each in checks)), []).append(name)
    for (op, *places), names in alike.items():
        rows.append((f"{op} {shortened(names[0], 40)}" + f" and {len(names) - 1:,} more" * (len(names) > 1), *places))
    verdict = [] if result.passed is None else [f"--require-npu is {'met' if result.passed else 'MISSED'}"]
    note = f"{printable(result.model)}; nothing was run. One --target alone gives each node's reason."
    return "\n\n".join([table([("", *(each.target for each in checks)), *rows]), note, *verdict])


def check_summary(result: CheckResult) -> str:
    places = Counter(node.place for node in result.nodes)
    after = result.after_build
    head = table(
        [
            ("model", result.model),
            ("target", f"{result.target}, at precision {result.precision}"),
            ("nodes", f"{places['npu']:,} on the NPU, {places['cpu']:,} on the CPU, {places['folded']:,} folded away"),
            ("decided by", f"the {result.decided_by}; nothing was run"),
            *_estimate_rows(after.estimate),
        ]
    )
    states = table(
        [
            ("", "CPU nodes", "NPU partitions", "multiply-adds on the NPU"),
            ("as it is", f"{places['cpu']:,}", f"{result.partitions:,}", npu_share(result)),
            ("after build", f"{len(after.fallbacks):,}", f"{after.partitions:,}", npu_share(after)),
        ]
    )
    on_cpu = {node.name: node for node in result.nodes if node.place == "cpu"}
    reasons = _reasons((on_cpu | {node.name: node for node in after.fallbacks}).values())
    verdict = [] if result.passed is None else [f"--require-npu is {'met' if result.passed else 'MISSED'}"]
    return "\n\n".join([head, *reasons, *_repair_costs(after.repair_costs), states, *verdict])


def _outputs(scores: Sequence[OutputScore]) -> str:
    several = len({score.graph for score in scores}) > 1
    rows = [
        (
            f"{score.graph}: {score.name}" if several else score.name,
            f"{score.sqnr_db:.1f} dB" + (f" (its part {shortened(score.part, 40)})" if score.part else ""),
            f"{score.worst_sample_db:.1f} dB (sample {score.worst_sample})",
            f"{score.cosine:.5f}",
            "-" if score.top1 is None else f"{score.top1:.1%}",
        )
        for score in scores
    ]
    return table([("output", "SQNR", "worst sample", "cosine", "top-1"), *rows])


def _inputs(graph: GraphSummary) -> str:
    inputs = [f"{name} {spelled(shape)}" for name, shape in graph.inputs.items()]
    more = len(inputs) - _INPUTS_SHOWN
    return ", ".join(inputs[:_INPUTS_SHOWN]) + f", and {more:,} more" * (more > 0)


def build_summary(result: NetworkBuildResult) -> str:
    sizes = result.bytes
    placement = result.placement
    files = f"{size(sizes.device)}; {size(sizes.portable)} more are portable graphs"
    rows = [
        ("bundle", f"{result.output}, from {result.model} for the NPU of {result.target}"),
        *_task_rows(result.task),
        *(("graph", f"{graph.name}: {_inputs(graph)}") for graph in result.graphs),
        ("operators", _tally({str(name): count for name, count in result.operators.items()})),
        (
            "placement",
            f"{counted(placement.partitions or 0, 'NPU partition')}, {counted(placement.cpu_nodes, 'node')} on the CPU",
        ),
        ("rewrites", _tally(result.rewrites)),
        ("calibration", counted(result.calibration_samples, "sample") if result.calibration_samples else "none"),
        *(_estimate_rows(result.estimate) or [("device files", files)]),
        *memory_rows(result.memory),
        *([] if result.compiled else [("compiled", f"no; finish with {command('inlay', 'compile', result.output)}")]),
        *([("sharing", f"{size(sizes.saved_by_sharing)} saved")] if sizes.saved_by_sharing else []),
        ("time", time_taken(result.seconds)),
        verdict_row(result.verdict, result.verdict_reason),
        ("log", result.log),
        ("next", command("inlay", "verify", result.output, "--input", "SAMPLES")),
    ]
    return "\n\n".join([*_reasons(placement.fallbacks), *_repair_costs(result.repair_costs), table(rows)])


def verify_summary(result: NetworkVerifyResult) -> str:
    rows = [
        ("ran", result.ran),
        ("reference", result.reference),
        ("data", f"{counted(result.samples, 'sample')} of {result.data}"),
        *_task_rows(result.task),
    ]
    parts = [table(rows), _outputs(result.outputs)] if result.outputs else [table(rows)]
    if result.differences:
        texts = ((each.input, each.ours, each.expected) for each in result.differences[:_EXAMPLES])
        furthest = [[shortened(text, 38) for text in row] for row in texts]
        parts.append(table([("differs most", "the bundle", "float"), *furthest]))
    if result.layers:
        worst = [
            (
                shortened(layer.name),
                layer.op,
                *map(decibels, (layer.output_db, layer.own_db, layer.sqnr_db)),
                layer.cause,
            )
            for layer in result.layers[:_WORST_LAYERS]
        ]
        parts.append(table([(f"error enters, on {PLACES[result.layers_ran_on]}", "operator", *LAYER_COLUMNS), *worst]))
    if result.passed is not None:
        parts.append(f"--min-sqnr {result.min_sqnr:g} is {'met' if result.passed else 'MISSED'}")
    return "\n\n".join([*parts, table([verdict_row(result.verdict, result.verdict_reason)])])


def run_summary(result: NetworkRunResult) -> str:
    arrays = ", ".join(f"{name} {spelled(shape)}" for name, shape in result.outputs.items())
    ran = f"{counted(result.samples, 'sample')} through {result.graph}{within(result.seconds)}"
    return table([("ran", result.ran), ("samples", ran), ("wrote", f"{result.output}: {arrays}")])


def bench_summary(result: NetworkBenchResult) -> str:
    columns = {
        name: {"cycles": "-", "time": "-"}
        | _figures(cost)
        | ({"bytes read": size(cost.bytes_read)} if cost.bytes_read and not cost.flash_bytes else {})
        for name, cost in result.graphs.items()
    }
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    rows = [(name, *(column.get(label, "-") for label in labels)) for name, column in columns.items()]
    parts = [table([("estimate", *labels), *rows]), *memory_paragraphs(result.memory), result.note]
    if (speech := result.speech) and speech.real_time_factor:
        parts.insert(
            1,
            f"The real-time factor is {speech.real_time_factor:.2g}, with the encoder run once for "
            f"{speech.seconds_a_window:.3g} s of speech, and the decoder {speech.tokens_a_second} times a second.",
        )
    return "\n\n".join(parts)
