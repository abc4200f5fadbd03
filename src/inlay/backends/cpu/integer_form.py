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
# These are axes of the cache.
_ROWS = 2
_COLUMNS = 3
_MOVING = ("Concat", "Gather", "Reshape", "Split", "Transpose")


@dataclass(frozen=True)
class UnsignedMatrix:
    """A stored matrix, moved up by its zero point. Without VNNI, x86 saturates unsigned times signed bytes."""

    # The codes are uint8 [inputs, outputs].
    codes: Array
    zero_point: int
    # These are sums of the signed integers, as they were stored.
    column_sums: Array

    @classmethod
    def read(cls, tensor: ir.ExternalTensor) -> "UnsignedMatrix":
        # The file is read and not mapped, as mapped pages would stay in memory beside the copy.
        codes = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
        if tensor.dtype == ir.DataType.INT4:
            codes = np.stack([codes & 0xF, codes >> 4], axis=1).ravel()[: tensor.size]
        zero_point = 2 ** (tensor.dtype.bitwidth - 1)
        codes ^= zero_point
        codes = codes.reshape(tensor.shape.numpy())
        column_sums = codes.sum(axis=0, dtype=np.int32) - zero_point * len(codes)
        return cls(codes, zero_point, column_sums)


def compute_in_integers(graph: ir.Graph, matrices: dict[str, UnsignedMatrix], *, with_cache: bool) -> None:
    """Change the graph in place. It then names its matrices without holding them, and `matrices` gains any that it
    lacked. Without `with_cache`, attention stays in float32, which is faster. No other graph has to equal prefill."""
    writer = _ProductWriter(graph)
    for node in list(graph):
        if node.op_type in _MOVING:
            move_integers(node)
        elif node.op_type == "Softmax" and with_cache:
            writer.softmax(node)
        elif node.op_type == "MatMul":
            left = made_by(operand(node, 0), "DequantizeLinear")
            right = made_by(operand(node, 1), "DequantizeLinear")
            if not left or not right or _held_as(left) != ir.DataType.UINT16:
                continue
            stored = _symmetric_matrix(right)
            if stored is not None:
                name = name_of(operand(right))
                if name not in matrices:
                    matrices[name] = UnsignedMatrix.read(stored)
                writer.with_weights(node, left, right, matrices[name])
            elif with_cache and _held_as(right) == ir.DataType.UINT8:
                writer.with_cache(node, left, right)
    _remove_unused(graph)


def _remove_unused(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(is_used(value) for value in node.outputs):
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not is_used(value):
            del graph.initializers[name]


def move_integers(node: ir.Node) -> None:
    """Let a node that only moves values, from one encoding to the same, move their integers."""
    if node.op_type == "Concat":
        moved = node.inputs
    else:
        moved = node.inputs[:1]
    dequantizers = []
    for source in moved:
        dequantizer = made_by(source, "DequantizeLinear")
        if dequantizer is None:
            return
        dequantizers.append(dequantizer)
    quantizers = []
    for value in node.outputs:
        if value.is_graph_output():
            return
        for reader in value.consumers():
            if reader.op_type != "QuantizeLinear":
                return
            quantizers.append(reader)
    encodings = {tuple(converter.inputs[1:]) for converter in dequantizers + quantizers}
    if len(encodings) > 1:
        return

    for index, dequantizer in enumerate(dequantizers):
        node.replace_input_with(index, operand(dequantizer))
    for value in node.outputs:
        value.type = None
        value.shape = None
    for quantizer in quantizers:
        # It stays only to give an output its name.
        quantizer.op_type = "Identity"
        quantizer.resize_inputs(1)
        for reader, index in list(quantizer.outputs[0].uses()):
            reader.replace_input_with(index, operand(quantizer))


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
    if is_symmetric and attribute(dequantizing, "axis") == 1:
        return tensor
    return None


class _ProductWriter:
    """Replaces a MatMul by a product of bytes, stacked before the last axis, and the sum of those by their places.

    The product takes one zero point for all rows, so both bytes get the high byte of the activation's. A third term
    makes up for the difference from the low byte.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._tokens = dims(graph.inputs[0])[1]
        self._numbers = itertools.count()
        # Each activation is cut only once, though several matrices may read it.
        self._digits: dict[ir.Value, ir.Value] = {}

    def with_weights(self, node: ir.Node, left: ir.Node, right: ir.Node, matrix: UnsignedMatrix) -> None:
        """Replace a product with a stored matrix. The third term is known, and becomes the bias."""
        places = np.array([_BYTE, 1])
        activation = operand(left)
        activation_scale = operand(left, 1)
        high, low = divmod(int(weights(operand(left, 2))), _BYTE)
        scales = np.array(weights(operand(right, 1)))
        bias = matrix.column_sums * scales.astype(float) * weights(activation_scale) * (high - low) / places.sum()
        if activation not in self._digits:
            self._digits[activation] = self._lowest_bytes(node, self._divided(node, activation, places))
        products = self._add(
            node,
            "MatMulIntegerToFloat",
            self._digits[activation],
            ir.Value(name=operand(right).name),
            activation_scale,
            self._constant(scales),
            self._constant(np.uint8(high)),
            self._constant(np.uint8(matrix.zero_point)),
            self._constant(bias.astype(np.float32)),
            domain=CONTRIB_DOMAIN,
        )
        # The MatMul stays, to sum the products by their places.
        node.replace_input_with(0, self._constant(places.astype(np.float32)))
        node.replace_input_with(1, products)

    def with_cache(self, node: ir.Node, left: ir.Node, right: ir.Node) -> None:
        """Replace a product with the cache. The third term is the product of a row of the low byte."""
        high, low = divmod(int(weights(operand(left, 2))), _BYTE)
        # A term's digit is the activation over its divisor, plus its offset. Its product is multiplied by its place.
        places = [_BYTE, 1]
        divisors = [_BYTE, 1]
        offsets = [0, 0]
        if low != high:
            places.append(-1)
            divisors.append(_BYTE**2)
            offsets.append(low)
        digits = self._divided(node, operand(left), np.array(divisors))
        if any(offsets):
            digits = self._add(node, "Add", digits, self._constant(np.array(offsets, np.int32)[:, None]))
        digits = self._lowest_bytes(node, digits)

        zero_points = (self._constant(np.uint8(high)), operand(right, 2))
        products = self._cache_products(node, digits, operand(right), zero_points)
        total = self._add(node, "MatMul", self._constant(np.array(places, np.int32)), products)
        scale = weights(operand(left, 1)) * weights(operand(right, 1))
        _become(node, "DequantizeLinear", total, self._constant(scale))

    def softmax(self, node: ir.Node) -> None:
        """Spell out a Softmax. Its sum is taken in float64, whose rounding is lost again in float32."""
        axes = self._constant(np.array([attribute(node, "axis")]))
        scores = operand(node)
        largest = self._add(node, "ReduceMax", scores, axes)
        shifted = self._add(node, "Sub", scores, largest)
        powers = self._add(node, "Exp", shifted)
        wide_powers = self._add(node, "Cast", powers, to=ir.DataType.DOUBLE)
        wide_total = self._add(node, "ReduceSum", wide_powers, axes)
        total = self._add(node, "Cast", wide_total, to=ir.DataType.FLOAT)
        _become(node, "Div", powers, total)

    def _cache_products(
        self, node: ir.Node, digits: ir.Value, cache: ir.Value, zero_points: tuple[ir.Value, ir.Value]
    ) -> ir.Value:
        """Joining a step's new rows to the cache would copy all of it, so each gets a product of its own."""

        def product(rows: ir.Value, columns: ir.Value) -> ir.Value:
            # The digits have one more axis than the operand had, so any heads must move up by one to meet theirs.
            columns = self._add(node, "Unsqueeze", columns, self._constant(np.array([-3])))
            return self._add(node, "MatMulInteger", rows, columns, *zero_points)

        join = made_by(cache, "Concat")
        if join and attribute(join, "axis") == _COLUMNS:
            pieces = [product(digits, piece) for piece in operands(join)]
            return self._add(node, "Concat", *pieces, axis=-1)
        if join and attribute(join, "axis") == _ROWS:
            past, new = operands(join)
            start = self._constant(np.array([0]))
            first_new = self._constant(np.array([-self._tokens]))
            end = self._constant(np.array([sys.maxsize]))
            last_axis = self._constant(np.array([-1]))
            past_digits = self._add(node, "Slice", digits, start, first_new, last_axis)
            past_product = product(past_digits, past)
            new_digits = self._add(node, "Slice", digits, first_new, end, last_axis)
            new_product = product(new_digits, new)
            return self._add(node, "Add", past_product, new_product)
        return product(digits, cache)

    def _divided(self, node: ir.Node, integers: ir.Value, divisors: Array) -> ir.Value:
        rows = self._add(node, "Unsqueeze", integers, self._constant(np.array([-2])))
        wide = self._add(node, "Cast", rows, to=ir.DataType.INT32)
        return self._add(node, "Div", wide, self._constant(divisors[:, None].astype(np.int32)))

    def _lowest_bytes(self, node: ir.Node, digits: ir.Value) -> ir.Value:
        return self._add(node, "Cast", digits, to=ir.DataType.UINT8)

    def _add(self, before: ir.Node, op_type: str, *inputs: ir.Value, domain: str = "", **attributes: int) -> ir.Value:
        result = ir.Value(name=f"integer_form/{next(self._numbers)}")
        self._graph.insert_before(before, ir.node(op_type, inputs, attributes, domain=domain, outputs=[result]))
        return result

    def _constant(self, array: Any) -> ir.Value:
        return constant_value(self._graph, f"integer_form/{content_digest(np.asarray(array))[:24]}", array)
