"""Where the estimated cycles go, measured times, and several bundles side by side."""

from collections import Counter

from inlay.report.terminal import PLACES, measured, memory_row, paragraphs, shortened, size, table
from inlay.results import LayerCost, LayersResult, MeasuredResult, SideBySide, Timing

_LAYERS_SHOWN = 15
_OPERATORS_SHOWN = 6


def by_graph(result: LayersResult) -> dict[str, list[LayerCost]]:
    graphs: dict[str, list[LayerCost]] = {}
    for layer in result.layers:
        graphs.setdefault(layer.graph, []).append(layer)
    return graphs


def by_operator(layers: list[LayerCost]) -> list[tuple[str, int]]:
    cycles: Counter[str] = Counter()
    for layer in layers:
        cycles[layer.op] += layer.cycles
    return cycles.most_common()


def layers_summary(result: LayersResult) -> str:
    parts = []
    for graph, layers in by_graph(result).items():
        total = sum(layer.cycles for layer in layers) or 1
        rows = [(f"layer of {graph}", "operator", "cycles", "share")]
        for layer in layers[:_LAYERS_SHOWN]:
            rows.append(_cycles_row(shortened(layer.name), layer.op, layer.cycles, total))
        rest = layers[_LAYERS_SHOWN:]
        if rest:
            label = f"{len(rest):,} more, which --json and --html have"
            rows.append(_cycles_row(label, "", sum(layer.cycles for layer in rest), total))
        rows.append(_cycles_row("all", "", total, total))
        parts.append(table(rows))

        operators = ", ".join(f"{op} {cycles / total:.0%}" for op, cycles in by_operator(layers)[:_OPERATORS_SHOWN])
        parts.append(table([("by operator", operators)]))
    return paragraphs([*parts, result.note])


def _cycles_row(name: str, operator: str, cycles: int, total: int) -> tuple[str, str, str, str]:
    return name, operator, f"{cycles:,}", f"{cycles / total:.1%}"


def side_by_side_summary(result: SideBySide) -> str:
    rows = [("bundle", "target", "precision", "device files", "cycles", "verdict", "against float")]
    for bundle in result.bundles:
        cycles = "-"
        if bundle.cycles is not None:
            cycles = f"{bundle.cycles:,}"
            if bundle.stand_in:
                cycles += f" (as {bundle.stand_in})"
        accuracy = "-"
        if bundle.value is not None:
            accuracy = f"{measured(bundle.metric, bundle.value)}, on {PLACES[bundle.judged_on]}"
        files = size(bundle.device_bytes)
        rows.append((bundle.bundle, bundle.target, bundle.precision, files, cycles, bundle.verdict, accuracy))
    return paragraphs([table(rows), result.note])


def measured_summary(result: MeasuredResult) -> str:
    by_timing = [_measured_figures(timing) for timing in result.timings]
    rows = [list(by_timing[0])]
    for figures in by_timing:
        rows.append(list(figures.values()))
    parts = [table(rows)]
    if result.memory:
        parts.append(table([memory_row(result.memory)]))
    parts.append(f"Ran {result.ran}. {result.note}")
    return paragraphs(parts)


def _measured_figures(timing: Timing) -> dict[str, str]:
    """Those that the timing has, by heading."""
    figures = {"power": timing.power}
    if timing.graph is not None:
        figures["graph"] = timing.graph
    if timing.first_token_ms is not None:
        figures["first token"] = f"{timing.first_token_ms:,.1f} ms"
    if timing.tokens_per_second is not None:
        figures["tokens/s"] = f"{timing.tokens_per_second:,.1f}"
    for percentile, ms in vars(timing.latency_ms).items():
        figures[percentile] = f"{ms:,.3f} ms"
    return figures
