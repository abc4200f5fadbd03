"""Make ONNX Runtime's products of bytes exact on any processor.

On an x86 without VNNI, its kernels for unsigned times signed bytes add pairs of products in 16 bits, which saturate.
Those for two unsigned bytes are exact, and a weight keeps its meaning when it moves up together with its zero point.

The runtime's own remedy, `session.x64quantprecision`, leaves out QLinearMatMul, and makes a model whose activations
are signed too impossible to load.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from inlay.graph.builder import CONTRIB_DOMAIN
from inlay.graph.values import name_of, operand, optional

_OFFSET = 128


@dataclass(frozen=True)
class _Operand:
    """Its place among a node's inputs, and that of its zero point."""

    integers: int
    zero_point: int


@dataclass(frozen=True)
class _Product:
    weights: tuple[_Operand, ...]
    # There is none where the operator itself rounds a float input, to unsigned bytes.
    activation: _Operand | None = None


_PRODUCTS = {
    ("", "MatMulInteger"): _Product((_Operand(1, 3),), _Operand(0, 2)),
    ("", "QLinearConv"): _Product((_Operand(3, 5),), _Operand(0, 2)),
    ("", "QLinearMatMul"): _Product((_Operand(3, 5),), _Operand(0, 2)),
    (CONTRIB_DOMAIN, "DynamicQuantizeLSTM"): _Product((_Operand(1, 9), _Operand(2, 11))),
    (CONTRIB_DOMAIN, "DynamicQuantizeMatMul"): _Product((_Operand(1, 3),)),
    (CONTRIB_DOMAIN, "MatMulIntegerToFloat"): _Product((_Operand(1, 5),), _Operand(0, 4)),
    (CONTRIB_DOMAIN, "QAttention"): _Product((_Operand(1, 7),), _Operand(0, 6)),
    (CONTRIB_DOMAIN, "QGemm"): _Product((_Operand(3, 5),), _Operand(0, 2)),
    (CONTRIB_DOMAIN, "QLinearConv"): _Product((_Operand(3, 5),), _Operand(0, 2)),
}


def make_weights_unsigned(model: ir.Model) -> bool:
    """Change the model in place, by nodes that fold where the weights are constant. Returns whether it has changed."""
    nodes = [node for node in model.graph.all_nodes() if (node.domain, node.op_type) in _PRODUCTS]
    if not nodes:
        return False
    types = _inferred_types(model)
    has_changed = False
    for node in nodes:
        product = _PRODUCTS[node.domain, node.op_type]
        if product.activation and not _is_of_type(node, product.activation, ir.DataType.UINT8, types):
            continue
        for weight in product.weights:
            if _is_of_type(node, weight, ir.DataType.INT8, types):
                _move_up(node, weight)
                has_changed = True
    return has_changed


def _inferred_types(model: ir.Model) -> dict[ir.Value, ir.DataType | None]:
    """Those of the nodes' inputs, which a file need not declare."""
    inferred = model.clone()
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(inferred)
    types = {}
    for node, twin in zip(model.graph.all_nodes(), inferred.graph.all_nodes(), strict=True):
        for value, inferred_value in zip(node.inputs, twin.inputs, strict=True):
            if value is not None and inferred_value is not None:
                types[value] = inferred_value.dtype
    return types


def _is_of_type(node: ir.Node, which: _Operand, dtype: ir.DataType, types: dict[ir.Value, ir.DataType | None]) -> bool:
    """Inference stops at ONNX Runtime's own operators, and then the zero point tells."""
    values = optional(node, which.integers), optional(node, which.zero_point)
    return any(types[value] == dtype for value in values if value is not None)


def _move_up(node: ir.Node, weight: _Operand) -> None:
    prefix = f"{name_of(node) or name_of(node.outputs[0])}/unsigned"

    def add(op_type: str, name: str, *inputs: ir.Value, **attributes: ir.DataType | ir.TensorProtocol) -> ir.Value:
        output = ir.Value(name=f"{prefix}/{name}")
        node.prepend(ir.node(op_type, inputs, attributes, outputs=[output], name=f"{output.name}/{op_type}"))
        return output

    if len(node.inputs) <= weight.zero_point:
        node.resize_inputs(weight.zero_point + 1)
    for index in (weight.integers, weight.zero_point):
        moved = add("Constant", f"{index}/offset", value=ir.tensor(np.array(_OFFSET, np.int32)))
        # A zero point that is left out is 0.
        if optional(node, index) is not None:
            wide = add("Cast", f"{index}/wide", operand(node, index), to=ir.DataType.INT32)
            moved = add("Add", f"{index}/moved", wide, moved)
        node.replace_input_with(index, add("Cast", str(index), moved, to=ir.DataType.UINT8))
