"""Rewrite a QDQ graph of 16-bit activations so that a CPU computes it from the integer weights themselves.

ONNX Runtime would expand every weight to float32, or else round the activations to 8 bits. Here each activation is cut
into its two bytes, whose integer products with the weights are exact on any processor.

No sum depends on the order of its terms. A draft graph holds a token's ancestors in other columns than decode does, and
one value that rounds the other way changes thousands in the layers after it, until the two give different answers.
"""

import itertools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.builder import CONTRIB_DOMAIN, constant_value
from inlay.graph.store import content_digest
from inlay.graph.values import attribute, dims, is_used, made_by, name_of, operand, operands, optional, weights

_BYTE = 256
_ROWS, _COLUMNS = 2, 3  # axes of the cache
_MOVING = ("Concat", "Gather", "Reshape", "Split", "Transpose")


@dataclass(frozen=True)
class UnsignedMatrix:
    """A stored matrix, moved up by its zero point. Without VNNI, x86 saturates unsigned times signed bytes."""

    codes: Array  # uint8 [inputs, outputs]
    zero_point: int
    column_sums: Array  # of the signed integers

    @classmethod
    def read(cls, tensor: ir.ExternalTensor) -> "UnsignedMatrix":
        # Read, and not mapped, as mapped pages would stay in memory beside the copy.
        codes = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
        if tensor.dtype == ir.DataType.INT4:
            codes = np.stack([codes & 0xF, codes >> 4], axis=1).ravel()[: tensor.size]
        zero_point = 2 ** (tensor.dtype.bitwidth - 1)
        codes ^= zero_point
        codes = codes.reshape(tensor.shape.numpy())
        return cls(codes, zero_point, codes.sum(axis=0, dtype=np.int32) - zero_point * len(codes))


def compute_in_integers(graph: ir.Graph, matrices: dict[str, UnsignedMatrix], *, with_cache: bool) -> None:
    """Change the graph in place. It then names its matrices without holding them, and `matrices` gains any that it
    lacked. Without `with_cache`, attention stays in float32, which is faster. No other graph has to equal prefill."""
    writer = _ProductWriter(graph)
    for node in list(graph):
        if node.op_type in _MOVING:
            _move_integers(node)
        elif node.op_type == "Softmax" and with_cache:
            writer.softmax(node)
        elif node.op_type == "MatMul":
            left, right = (made_by(value, "DequantizeLinear") for value in node.inputs)
            if not left or not right or _held_as(left) != ir.DataType.UINT16:
                continue
            if (stored := _symmetric_matrix(right)) is not None:
                if (name := name_of(operand(right))) not in matrices:
                    matrices[name] = UnsignedMatrix.read(stored)
                writer.with_weights(node, left, right, matrices[name])
            elif with_cache and _held_as(right) == ir.DataType.UINT8:
                writer.with_cache(node, left, right)
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)):
            graph.remove(node, safe=True)
    for name in [name for name, value in graph.initializers.items() if not is_used(value)]:
        del graph.initializers[name]


def _move_integers(node: ir.Node) -> None:
    """Let a node that only moves values, from one encoding to the same, move their integers."""
    data = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    before = [maker for value in data if (maker := made_by(value, "DequantizeLinear"))]
    after = [reader for value in node.outputs for reader in value.consumers()]
    if (
        len(before) < len(data)
        or any(reader.op_type != "QuantizeLinear" for reader in after)
        or any(value.is_graph_output() for value in node.outputs)
        or len({tuple(each.inputs[1:]) for each in (*before, *after)}) > 1
    ):
        return
    for index, maker in enumerate(before):
        node.replace_input_with(index, operand(maker))
    for value in node.outputs:
        value.type = None
        value.shape = None
    for reader in after:
        reader.op_type = "Identity"  # It stays only to give an output its name.
        reader.resize_inputs(1)
        for user, index in list(reader.outputs[0].uses()):
            user.replace_input_with(index, operand(reader))


def _become(node: ir.Node, op_type: str, *inputs: ir.Value) -> None:
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def _held_as(dequantizing: ir.Node) -> ir.DataType | None:
    return (optional(dequantizing, 2) or operand(dequantizing)).dtype


def _symmetric_matrix(dequantizing: ir.Node) -> ir.ExternalTensor | None:
    """The stored integers that the node reads, if they have a scale for each output and no zero point but 0."""
    tensor = operand(dequantizing).const_value
    if not isinstance(tensor, ir.ExternalTensor) or tensor.dtype not in (ir.DataType.INT8, ir.DataType.INT4):
        return None
    is_symmetric = optional(dequantizing, 2) is None or not weights(operand(dequantizing, 2)).any()
    return tensor if is_symmetric and attribute(dequantizing, "axis") == 1 else None


class _ProductWriter:
    """Replaces a MatMul by a product of bytes, stacked before the last axis, and the sum of those by their places.

    The product takes one zero point for all rows, so both bytes get the high byte of the activation's. A third term
    makes up for the difference from the low byte.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._tokens = dims(graph.inputs[0])[1]
        self._numbers = itertools.count()
        self._digits: dict[ir.Value, ir.Value] = {}  # of each activation, as several matrices may read it

    def with_weights(self, node: ir.Node, left: ir.Node, right: ir.Node, matrix: UnsignedMatrix) -> None:
        """The third term is known, and becomes the bias."""
        places = np.array([_BYTE, 1])
        high, low = divmod(int(weights(operand(left, 2))), _BYTE)
        scales = np.array(weights(operand(right, 1)))
        bias = matrix.column_sums * scales.astype(float) * weights(operand(left, 1)) * (high - low) / places.sum()
        if operand(left) not in self._digits:
            self._digits[operand(left)] = self._bytes(node, self._divided(node, operand(left), places))
        parameters = scales, np.uint8(high), np.uint8(matrix.zero_point), bias.astype(np.float32)
        codes = ir.Value(name=operand(right).name)
        factors = self._digits[operand(left)], codes
        self._replace(node, places, self._product(node, *factors, operand(left, 1), *map(self._given, parameters)))

    def with_cache(self, node: ir.Node, left: ir.Node, right: ir.Node) -> None:
        """The third term is the product of a row of the low byte."""
        high, low = divmod(int(weights(operand(left, 2))), _BYTE)
        terms = np.array([[_BYTE, _BYTE, 0], [1, 1, 0], [-1, _BYTE**2, low]])[: 2 + (low != high)]
        places, divisors, offsets = terms.T
        digits = self._divided(node, operand(left), divisors)
        if offsets.any():
            digits = self._add(node, "Add", digits, self._given(offsets[:, None].astype(np.int32)))
        digits = self._bytes(node, digits)
        zero_points = self._given(np.uint8(high)), operand(right, 2)

        def product(rows: ir.Value, columns: ir.Value) -> ir.Value:
            return self._add(node, "MatMulInteger", rows, columns, *zero_points)

        # Joining a step's new rows to the cache would copy all of it, so each gets a product of its own.
        join = made_by(operand(right), "Concat")
        if join and attribute(join, "axis") == _COLUMNS:
            products = self._add(node, "Concat", *(product(digits, piece) for piece in operands(join)), axis=-1)
        elif join and attribute(join, "axis") == _ROWS:
            past, new = operands(join)
            first, last, end, axes = (self._given(np.array([each])) for each in (0, -self._tokens, sys.maxsize, -1))
            of_past = product(self._add(node, "Slice", digits, first, last, axes), past)
            products = self._add(node, "Add", of_past, product(self._add(node, "Slice", digits, last, end, axes), new))
        else:
            products = product(digits, operand(right))
        total = self._add(node, "MatMul", self._given(places.astype(np.int32)), products)
        _become(node, "DequantizeLinear", total, self._given(weights(operand(left, 1)) * weights(operand(right, 1))))

    def softmax(self, node: ir.Node) -> None:
        """Its sum is taken in float64, whose rounding is lost again in float32."""
        axes = self._given(np.array([attribute(node, "axis")]))
        scores = operand(node)
        powers = self._add(node, "Exp", self._add(node, "Sub", scores, self._add(node, "ReduceMax", scores, axes)))
        total = self._add(node, "ReduceSum", self._add(node, "Cast", powers, to=ir.DataType.DOUBLE), axes)
        _become(node, "Div", powers, self._add(node, "Cast", total, to=ir.DataType.FLOAT))

    def _divided(self, node: ir.Node, integers: ir.Value, divisors: Array) -> ir.Value:
        rows = self._add(node, "Unsqueeze", integers, self._given(np.array([-2])))
        wide = self._add(node, "Cast", rows, to=ir.DataType.INT32)
        return self._add(node, "Div", wide, self._given(divisors[:, None].astype(np.int32)))

    def _bytes(self, node: ir.Node, digits: ir.Value) -> ir.Value:
        return self._add(node, "Cast", digits, to=ir.DataType.UINT8)  # which keeps the lowest byte

    def _product(self, node: ir.Node, *inputs: ir.Value) -> ir.Value:
        return self._add(node, "MatMulIntegerToFloat", *inputs, domain=CONTRIB_DOMAIN)

    def _replace(self, node: ir.Node, places: Array, products: ir.Value) -> None:
        """The MatMul stays, to sum the products by their places."""
        node.replace_input_with(0, self._given(places.astype(np.float32)))
        node.replace_input_with(1, products)

    def _add(self, before: ir.Node, op_type: str, *inputs: ir.Value, domain: str = "", **attributes: int) -> ir.Value:
        result = ir.Value(name=f"integer_form/{next(self._numbers)}")
        self._graph.insert_before(before, ir.node(op_type, inputs, attributes, domain=domain, outputs=[result]))
        return result

    def _given(self, array: Any) -> ir.Value:
        return constant_value(self._graph, f"integer_form/{content_digest(np.asarray(array))[:24]}", array)
