"""Quantize a planned graph, and write it as int8 TFLite."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from inlay.bundle.manifest import Int8File
from inlay.errors import InputError
from inlay.graph.quantized import Quantization
from inlay.graph.values import GIVEN_WEIGHT, name_of, operand, origin, users_operators
from inlay.pipeline.network.options import GIVE_DATA
from inlay.pipeline.network.plans import Plan
from inlay.place.stages import count_partitions
from inlay.quantize.int8 import NoRangeError, centred_copies, choose_encodings
from inlay.quantize.int8_layers import is_layer, kept_weight, round_layer
from inlay.results import NodeVerdict
from inlay.targets import Micro
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.write import write_tflite


def unwritable(plan: Plan) -> list[NodeVerdict]:
    """The nodes that the file cannot hold, even for the CPU."""
    operators = users_operators(plan.variant.original.graph)
    return [
        decision.verdict(node, operators.get(origin(node)))
        for node, decision in plan.decisions.items()
        if any(each.rule.effect == "unwritable" for each in decision.objections)
    ]


def refuse_unwritable(plan: Plan) -> None:
    if found := unwritable(plan):
        others = len({each.name for each in found}) - 1
        raise InputError(
            f'node "{found[0].name}" ({found[0].op}) of {plan.variant.file.path.name} cannot be written as int8 '
            f"TFLite. {found[0].reason}" + f" `inlay check` names {others:,} more." * bool(others),
            f"{found[0].advice}; [cut] in a --recipe ends the model before it",
        )


def quantize(plan: Plan, target: Micro) -> Quantization:
    graph = plan.variant.model.graph
    try:
        encodings = choose_encodings(graph, target, plan.ranges, plan.variant.given)
    except NoRangeError as error:
        raise InputError(f"{target.name} computes in int8, and {error.cause}", GIVE_DATA) from None
    layers = {
        name_of(node): round_layer(
            node, *(float(encodings[name_of(v)].scale) for v in (operand(node), node.outputs[0]))
        )
        for node in filter(is_layer, graph)
    }
    parameters = {name: encoding.parameters for name, encoding in encodings.items()}
    return Quantization(parameters, layers, {} if plan.variant.given else centred_copies(graph, target, encodings))


def requantized(plan: Plan) -> Iterator[str]:
    """Warnings for a model that came quantized in a way that int8 TFLite cannot hold."""
    if wide := [name for name, encoding in plan.variant.given.items() if encoding.bits > 8]:
        yield f'{len(wide):,} tensors, such as "{wide[0]}", had 16 bits. They keep their ranges, at 8 bits.'
    given = [node for node in filter(is_layer, plan.variant.model.graph) if operand(node, 1).meta.get(GIVEN_WEIGHT)]
    if changed := [origin(node) for node in given if kept_weight(node) is None]:
        yield f'{len(changed):,} layers, such as "{changed[0]}", had no symmetric int8 weights, and were rounded again.'


def write_int8_file(plan: Plan, quantization: Quantization, path: Path) -> Int8File:
    """Its placement is the rules' until a compiler has spoken."""
    variant = plan.variant
    written = write_tflite(variant.model.graph, quantization, keeps_edges=variant.file.is_tflite)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(to_bytes(written.file))
    operators = users_operators(variant.original.graph)
    return Int8File(
        channels_last=written.channels_last,
        origins={
            operator.outputs[0].name: (origin(node), operators.get(origin(node), node.op_type))
            for operator, node in written.nodes.items()
        },
        npu_operators=sum(bool(plan.decisions[node].precisions) for node in written.nodes.values()),
        partitions=count_partitions(plan.stages()),
        fallbacks=tuple(plan.fallbacks()),
    )
