"""Fit Inlay's estimate of time on each Snapdragon to Qualcomm's measurements, and give its error on unseen models.

    python benchmarks/on_chip.py WORK TIMINGS.csv

The command replaces the fit that Inlay ships. TIMINGS.csv has the rows of the `perf.yaml` files of `qai-hub-models`.
The compiler's estimates are saved in WORK, which knows nothing of Inlay's code: after a change to the graphs, empty it.
For the page of figures, each model is estimated by a fit to all the others.
"""

import argparse
import csv
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import tomli_w
from scipy.optimize import nnls

from inlay.backends.qnn import speed_fit
from inlay.backends.qnn.spec import REFERENCE_SOC_MODEL, Hexagon
from inlay.backends.qnn.speed_fit import MEASURED_WINDOW, ChipFit, DecoderFit, Fit, GraphFit, GraphWork, ReferenceFit
from inlay.backends.registry import Target, built_in_targets
from inlay.backends.speeds import DecoderWork
from job import Cells, Job
from measured_graphs import FLOAT, NETWORKS, graph_work

# These are the layers, the hidden and MLP sizes, the query and key heads, the head size and the vocabulary.
DECODERS = {
    "qwen3_0_6b": (28, 1024, 3072, 16, 8, 128, 151936),
    "qwen3_1_7b": (28, 2048, 6144, 16, 8, 128, 151936),
    "qwen3_4b": (36, 2560, 9728, 32, 8, 128, 151936),
    "qwen3_8b": (36, 4096, 12288, 32, 8, 128, 151936),
    "llama_v3_1_8b_instruct": (32, 4096, 14336, 32, 8, 128, 128256),
    "llama_v3_2_1b_instruct": (16, 2048, 8192, 32, 8, 64, 128256),
    "llama_v3_2_3b_instruct": (28, 3072, 8192, 24, 8, 128, 128256),
    "smollm2_1_7b_it": (24, 2048, 8192, 32, 32, 64, 49152),
}
# A fit that had seen a model's twin would not be meeting a new one.
TWINS = {"qwen3_4b_instruct_2507": "qwen3_4b"}
# Chips before Hexagon v73 get other graphs. Of those, this one is built for; the others take the usual graphs.
OLDER_CHIP = "qcs6490"
USUAL_CHIP = "snapdragon-x-elite"
_COVERED = 0.9
# With fewer graphs, a chip is taken to be a fixed factor from the reference, and its spread cannot be measured.
_FEWEST_GRAPHS = 6
_Row = TypeVar("_Row")
_Fit = TypeVar("_Fit")


class Graph(NamedTuple):
    model: str
    component: str
    precision: str


class Pair(NamedTuple):
    """What a fit is given of a graph, which is its work or its time on another chip, and its measured milliseconds."""

    model: str
    given: GraphWork | float
    measured: float


class Steps(NamedTuple):
    model: str
    work: DecoderWork
    step_ms: float
    window_ms: float


class Measurements:
    def __init__(self, path: Path) -> None:
        times: defaultdict[tuple[int, Graph], list[float]] = defaultdict(list)
        self.decoders: defaultdict[int, list[Steps]] = defaultdict(list)
        with path.open(newline="", encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row["unit"] == "NPU"]
        for row in rows:
            soc_model = int(row["soc_model"])
            model = TWINS.get(row["model"], row["model"])
            if row["ms"]:
                times[soc_model, Graph(model, row["component"], row["precision"])].append(float(row["ms"]))
            elif model in DECODERS and (row["runtime"], row["precision"]) == ("geniex_qairt", "w4a16"):
                step_ms = 1000 / float(row["decode_tok_s"])
                window_ms = 1000 * MEASURED_WINDOW / float(row["prefill_tok_s"])
                self.decoders[soc_model].append(Steps(model, _work(model, int(row["context"])), step_ms, window_ms))
        # A graph's time is the median of the runtimes that it was measured in.
        self.graphs: defaultdict[int, dict[Graph, float]] = defaultdict(dict)
        for (soc_model, graph), measured in times.items():
            self.graphs[soc_model][graph] = statistics.median(measured)

    def against_the_reference(self, soc_model: int, *, in_fp16: bool) -> list[Pair]:
        on_reference = self.graphs[REFERENCE_SOC_MODEL]
        pairs = []
        for graph, measured in self.graphs[soc_model].items():
            if graph in on_reference and (graph.precision == FLOAT) == in_fp16:
                pairs.append(Pair(graph.model, on_reference[graph], measured))
        return pairs


def _work(model: str, context: int) -> DecoderWork:
    """Qualcomm's models have layers of 4 bits, and a head and a cache of 8."""
    layers, hidden, inner, heads, kv_heads, head_size, vocabulary = DECODERS[model]
    layer_weights = layers * hidden * (2 * head_size * (heads + kv_heads) + 3 * inner)
    return DecoderWork(
        context_length=context,
        prefill_length=MEASURED_WINDOW,
        weight_bytes=layer_weights // 2 + vocabulary * hidden,
        cache_bytes=2 * layers * kv_heads * head_size * context,
        layer_weights=layer_weights,
        scores=layers * heads * context,
    )


def inlays_estimates(work: Path, measurements: Measurements, target: Hexagon) -> dict[Graph, GraphWork]:
    estimates = {}
    for graph in measurements.graphs[target.soc_model]:
        if graph.model in NETWORKS and graph.precision in NETWORKS[graph.model].precisions:
            by_graph = graph_work(work, graph.model, graph.precision, target.name)
            estimates[graph] = by_graph.get(graph.component) or by_graph[graph.model]
    return estimates


def _least_relative_squares(features: Sequence[Sequence[float]], wanted: Sequence[float], whole: Sequence[float]):
    """Coefficients that are not negative. Each row's error counts as a share of its `whole` time."""
    weights = 1 / np.array(whole)
    coefficients, _ = nnls(np.array(features) * weights[:, None], np.array(wanted) * weights)
    return [_rounded(coefficient) for coefficient in coefficients]


def fit_reference(pairs: Sequence[Pair]) -> ReferenceFit:
    measured = [pair.measured for pair in pairs]
    features = [(1, pair.given.estimated_ms, pair.given.edge_bytes / 1e9) for pair in pairs]
    fixed_ms, factor, of_edges = _least_relative_squares(features, measured, measured)
    return ReferenceFit(fixed_ms=fixed_ms, factor=factor, ms_a_gb_of_edges=of_edges, spread=1)


def fit_graphs(pairs: Sequence[Pair]) -> GraphFit:
    given = np.log([pair.given for pair in pairs])
    measured = np.log([pair.measured for pair in pairs])
    power = 1.0
    if len(pairs) >= _FEWEST_GRAPHS:
        power = np.polyfit(given, measured, 1)[0]
    return GraphFit(scale=_rounded(math.exp(np.mean(measured - power * given))), power=_rounded(power), spread=1)


def fit_decoder(rows: Sequence[Steps]) -> DecoderFit:
    steps = [row.step_ms for row in rows]
    reading = [(1, row.work.weight_bytes / 1e9, row.work.cache_bytes / 1e9) for row in rows]
    of_a_step = _least_relative_squares(reading, steps, steps)
    windows = np.array([row.window_ms for row in rows])
    arithmetic = [(1, row.work.layer_weights / 1e9, row.work.scores / 1e9) for row in rows]
    of_a_window = _least_relative_squares(arithmetic, windows - np.array(reading) @ of_a_step, windows)
    names = [name for name in DecoderFit.model_fields if name != "spread"]
    return DecoderFit(**dict(zip(names, [*of_a_step, *of_a_window], strict=True)), spread=1)


def each_unseen(rows: Sequence[_Row], fit: Callable[[Sequence[_Row]], _Fit]) -> list[tuple[_Row, _Fit]]:
    """Each row, with a fit to the rows of all the other models."""
    return [(row, fit([other for other in rows if other.model != row.model])) for row in rows]


def _factor(estimate: float, measured: float) -> float:
    return max(estimate / measured, measured / estimate)


def _spread(factors: Iterable[float]) -> float:
    return _rounded(np.quantile(list(factors), _COVERED))


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")


def _with_spread(pairs: Sequence[Pair], fit: Callable[[Sequence[Pair]], _Fit]) -> _Fit:
    factors = [_factor(unseen.milliseconds(pair.given), pair.measured) for pair, unseen in each_unseen(pairs, fit)]
    return fit(pairs).model_copy(update={"spread": _spread(factors)})


def decoder_factors(rows: Sequence[Steps]) -> tuple[list[float], list[float]]:
    """How far off each row's step is, and its window, by a fit that has not seen its model."""
    unseen = each_unseen(rows, fit_decoder)
    of_steps = [_factor(fit.step_milliseconds(row.work), row.step_ms) for row, fit in unseen]
    of_windows = [_factor(fit.window_milliseconds(row.work), row.window_ms) for row, fit in unseen]
    return of_steps, of_windows


def measured_chips(measurements: Measurements) -> list[Hexagon]:
    """Of the chips that have one number, the first stands for all."""
    chips: dict[int, Hexagon] = {}
    for chip in built_in_targets():
        if isinstance(chip, Hexagon) and chip.soc_model in measurements.graphs:
            chips.setdefault(chip.soc_model, chip)
    return list(chips.values())


def fit_chip(chip: Hexagon, measurements: Measurements, unmeasured_spread: float) -> ChipFit:
    fits: dict[str, GraphFit | DecoderFit] = {}
    for name, in_fp16 in (("integer", False), ("fp16", True)):
        pairs = measurements.against_the_reference(chip.soc_model, in_fp16=in_fp16)
        if len(pairs) >= _FEWEST_GRAPHS:
            fits[name] = _with_spread(pairs, fit_graphs)
        elif pairs:
            fits[name] = fit_graphs(pairs).model_copy(update={"spread": unmeasured_spread})
    rows = measurements.decoders[chip.soc_model]
    if rows:
        of_steps, of_windows = decoder_factors(rows)
        fits["decoder"] = fit_decoder(rows).model_copy(update={"spread": _spread([*of_steps, *of_windows])})
    return ChipFit(name=chip.name, soc_model=chip.soc_model, htp_arch=chip.htp_arch, vtcm_mb=chip.vtcm_mb, **fits)


def like_chip_spread(measurements: Measurements, fit: Fit) -> float:
    """How far off a measured chip would be if it took the figures of a like one."""
    factors = []
    for chip in measured_chips(measurements):
        others = tuple(other for other in fit.chips if other.soc_model != chip.soc_model)
        like = fit.model_copy(update={"chips": others}).of_chip(chip)
        if like is None:
            continue
        for pair in measurements.against_the_reference(chip.soc_model, in_fp16=False):
            factors.append(_factor(like.integer.milliseconds(pair.given), pair.measured))
    return _spread(factors)


def like_decoder_spread(measurements: Measurements, chips: Sequence[ChipFit]) -> float:
    """How far off a chip's decoders would be if they were the reference's, scaled as its other graphs are."""
    reference = fit_decoder(measurements.decoders[REFERENCE_SOC_MODEL])
    factors = []
    for chip in chips:
        if chip.soc_model == REFERENCE_SOC_MODEL:
            continue
        for row in measurements.decoders[chip.soc_model]:
            factors.append(_factor(chip.integer.scale * reference.step_milliseconds(row.work), row.step_ms))
            factors.append(_factor(chip.integer.scale * reference.window_milliseconds(row.work), row.window_ms))
    return _spread(factors)


def fit_all(measurements: Measurements, reference_pairs: Sequence[Pair]) -> Fit:
    reference = _with_spread(reference_pairs, fit_reference)
    chips = tuple(fit_chip(chip, measurements, reference.spread) for chip in measured_chips(measurements))
    fit = Fit(
        reference=reference,
        like_chip_spread=1,
        like_decoder_spread=like_decoder_spread(measurements, chips),
        chips=chips,
    )
    return fit.model_copy(update={"like_chip_spread": like_chip_spread(measurements, fit)})


def network_factors(
    chip: Hexagon, measurements: Measurements, estimates: dict[Graph, GraphWork], reference_pairs: Sequence[Pair]
) -> dict[Graph, float]:
    """How far off each of Inlay's graphs is on the chip, where neither step of the fit has seen its model."""
    factors = {}
    for graph, measured in measurements.graphs[chip.soc_model].items():
        pairs = measurements.against_the_reference(chip.soc_model, in_fp16=graph.precision == FLOAT)
        others = [pair for pair in pairs if pair.model != graph.model]
        if graph not in estimates or not others:
            continue
        reference = fit_reference([pair for pair in reference_pairs if pair.model != graph.model])
        estimate = fit_graphs(others).milliseconds(reference.milliseconds(estimates[graph]))
        factors[graph] = _factor(estimate, measured)
    return factors


def _estimates(work: Path, measurements: Measurements) -> tuple[dict[Graph, GraphWork], list[Pair]]:
    """Inlay's graphs for the usual chip, and each beside its time on the chip that the compiler simulates."""
    usual = inlays_estimates(work, measurements, Target.load(USUAL_CHIP))
    on_reference = measurements.graphs[REFERENCE_SOC_MODEL]
    return usual, [Pair(graph.model, estimate, on_reference[graph]) for graph, estimate in usual.items()]


def figures(job: Job) -> list[Cells]:
    measurements = Measurements(job.data / "devices/timings.csv")
    with tempfile.TemporaryDirectory(dir=job.work) as scratch:
        usual, reference_pairs = _estimates(Path(scratch), measurements)
        older = inlays_estimates(Path(scratch), measurements, Target.load(OLDER_CHIP))
    rows = []
    for chip in measured_chips(measurements):
        if chip.name not in job.settings["chips"]:
            continue
        estimates = older if chip.name == OLDER_CHIP else usual
        factors = list(network_factors(chip, measurements, estimates, reference_pairs).values())
        cells = {
            "Chip": f"`{chip.name}`",
            "Graphs": str(len(factors)),
            "Within a factor of 1.5": str(sum(factor <= 1.5 for factor in factors)),
            "Of 2": str(sum(factor <= 2 for factor in factors)),
            "The worst factor": f"{max(factors):.2f}",
        }
        decoders = measurements.decoders[chip.soc_model]
        if decoders:
            of_steps, of_windows = decoder_factors(decoders)
            cells |= {"In decode": f"{max(of_steps):.2f}", "In prefill": f"{max(of_windows):.2f}"}
        rows.append(cells)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("timings", type=Path)
    arguments = parser.parse_args()
    measurements = Measurements(arguments.timings)
    _, reference_pairs = _estimates(arguments.work, measurements)
    fit = fit_all(measurements, reference_pairs)
    heading = "# benchmarks/on_chip.py writes this, from the times that Qualcomm publishes in qai-hub-models.\n\n"
    text = heading + tomli_w.dumps(fit.model_dump(exclude_none=True))
    Path(speed_fit.__file__).with_name(speed_fit.FIT_FILE).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
