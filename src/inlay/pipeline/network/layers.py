"""Find the layers where the error enters, by reading every tensor of the bundle's graphs beside the float model's."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from inlay.backends.onnx_session import OnnxSession, open_on_cpu
from inlay.backends.qnn.execute import open_on_emulator
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import NetworkGraph
from inlay.errors import explain_os_errors
from inlay.graph.arrays import Array
from inlay.graph.closeness import Closeness
from inlay.graph.operators import multiply_adds, telling_range
from inlay.graph.probe import Probe
from inlay.graph.tensors import fed_as
from inlay.graph.values import is_float, is_static, name_of, operands, origin, results, users_operators
from inlay.load.samples import Sample
from inlay.pipeline.network.variants import Variant
from inlay.quantize.constants import MULTIPLIES
from inlay.results import LayerScore, Place
from inlay.rewrite.masks import TAME_DEPTH
from inlay.rewrite.opset import upgrade_opset
from inlay.runtime.loading import open_int8_file

# Each layer's effect on the outputs takes a run of the float model. A large model gets that for its noisiest only.
_LEAST_TRACED, _MOST_TRACED, _MULTIPLY_ADDS = 24, 256, 2e11
_HARMLESS_DB = 70


def score_layers(
    bundle: Bundle, graph: NetworkGraph, variant: Variant, sample: Sample, place: Place
) -> list[LayerScore]:
    """A rewrite keeps a tensor's name only where it keeps its value, so equal names are compared."""
    floats = {name_of(v) for node in variant.model.graph for v in results(node) if is_float(v) and is_static(v)}
    makers = {name_of(v): node for node in variant.reference.graph for v in node.outputs if v.name in floats}
    if graph.tflite:
        session = open_int8_file(bundle.folder, graph, probed=True)
        ours = session.run(fed_as(session.input_shapes, sample))
        limits = {name_of(v): telling_range(v) for node in variant.model.graph for v in node.outputs}
    else:
        ours, limits = _tensors_of(bundle, graph, set(makers), sample, place)
    names = [name for name in makers if name in ours]
    probe = Probe(_with_where(variant), set(names))
    exact = probe.with_noise(sample, {})
    ours = {name: ours[name].reshape(exact[name].shape) for name in names}
    alone = probe.stepwise(sample, ours)
    operators = users_operators(variant.reference.graph)
    errors, layers = dict[str, Array](), dict[str, LayerScore]()
    for name in names:
        ours[name], whole, step = (each[name].clip(*limits[name]) for each in (ours, exact, alone))
        is_open = np.abs(exact[name]) < TAME_DEPTH / 2  # A mask is meant to differ.
        errors[name] = np.where(is_open, ours[name] - np.where(is_open, step, 0), np.float32(0))
        total, own = (_sqnr(ours[name][is_open], each[is_open]) for each in (whole, step))
        node = _heart_of(makers[name], ours)
        layers[name] = LayerScore(origin(node), operators[origin(node)], graph.name, len(layers), total, own, None)
    outputs = [spec.name for spec in graph.outputs]
    affordable = int(_MULTIPLY_ADDS / max(sum(map(multiply_adds, variant.model.graph)), 1))
    for name in _most_suspect(layers)[: min(max(affordable, _LEAST_TRACED), _MOST_TRACED)]:
        disturbed = probe.with_noise(sample, {name: errors[name]})
        disturbed[name] = exact[name] + errors[name]
        layers[name] = replace(layers[name], output_db=min(_sqnr(disturbed[each], exact[each]) for each in outputs))
    return list(layers.values())


def _heart_of(last: ir.Node, probed: Collection[str]) -> ir.Node:
    """Where nodes were fused, the error is put down to the one that has the weights, not to a bias or Relu after it."""
    node: ir.Node | None = last
    while node and node.op_type not in MULTIPLIES:
        makers = (value.producer() for value in operands(node) if value.name not in probed)
        node = next((maker for maker in makers if maker and maker.op_type != "Constant"), None)
    return node or last


def _most_suspect(layers: Mapping[str, LayerScore]) -> list[str]:
    """The noisiest layer of each operator, then the next of each, and so on: equal noise can do unequal harm."""
    seen: Counter[str] = Counter()
    turns = {}
    for name in sorted(layers, key=lambda name: layers[name].own_db):
        turns[name] = seen[layers[name].op] + (len(layers) if layers[name].own_db > _HARMLESS_DB else 0)
        seen[layers[name].op] += 1
    return sorted(turns, key=turns.__getitem__)


def _with_where(variant: Variant) -> ir.Model:
    """The probe needs Where, which came with opset 9."""
    reference = variant.reference.clone()
    return upgrade_opset(reference) if reference.opset_imports.get("", 9) < 9 else reference


def _sqnr(ours: Array, expected: Array) -> float:
    score = Closeness()
    score.add(ours, expected)
    return score.sqnr_db


def _tensors_of(
    bundle: Bundle, graph: NetworkGraph, wanted: set[str], sample: Sample, place: Place
) -> tuple[Sample, dict[str, tuple[float, float]]]:
    """Their values, and the range within which each matters."""
    tensors, limits = dict(sample), dict[str, tuple[float, float]]()
    for stage in graph.stages:
        model = ir.load(bundle.folder / (stage if isinstance(stage, str) else stage.portable))
        made = [value for node in model.graph for value in node.outputs]
        limits |= {name_of(value): telling_range(value) for value in made if value.name in wanted}
        model.graph.outputs.extend([value for value in made if value.name in wanted and not value.is_graph_output()])
        session = _opened(model, bundle, is_emulated=place == "emulator" and not isinstance(stage, str))
        tensors |= session.run(fed_as(session.input_shapes, tensors))
    return tensors, limits


def _opened(model: ir.Model, bundle: Bundle, *, is_emulated: bool) -> OnnxSession:
    with (
        explain_os_errors(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="inlay-", ignore_cleanup_errors=True) as scratch,
    ):
        path = Path(scratch, "layers.onnx")
        ir.save(model, path, external_data="layers.data")
        return open_on_emulator([path], bundle.manifest.hexagon)[0] if is_emulated else open_on_cpu(path)
