"""Where the estimated cycles go, and several bundles side by side."""

from collections import Counter

from inlay.report.network import PLACES, measured, shortened
from inlay.report.terminal import size, table
from inlay.results import LayerCost, LayersResult, SideBySide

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
        rows = [(shortened(each.name), each.op, each.cycles) for each in layers[:_LAYERS_SHOWN]]
        if rest := layers[_LAYERS_SHOWN:]:
            rows.append((f"{len(rest):,} more, which --json and --html have", "", sum(each.cycles for each in rest)))
        shown = [(name, op, f"{cycles:,}", f"{cycles / total:.1%}") for name, op, cycles in [*rows, ("all", "", total)]]
        operators = ", ".join(f"{op} {cycles / total:.0%}" for op, cycles in by_operator(layers)[:_OPERATORS_SHOWN])
        parts += [
            table([(f"layer of {graph}", "operator", "cycles", "share"), *shown]),
            table([("by operator", operators)]),
        ]
    return "\n\n".join([*parts, result.note])


def side_by_side_summary(result: SideBySide) -> str:
    rows = [
        (
            each.bundle,
            each.target,
            each.precision,
            size(each.device_bytes),
            "-" if each.cycles is None else f"{each.cycles:,}" + f" (as {each.stand_in})" * bool(each.stand_in),
            each.verdict,
            f"{measured(each.metric, each.value)}, on {PLACES[each.judged_on]}" if each.value is not None else "-",
        )
        for each in result.bundles
    ]
    heading = ("bundle", "target", "precision", "device files", "cycles", "verdict", "against float")
    return f"{table([heading, *rows])}\n\n{result.note}"
