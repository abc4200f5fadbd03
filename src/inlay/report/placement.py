"""Where a network's nodes run and why: the report of `check`, and the parts of it that `build` repeats."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from inlay.report.terminal import (
    Row,
    counted,
    duration,
    kibibytes,
    met_or_missed,
    paragraphs,
    printable,
    share,
    shortened,
    table,
)
from inlay.results import CheckResult, Comparison, GraphEstimate, NodeVerdict, Outlook, RepairCost

_EXAMPLES = 3


def check_summary(result: CheckResult) -> str:
    places = Counter(node.place for node in result.nodes)
    after = result.after_build
    head: list[Row] = [
        ("model", result.model),
        ("target", f"{result.target}, at precision {result.precision}"),
        ("nodes", f"{places['npu']:,} on the NPU, {places['cpu']:,} on the CPU, {places['folded']:,} folded away"),
        ("decided by", f"the {result.decided_by}; nothing was run"),
        *estimate_rows(after.estimate),
    ]
    states = [
        ("", "CPU nodes", "NPU partitions", "multiply-adds on the NPU"),
        ("as it is", f"{places['cpu']:,}", f"{result.partitions:,}", npu_share(result)),
        ("after build", f"{len(after.fallbacks):,}", f"{after.partitions:,}", npu_share(after)),
    ]
    parts = [
        table(head),
        *reasons(_nodes_on_the_cpu(result).values()),
        *repair_costs(after.repair_costs),
        table(states),
    ]
    if result.passed is not None:
        parts.append(f"--require-npu is {met_or_missed(result.passed)}")
    return paragraphs(parts)


def comparison_summary(result: Comparison) -> str:
    checks = result.targets
    rows: list[Row] = [("", *[check.target for check in checks])]
    columns = [_column(check) for check in checks]
    # The chip with the most figures gives their order.
    labels: dict[str, str] = {}
    for column in sorted(columns, key=len, reverse=True):
        labels.update(column)
    for label in labels:
        rows.append((label, *[column.get(label, "-") for column in columns]))
    rows += _compared_nodes(checks)

    parts = [table(rows), f"{printable(result.model)}; nothing was run. One --target alone gives each node's reason."]
    if result.passed is not None:
        parts.append(f"--require-npu is {met_or_missed(result.passed)}")
    return paragraphs(parts)


def _column(check: CheckResult) -> dict[str, str]:
    after = check.after_build
    column = {
        "decided by": check.decided_by,
        "CPU nodes as it is": f"{sum(node.place == 'cpu' for node in check.nodes):,}",
        "CPU nodes after build": f"{len(after.fallbacks):,}",
        "NPU partitions": f"{after.partitions:,}",
        "multiply-adds on the NPU": npu_share(after),
    }
    for name, text in figures(after.estimate).items():
        if name == "arena":  # Its text says whether it was measured.
            column[name] = text
        else:
            column[f"estimated {name}"] = text
    return column


def _compared_nodes(checks: Sequence[CheckResult]) -> list[Row]:
    """One row for all the nodes of an operator that fare alike, among those that any chip leaves on the CPU."""
    on_cpu_by_chip = [_nodes_on_the_cpu(check) for check in checks]
    operators = {}
    for on_cpu in on_cpu_by_chip:
        for name, node in on_cpu.items():
            operators[name] = node.op

    alike: dict[tuple[str, ...], list[str]] = {}
    for name, operator in operators.items():
        places = [_place(on_cpu.get(name)) for on_cpu in on_cpu_by_chip]
        alike.setdefault((operator, *places), []).append(name)

    rows: list[Row] = []
    for (operator, *places), names in alike.items():
        label = f"{operator} {shortened(names[0], 40)}"
        if len(names) > 1:
            label += f" and {len(names) - 1:,} more"
        rows.append((label, *places))
    return rows


def _place(node_on_cpu: NodeVerdict | None) -> str:
    if node_on_cpu is None:
        return "npu"
    if node_on_cpu.repair:
        return f"repaired ({node_on_cpu.repair})"
    return f"CPU [{node_on_cpu.rule}]"


def _nodes_on_the_cpu(check: CheckResult) -> dict[str, NodeVerdict]:
    """By name, those of the model as it is and those that stay there. The verdict after the build has the last word."""
    return {node.name: node for node in (*check.nodes, *check.after_build.fallbacks) if node.place == "cpu"}


def npu_share(state: CheckResult | Outlook) -> str:
    text = share(state.npu_share)
    if state.unsized_nodes:
        text += f" at most: the work of {counted(state.unsized_nodes, 'node')} on the CPU is unknown"
    return text


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(counts).most_common()) or "none"


def reasons(nodes: Iterable[NodeVerdict]) -> list[str]:
    """One paragraph for each group of nodes that have the same rule and the same way out."""
    groups: dict[tuple[str | None, bool], list[NodeVerdict]] = {}
    for node in nodes:
        groups.setdefault((node.rule, bool(node.repair)), []).append(node)
    # The nodes that stay on the CPU come first, and the larger group before the smaller.
    ordered = sorted(groups.values(), key=lambda group: (bool(group[0].repair), -len(group)))
    return [_reason(group) for group in ordered]


def _reason(group: Sequence[NodeVerdict]) -> str:
    first = group[0]
    lines = [f"{tally(Counter(node.op for node in group))}  [{first.rule}]"]
    for node in group[:_EXAMPLES]:
        lines.append(f"  {shortened(node.name)}: {node.reason}")
    if len(group) > _EXAMPLES:
        lines.append(f"  and {len(group) - _EXAMPLES:,} more")
    if first.repair:
        lines.append(f"  -> build repairs this ({statistics.mode(node.repair for node in group)})")
    else:
        lines.append(f"  -> stays on the CPU. What to do: {first.advice}")
    return "\n".join(map(printable, lines))


def repair_costs(costs: Mapping[str, RepairCost]) -> list[str]:
    """A table of the repairs that cost anything, if there are any."""
    rows = []
    for name, cost in costs.items():
        if cost.multiply_adds or cost.weights:
            rows.append((name, f"{cost.multiply_adds:+,}", f"{cost.weights:+,}"))
    if not rows:
        return []
    return [table([("repair", "multiply-adds", "weights"), *rows])]


def figures(estimate: GraphEstimate | None) -> dict[str, str]:
    """The figures that the estimate has, as text."""
    if estimate is None:
        return {}
    texts = {}
    if estimate.cycles is not None:
        texts["cycles"] = f"{estimate.cycles:,}"
        texts["time"] = duration(estimate.ms or 0)
    sizes = {"SRAM": estimate.sram_bytes, "flash": estimate.flash_bytes, "DRAM": estimate.dram_bytes}
    for name, count in sizes.items():
        if count:
            texts[name] = kibibytes(count)
    if estimate.arena_bytes:
        how = "measured" if estimate.arena_measured else "estimated"
        texts["arena"] = f"{kibibytes(estimate.arena_bytes)} ({how})"
    return texts


def estimate_rows(estimate: GraphEstimate | None) -> list[Row]:
    texts = figures(estimate)
    if not texts:
        return []
    return [("estimate", ", ".join(f"{name} {text}" for name, text in texts.items()))]
