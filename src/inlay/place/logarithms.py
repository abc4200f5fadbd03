"""Keep in float, on the CPU, what leads to a logarithm that tells apart more sizes than the NPU's numbers hold.

A log spectrum is the usual one. Its filters must keep quiet sound as exactly as loud, and squares double the bits.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.graph.extract import ancestors
from inlay.graph.operators import MOVES_DATA, MULTIPLIES, clamp_limits, computed_inputs, data_inputs
from inlay.graph.values import name_of, operand, origin, scalar
from inlay.place.plan import Plan
from inlay.targets.rule import Objection, Rule

LOG_RANGE = Rule(
    "log_range",
    "It leads to a logarithm of values so far apart that the NPU's 16 bits would make the small ones 0.",
    "nothing; or give it a precision in a --recipe",
)
# Below this, fp16 has fewer than four bits left.
_TINY_FLOOR = 16 * float(np.finfo(np.float16).smallest_subnormal)
# This is how far apart the logarithms of the least and the largest number of 16 bits are.
_SPAN_OF_16_BITS = math.log(2**16)
# These may lie between a spectrum's squares and its logarithm, for their sum, a root and the mel bands.
_KEEPS_A_POWER = MOVES_DATA | {"Add", "Concat", "Div", "Mul", "ReduceMean", "ReduceSum", "Sqrt", *MULTIPLIES}
# A front end has only such operators, and none of a network's activation functions.
_FILTERS = _KEEPS_A_POWER | {"AveragePool", "Cast", "Neg", "Pad", "Pow", "ReduceL2", "STFT", "Sub"}
_LONGEST_CHAIN = 12


class _Logarithm(NamedTuple):
    log: ir.Node
    # The model adds this to the operand, or holds it above this, and so says how small the values are that matter.
    floor: float
    # These are the Log and the nodes that lead to it.
    nodes: list[ir.Node]
    is_of_squares: bool


def leave_wide_logarithms_to_the_cpu(plan: Plan) -> None:
    for logarithm in _logarithms(plan):
        seen = _too_wide(logarithm, plan)
        if seen is None:
            continue
        nodes = _free_nodes(logarithm, plan)
        if not logarithm.is_of_squares:
            # In integers such a floor only guards against 0, as before the logarithm of a probability.
            nodes = [node for node in nodes if plan.decisions[node].precisions == ("fp16",)]
        if nodes:
            plan.keep_on_the_cpu(nodes, Objection(LOG_RANGE, seen))
            plan.decide()


def logarithms_open_to_samples(plan: Plan) -> list[ir.Node]:
    """The nodes on the NPU that would move to the CPU if the samples were to span enough."""
    nodes = []
    for logarithm in _logarithms(plan):
        if logarithm.is_of_squares and plan.requests.default != ("fp16",):
            nodes += _free_nodes(logarithm, plan)
    return nodes


def _too_wide(logarithm: _Logarithm, plan: Plan) -> str | None:
    if 0 < logarithm.floor < _TINY_FLOOR:
        return f"the floor is {logarithm.floor:.3g}"
    low, high = plan.ranges.get(name_of(logarithm.log.outputs[0]), (0, 0))
    if logarithm.is_of_squares and high - low > _SPAN_OF_16_BITS:
        return f"the samples' values are up to 10^{(high - low) / math.log(10):.0f} times apart"
    return None


def _free_nodes(logarithm: _Logarithm, plan: Plan) -> list[ir.Node]:
    """Those on the NPU whose precision neither the recipe nor the model's own encodings have settled."""
    if logarithm.log.outputs[0].name in plan.component.encodings:
        return []
    nodes = []
    for node in logarithm.nodes:
        if plan.decisions[node].precisions and origin(node) not in plan.requests.by_node:
            nodes.append(node)
    return nodes


def _logarithms(plan: Plan) -> list[_Logarithm]:
    return [_logarithm(node) for node in plan.graph if node.op_type == "Log"]


def _logarithm(log: ir.Node) -> _Logarithm:
    nodes = [log]
    producer = operand(log).producer()
    while producer is not None and producer.op_type in MOVES_DATA:
        nodes.append(producer)
        producer = operand(producer).producer()
    if producer is None:
        return _Logarithm(log, 0, nodes, is_of_squares=False)

    floor = _floor_of(producer)
    sources: list[ir.Node | None] = [producer]
    if floor:
        nodes.append(producer)
        sources = [value.producer() for value in computed_inputs(producer)]
    powers = []
    for source in sources:
        powers += _through_squares(source, _LONGEST_CHAIN)
    if not powers:
        nodes += [source for source in sources if source is not None and source.op_type not in MULTIPLIES]
        return _Logarithm(log, floor, nodes, is_of_squares=False)
    return _Logarithm(log, floor, [*nodes, *powers, *_filters_before(powers)], is_of_squares=True)


def _floor_of(node: ir.Node) -> float:
    """The least value that the node gives for a power, or 0."""
    limits = clamp_limits(node)
    if limits is not None:
        low, _ = limits
        return max(low, 0)
    if node.op_type in ("Add", "Max"):
        return max(scalar(value) or 0 for _, value in data_inputs(node))
    return 0


def _is_a_square(node: ir.Node) -> bool:
    return node.op_type in ("Pow", "ReduceSumSquare") or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1])


def _through_squares(node: ir.Node | None, steps: int) -> list[ir.Node]:
    """The nodes that make this one's result from squares, with those. There are none if it is made otherwise."""
    if node is None or not steps:
        return []
    if _is_a_square(node):
        return [node]
    if node.op_type not in _KEEPS_A_POWER:
        return []
    earlier = []
    for value in computed_inputs(node):
        earlier += _through_squares(value.producer(), steps - 1)
    if not earlier:
        return []
    return [node, *earlier]


def _filters_before(powers: list[ir.Node]) -> list[ir.Node]:
    """All that leads to the squares, if it only filters the model's inputs. Learned layers stay where they are."""
    signals = [operand(node) for node in powers if _is_a_square(node)]
    earlier = ancestors(signals)
    if any(node.op_type not in _FILTERS for node in earlier):
        return []
    return list(earlier)
