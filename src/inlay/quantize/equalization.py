"""Even out the channels between two layers by their measured peaks, as at 8 bits one scale must serve them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.graph.arrays import Floats
from inlay.graph.cpu import model_computing
from inlay.graph.opaque import opaque_results
from inlay.graph.probe import Probe
from inlay.graph.values import is_private, name_of, operand
from inlay.place.plan import Plan
from inlay.quantize.compare import Scorer
from inlay.rewrite.driver import repair_again
from inlay.rewrite.editor import Editor, Replacement, apply
from inlay.rewrite.gated_pairs import GatedPair, read_before_undoing
from inlay.rewrite.layer_pairs import LayerPair

_MULTIPLY_ADDS = 1e11
_SAMPLE_COUNTS = range(8, 65)
# A channel that the samples hardly woke may be louder for other inputs, so none is raised more than this.
_LARGEST_GAIN = 32
# A tensor that is scaled can no longer be compared with the user's, so it must gain this factor on a typical channel.
_LEAST_GAIN = 2
# A gate costs a layer more, so it is crossed only where its rounding alone leaves the outputs less than this.
_HARMFUL_DB = 35.0
# Each gate is tried on as many samples as these multiply-adds allow for all of them, within these counts.
_MULTIPLY_ADDS_FOR_GATES = 1e11
_SAMPLE_COUNTS_FOR_GATES = range(2, 9)


def equalize_channels(plans: Sequence[Plan]) -> None:
    """The graphs of one model get the same factors, so that they can still share their weights.

    A gate is crossed only where nothing but 8 bits is asked for, as its layer would slow any other precision.
    """
    measured = {}
    for plan in plans:
        pairs: list[LayerPair] = []
        gated = []
        for pair in _pairs(plan):
            if isinstance(pair, LayerPair):
                pairs.append(pair)
            elif plan.requests(pair.reader) == ("w8a8",):
                gated.append(pair)
        measured[plan] = _measure_peaks([*pairs, *_harmful(gated, plan)], plan)

    for plan in plans:
        of_its_model = [measured[other] for other in plans if other.component.is_same_model_as(plan.component)]
        pooled = {}
        for result in measured[plan]:
            pooled[result] = np.max([peaks[result] for peaks in of_its_model if result in peaks], axis=0)
        _equalize_all(pooled, plan)


def with_gates_equalized(plan: Plan) -> Plan | None:
    """A copy of the plan that suits 8 bits better, and is yet to be calibrated. None if no gate does much harm."""
    # The masks are known by their tensors, which the copy would not have.
    if plan.history.masks:
        return None
    # Where a residual reads the activation too, a second layer must undo the factors, and 16 bits cost less than that.
    pairs = [pair for pair in _pairs(plan) if isinstance(pair, GatedPair) and is_private(operand(pair.reader))]
    harmful = _harmful(pairs, plan)
    if not harmful:
        return None
    copy = plan.with_own_graph()
    if not _equalize_all(_measure_peaks(harmful, plan), copy):
        return None
    return copy


def _pairs(plan: Plan) -> list[LayerPair | GatedPair]:
    """The pairs of convolutions that may run at 8 bits, in a model that has samples and did not come quantized.

    A fully connected layer may have one scale for all its weights, which would lose what its activations gain.
    """
    if not plan.component.samples or plan.component.came_quantized:
        return []
    pairs = []
    for node in plan.graph:
        may_have_8_bits = "w8a8" in plan.requests(node) and "w8a8" in plan.decisions[node].precisions
        if node.op_type == "Conv" and may_have_8_bits and (pair := _pair_ending_at(node)):
            pairs.append(pair)
    return pairs


def _equalize_all(peaks_by_result: Mapping[str, Floats], plan: Plan) -> bool:
    """A rewrite replaces both layers of a pair, so a pair is known by the name of its reader's result, which stays."""
    has_changed = False
    for result, peaks in peaks_by_result.items():
        reader = next(node for node in plan.graph if node.outputs[0].name == result)
        if _equalize(reader, peaks, plan):
            has_changed = True
    if has_changed:
        repair_again(plan.graph, plan.rules, plan.requests, plan.history)
        plan.decide()
    return has_changed


def _equalize(reader: ir.Node, peaks: Floats, plan: Plan) -> bool:
    """Equalize what the layer reads, if that is worth it."""
    pair = _pair_ending_at(reader)
    if pair is None or not peaks.any():
        return False
    gains = peaks.max() / np.maximum(peaks, peaks.max() / _LARGEST_GAIN)
    # A channel that was never woken would only take the range of the reader's weights.
    gains[peaks == 0] = 1
    if isinstance(pair, LayerPair) and not pair.is_read_depthwise:
        # What the activations gain, the reader's weights lose, so the two share the factor.
        gains = np.sqrt(gains)
    if np.median(gains[peaks > 0]) < _LEAST_GAIN:
        return False

    def divided(_node: ir.Node, edit: Editor) -> Replacement:
        return pair.divided(1 / gains, edit)

    if isinstance(pair, LayerPair):
        plan.history.attempt("equalize", divided, reader)
    else:
        plan.history.attempt("equalize", divided, pair.activation)
        apply(read_before_undoing, reader)
    return True


def _pair_ending_at(reader: ir.Node) -> LayerPair | GatedPair | None:
    return LayerPair.ending_at(reader) or GatedPair.ending_at(reader)


def _measure_peaks(pairs: Sequence[LayerPair | GatedPair], plan: Plan) -> dict[str, Floats]:
    """The peak of each channel between the two layers of each pair, by the name of the reader's result."""
    scaled: dict[ir.Node, str] = {}
    for pair in pairs:
        if isinstance(pair, LayerPair):
            scaled[pair.reader] = name_of(operand(pair.reader))
        else:
            # The factors go before a gate, where the negative values need their room too.
            scaled[pair.reader] = name_of(pair.source.outputs[0])
    if not scaled:
        return {}

    component = plan.component
    assert component.samples is not None
    whole, complete = component.runnable(component.model)
    model = model_computing(whole.graph, set(scaled.values()), component.name)
    assert model is not None
    peaks: dict[str, Floats] = {}
    with progress.step("equalize the channels"):
        for sample in plan.affordable_samples(component.samples, _MULTIPLY_ADDS, _SAMPLE_COUNTS):
            tensors = model.run(complete(sample))
            for reader, name in scaled.items():
                seen = _peaks_by_channel(tensors[name])
                result = name_of(reader.outputs[0])
                peaks[result] = np.maximum(peaks.get(result, seen), seen)
    return peaks


def _harmful(pairs: Sequence[GatedPair], plan: Plan) -> list[GatedPair]:
    """Those of the pairs between which a rounding to 8 bits does much harm to the model's outputs."""
    component = plan.component
    # The results of opaque nodes are given, so no error would pass through them.
    if not pairs or opaque_results(plan.graph):
        return []
    assert component.samples is not None
    names = [name_of(operand(pair.reader)) for pair in pairs]
    probe = Probe(component.model.clone(), set(names))
    scorers = {name: Scorer(component) for name in names}
    most_multiply_adds = _MULTIPLY_ADDS_FOR_GATES / len(pairs)
    for sample in plan.affordable_samples(component.samples, most_multiply_adds, _SAMPLE_COUNTS_FOR_GATES):
        exact = probe.with_noise(sample, {})
        for name, scorer in scorers.items():
            disturbed = probe.with_noise(sample, {name: _rounding_error(exact[name])})
            scorer.add(sample, component.shaped(disturbed), component.shaped(exact))

    harmful = []
    for pair, name in zip(pairs, names, strict=True):
        level = min(score.sqnr_db for score in scorers[name].scores())
        if level < _HARMFUL_DB:
            harmful.append(pair)
    return harmful


def _rounding_error(tensor: Floats) -> Floats:
    step = np.float32(np.ptp(tensor) / 255 or 1)
    error: Floats = np.rint(tensor / step) * step - tensor
    return error


def _peaks_by_channel(tensor: Floats) -> Floats:
    others = (0, *range(2, tensor.ndim))
    peaks: Floats = np.maximum(tensor.max(axis=others), -tensor.min(axis=others))
    return peaks
