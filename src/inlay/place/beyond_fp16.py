"""Keep on the CPU what fp16 cannot hold, where there are no samples by which to quantize it instead."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import MULTIPLIES, data_tensors
from inlay.graph.values import constant, is_float, name_of, origin
from inlay.place.plan import Plan
from inlay.targets.rule import Objection, Rule

_LARGEST = float(np.finfo(np.float16).max)
# Below this, a number loses a bit for each halving.
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_LEAST_RESULT = 0.01
_BEYOND_FP16 = Rule(
    "beyond_fp16", "It reads or makes values that fp16 cannot hold.", "add --calibration, so that it can be quantized"
)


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
