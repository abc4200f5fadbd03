"""Keep on the CPU what fp16 cannot hold, where there are no samples by which to quantize it instead."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import MOVES_DATA, MULTIPLIES, clamp_limits, data_inputs, data_tensors
from inlay.graph.values import constant, is_float, name_of, operand, origin, scalar
from inlay.place.plan import Plan
from inlay.targets.rule import Objection, Rule

_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = float(np.finfo(np.float16).smallest_normal)  # Below it, a number loses a bit for each halving.
_LOST = 16 * float(np.finfo(np.float16).smallest_subnormal)  # Below it, fewer than four bits are left.
_LEAST_RESULT = 0.01
_TINY_FLOOR = Rule(
    "tiny_floor",
    "It belongs to a logarithm of values so small that fp16 would make them 0.",
    "nothing; or give it a precision in a --recipe",
)
_BEYOND_FP16 = Rule(
    "beyond_fp16", "It reads or makes values that fp16 cannot hold.", "add --calibration, so that it can be quantized"
)
# Between a spectrum's squares and its logarithm: their sum, a root, and the mel bands.
_KEEPS_A_POWER = MOVES_DATA | {"Add", "Concat", "Div", "Mul", "ReduceMean", "ReduceSum", "Sqrt", *MULTIPLIES}
_LONGEST_CHAIN = 12


def leave_tiny_floors_to_the_cpu(plan: Plan) -> None:
    """The floor under a Log says how small the values are that the model means to tell apart."""
    in_fp16 = _free_in_fp16(plan)
    for log in [node for node in plan.graph if node.op_type == "Log"]:
        chain = [log]
        while (maker := operand(chain[-1]).producer()) and maker.op_type in MOVES_DATA:
            chain.append(maker)
        if maker is None or not 0 < (floor := _floor_of(maker)) < _LOST:
            continue
        chain.append(maker)
        for source in _computed_operands(maker):
            chain += _from_the_squares(source, _LONGEST_CHAIN)
        if nodes := [node for node in chain if node in in_fp16]:
            plan.keep_on_the_cpu(nodes, Objection(_TINY_FLOOR, f"the floor is {floor:.3g}"))
            plan.decide()


def leave_extremes_to_the_cpu(plan: Plan, tensors: Mapping[str, Array]) -> bool:
    """`tensors` are the float model's, for one sample. Returns whether any node has moved."""
    # Where the result itself is next to nothing, as a detector's is for noise, the tiny tensors before it lose nothing.
    outputs = [tensors[name_of(value)] for value in plan.graph.outputs if value.name in tensors]
    has_a_result = any(_peak(array) > _LEAST_RESULT for array in outputs)
    moved = False
    for node in _free_in_fp16(plan):
        for value in filter(is_float, data_tensors(node)):
            array = tensors.get(name_of(value), constant(value))
            peak = 0 if array is None else _peak(array)
            # A tiny constant that is added only guards against a division by 0.
            is_a_guard = value.const_value is not None and node.op_type not in ("Mul", "Div", *MULTIPLIES)
            if peak > _LARGEST or (0 < peak < _SMALLEST and has_a_result and not is_a_guard):
                plan.keep_on_the_cpu([node], Objection(_BEYOND_FP16, f'"{value.name}" reaches {peak:.3g}'))
                moved = True
                break
    if moved:
        plan.decide()
    return moved


def _peak(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _free_in_fp16(plan: Plan) -> Collection[ir.Node]:
    """The nodes that can only be fp16 on the NPU, but for those to which the user's recipe gives it by name."""
    nodes = (node for node, decision in plan.decisions.items() if decision.precisions == ("fp16",))
    return dict.fromkeys(node for node in nodes if origin(node) not in plan.requests.by_node)


def _floor_of(node: ir.Node) -> float:
    """The least value that the node gives for a power, or 0."""
    if limits := clamp_limits(node):
        return max(limits[0], 0)
    if node.op_type in ("Add", "Max"):
        return max(scalar(value) or 0 for _, value in data_inputs(node))
    return 0


def _from_the_squares(value: ir.Value, steps: int) -> list[ir.Node]:
    """The nodes that make the value from squares, those included. Where there are none, only its own maker."""
    node = value.producer()
    if node is None:
        return []
    return _through_squares(node, steps) or ([] if node.op_type in MULTIPLIES else [node])


def _through_squares(node: ir.Node | None, steps: int) -> list[ir.Node]:
    if node is None or not steps:
        return []
    if node.op_type in ("Pow", "ReduceSumSquare") or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1]):
        return [node]
    if node.op_type not in _KEEPS_A_POWER:
        return []
    earlier = []
    for value in _computed_operands(node):
        earlier += _through_squares(value.producer(), steps - 1)
    return [node, *earlier] if earlier else []


def _computed_operands(node: ir.Node) -> list[ir.Value]:
    return [value for _, value in data_inputs(node) if value.const_value is None]
