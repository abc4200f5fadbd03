"""Hold the rules to the real compiler's placement, and to the emulator's values."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.backends.qnn.compile import compiler_options
from inlay.backends.qnn.jobs import Trial
from inlay.backends.qnn.scheme import HtpScheme
from inlay.backends.qnn.trial import try_graphs
from inlay.errors import InputError
from inlay.graph.values import attributes, is_float
from inlay.graph.whole_numbers import whole_number_tensors
from inlay.place.verdicts import PrecisionRequests, decide_all
from inlay.quantize.calibrate import RangeObserver
from inlay.quantize.compare import CLOSE_DB, MARGIN_DB
from inlay.quantize.qdq import write_qdq
from inlay.rewrite.driver import History, fuse_and_repair
from inlay.rewrite.flat_edges import flatten_edges
from inlay.rewrite.normalize import normalize
from tests.support.instances import SAMPLES, run
from tests.support.vendors import rules_of


@dataclass
class Finding:
    verdict: str  # "right", "wrong", "refused" or "fails"
    detail: str = ""


def describe(model):
    def tensor(value):
        if value is None:
            return "-"
        if (
            value.const_value is not None
            and value.const_value.size <= 12
            and not (is_float(value) and value.const_value.size > 5)
        ):
            return str(np.round(value.const_value.numpy() + np.int64(0), 2).tolist()).replace(" ", "")
        kind = "" if is_float(value) else value.dtype.short_name()
        return f"{'const ' if value.const_value is not None else ''}{kind}{value.shape}"

    return " > ".join(
        f"{node.op_type}({', '.join([*map(tensor, node.inputs), *(f'{k}={v}' for k, v in attributes(node).items())])})"
        for node in model.graph
    )


def sqnr(ours, expected):
    """Of the worst output. For integers, the share that differs counts as noise."""
    ratios = []
    for mine, theirs in zip(ours, expected, strict=True):
        if theirs.dtype.kind == "f":
            signal, noise = np.square(theirs, dtype=float).sum(), np.square(mine.astype(float) - theirs).sum()
        else:
            signal, noise = theirs.size * 10.0, (mine != theirs).sum()
        ratios.append(10 * np.log10((signal + 1e-12) / (noise + 1e-24)))
    return float(np.nan_to_num(min(ratios), nan=-99))


def quantized(model, samples, precision, target):
    floats = {
        value.name for node in model.graph for value in (*node.inputs, *node.outputs) if value and is_float(value)
    }
    observer = RangeObserver(model.clone(), {}, floats)
    for index in range(SAMPLES):
        observer.run({name: np.asarray(array[index]) for name, array in samples.items()})
    copy = model.clone()
    precisions = {node.name: node.meta.get("precision", precision) for node in model.graph}
    write_qdq(copy, HtpScheme(target, precisions, observer.ranges, whole_numbers=whole_number_tensors(model.graph)))
    return copy


def repaired(model, precision, target):
    """The model as `build` leaves it, or None if some of it stays on the CPU."""
    model = normalize(model, {})
    rules = rules_of(target)
    requests = PrecisionRequests((precision,))
    flatten_edges(model.graph, rules.most_axes)
    fuse_and_repair(model.graph, rules, requests, History())
    decisions = decide_all(model.graph, rules, requests, {})
    for node, decision in decisions.items():
        node.meta["precision"] = decision.precisions and decision.precisions[0]
    return model if all(decision.precisions for decision in decisions.values()) else None


def ask_the_vendor(cases, target, folder):
    """`cases` are (model, samples, precision), and are compiled as they stand."""
    trials, lowered = [], []
    for index, (model, samples, precision) in enumerate(cases):
        lowered.append(quantized(model, samples, precision, target))
        ir.save(lowered[-1], folder / f"{index}.onnx")
        np.savez(folder / f"{index}.in.npz", *(samples[v.name].reshape(SAMPLES, *v.shape) for v in model.graph.inputs))
        trials.append(Trial(graph=f"{index}.onnx", inputs=f"{index}.in.npz", outputs=f"{index}.out.npz"))
    outcomes = try_graphs(trials, compiler_options("npu", target), folder)
    for (model, samples, _), graph, trial, outcome in zip(cases, lowered, trials, outcomes, strict=True):
        if outcome.error:
            yield Finding("fails", outcome.error)
        elif outcome.refused:
            yield Finding("refused", "; ".join(dict.fromkeys(filter(None, outcome.refused.values()))))
        else:
            expected = run(model, samples)
            with np.load(folder / trial.outputs) as stored:
                emulated = sqnr(list(stored.values()), expected)
            try:
                reference = sqnr(run(graph, samples), expected)
            except InputError:  # ONNX Runtime lacks some fp16 kernels.
                reference = np.inf
            wrong = emulated < min(reference - MARGIN_DB, CLOSE_DB)
            yield Finding("wrong" if wrong else "right", f"{emulated:.0f} dB, and {reference:.0f} on the reference CPU")


def ask_the_rules(model, precision, target):
    rules = rules_of(target)
    found = [each for node in model.graph for each in rules.objections(node, precision) if each.rule.effect != "slow"]
    effects = {each.rule.effect for each in found}
    verdict = "refused" if effects & {"refused", "fails"} else "wrong" if effects else "right"
    return Finding(verdict, ", ".join(each.rule.name for each in found))


def compare(rules, vendor):
    """A rule is "cautious" where it says that a form can be wrong, and this instance came out right."""
    if rules == "wrong":
        return "cautious" if vendor == "right" else "differ" if vendor == "refused" else "agree"
    return "agree" if rules == vendor or (rules, vendor) == ("refused", "fails") else "differ"
