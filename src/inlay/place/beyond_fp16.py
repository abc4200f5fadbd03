"""Keep on the CPU what fp16 cannot hold, where there are no samples by which to quantize it instead."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import MOVES_DATA, MULTIPLIES, clamp_limits, computed_inputs, data_inputs, data_tensors
from inlay.graph.values import constant, is_float, name_of, operand, origin, scalar
from inlay.place.plan import Plan
from inlay.targets.rule import Objection, Rule

_LARGEST = float(np.finfo(np.float16).max)
# Below this, a number loses a bit for each halving.
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
# Below this, fewer than four bits are left.
_LOST = 16 * float(np.finfo(np.float16).smallest_subnormal)
_LEAST_RESULT = 0.01
_TINY_FLOOR = Rule(
    "tiny_floor",
    "It belongs to a logarithm of values so small that fp16 would make them 0.",
    "nothing; or give it a precision in a --recipe",
)
_BEYOND_FP16 = Rule(
    "beyond_fp16", "It reads or makes values that fp16 cannot hold.", "add --calibration, so that it can be quantized"
)
# These may lie between a spectrum's squares and its logarithm, for their sum, a root and the mel bands.
_KEEPS_A_POWER = MOVES_DATA | {"Add", "Concat", "Div", "Mul", "ReduceMean", "ReduceSum", "Sqrt", *MULTIPLIES}
_LONGEST_CHAIN = 12


def leave_tiny_floors_to_the_cpu(plan: Plan) -> None:
    """The floor under a Log says how small the values are that the model means to tell apart."""
    in_fp16 = set(_only_in_fp16(plan))
    for log in plan.graph:
        if log.op_type != "Log":
            continue
        chain = [log]
        producer = operand(log).producer()
        while producer is not None and producer.op_type in MOVES_DATA:
            chain.append(producer)
            producer = operand(producer).producer()
        if producer is None:
            continue
        floor = _floor_of(producer)
        if not 0 < floor < _LOST:
            continue

        chain.append(producer)
        for source in computed_inputs(producer):
            chain += _from_the_squares(source)
        nodes = [node for node in chain if node in in_fp16]
        if nodes:
            plan.keep_on_the_cpu(nodes, Objection(_TINY_FLOOR, f"the floor is {floor:.3g}"))
            plan.decide()


def leave_extremes_to_the_cpu(plan: Plan, tensors: Mapping[str, Array]) -> bool:
    """`tensors` are the float model's, for one sample. Returns whether any node has moved."""
    # Where the result itself is next to nothing, as a detector's is for noise, the tiny tensors before it lose nothing.
    outputs = [tensors[name_of(value)] for value in plan.graph.outputs if value.name in tensors]
    tiny_values_matter = any(_peak(array) > _LEAST_RESULT for array in outputs)

    has_moved = False
    for node in _only_in_fp16(plan):
        seen = _extreme_tensor(node, tensors, tiny_values_matter)
        if seen is not None:
            plan.keep_on_the_cpu([node], Objection(_BEYOND_FP16, seen))
            has_moved = True
    if has_moved:
        plan.decide()
    return has_moved


def _extreme_tensor(node: ir.Node, tensors: Mapping[str, Array], tiny_values_matter: bool) -> str | None:
    """Describe the first of the node's tensors that fp16 cannot hold, if there is one."""
    for value in data_tensors(node):
        if not is_float(value):
            continue
        array = tensors.get(name_of(value), constant(value))
        if array is None:
            continue
        peak = _peak(array)
        # A tiny constant that is added only guards against a division by 0.
        is_a_guard = value.const_value is not None and node.op_type not in ("Mul", "Div", *MULTIPLIES)
        underflows = 0 < peak < _SMALLEST and tiny_values_matter and not is_a_guard
        if peak > _LARGEST or underflows:
            return f'"{value.name}" reaches {peak:.3g}'
    return None


def _peak(array: Array) -> float:
    finite = array[np.isfinite(array)]
    return float(np.abs(finite).max(initial=0))


def _only_in_fp16(plan: Plan) -> list[ir.Node]:
    """The nodes that can only be fp16 on the NPU, but for those to which the user's recipe gives it by name."""
    nodes = []
    for node, decision in plan.decisions.items():
        if decision.precisions == ("fp16",) and origin(node) not in plan.requests.by_node:
            nodes.append(node)
    return nodes


def _floor_of(node: ir.Node) -> float:
    """The least value that the node gives for a power, or 0."""
    limits = clamp_limits(node)
    if limits is not None:
        low, _ = limits
        return max(low, 0)
    if node.op_type in ("Add", "Max"):
        return max(scalar(value) or 0 for _, value in data_inputs(node))
    return 0


def _from_the_squares(value: ir.Value) -> list[ir.Node]:
    """The nodes that make the value from squares, those included. Where there are none, only its own producer."""
    node = value.producer()
    if node is None:
        return []
    nodes = _through_squares(node, _LONGEST_CHAIN)
    if nodes:
        return nodes
    if node.op_type in MULTIPLIES:
        return []
    return [node]


def _through_squares(node: ir.Node | None, steps: int) -> list[ir.Node]:
    if node is None or not steps:
        return []
    if node.op_type in ("Pow", "ReduceSumSquare") or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1]):
        return [node]
    if node.op_type not in _KEEPS_A_POWER:
        return []
    earlier = []
    for value in computed_inputs(node):
        earlier += _through_squares(value.producer(), steps - 1)
    if not earlier:
        return []
    return [node, *earlier]
