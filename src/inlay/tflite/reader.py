"""A graph in the making, from a TFLite file's operators.

TFLite has the channels last, and ONNX first. An image stays in ONNX's order until some operator needs the file's own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.builder import GraphBuilder
from inlay.graph.infer import evaluate, infer_types
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.values import ORIGIN, ORIGINAL_OPERATOR, constant, dims, is_float, name_of
from inlay.tflite.names import UniqueNames
from inlay.tflite.objects import RESOURCE, Operator, Tensor

# The domain of the nodes whose operators are passed through.
DOMAIN = "tflite"
# The permutations that put an image's channels first, and last.
TO_FIRST = [0, 3, 1, 2]
TO_LAST = [0, 2, 3, 1]

ReaderOperand = ir.Value | Array | float | Sequence[int] | None


class Translated(NamedTuple):
    """The values that stand for an operator's outputs, and their layout."""

    results: Sequence[ir.Value]
    channels_first: bool = False


class Reader:
    """Holds the graph, and the value that stands for each tensor. `operator` is the one that is being translated."""

    def __init__(self, name: str, tensors: Sequence[Tensor]) -> None:
        self.builder = GraphBuilder(name)
        self.operator = Operator("", [], [])
        self._names = UniqueNames(tensor.name for tensor in tensors)
        self._inputs: dict[Tensor, ir.Value] = {}
        # Each tensor's values, by whether their channels are first. The first entry is the layout that it was made in.
        self._layouts: dict[Tensor, dict[bool, ir.Value]] = {}
        self._values_by_name: dict[str, ir.Value] = {}

    def add_input(self, tensor: Tensor) -> None:
        self._inputs[tensor] = self.builder.input(tensor.name, tensor.shape, real_type(tensor))

    def add_output(self, tensor: Tensor) -> None:
        value = self.value(tensor)
        if value.name != tensor.name:
            if tensor in self._inputs or tensor.data is not None:
                raise ValueError(f'output "{tensor.name}" is not computed')
            if value.producer() is None:
                value = self.op("Identity", value, folds=False)
            # The name moves to the output, from the value before its rounding or its transpose.
            self._values_by_name[tensor.name].name = self._names.claim(f"{tensor.name}/inner")
            value.name = tensor.name
        self.builder.graph.outputs.append(value)

    def op(self, op_type: str, *inputs: ReaderOperand, **attributes: Any) -> ir.Value:
        return self.multi_op(op_type, 1, *inputs, **attributes)[0]

    def multi_op(
        self, op_type: str, count: int, *inputs: ReaderOperand, folds: bool = True, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a node with `count` outputs.

        Arithmetic on shapes is worked out at once, as other operators' settings come from it.
        """
        graph = self.builder.graph
        origin = self.operator.origin
        name = self._names.claim(f"{origin}/{op_type}")
        outputs = [ir.Value(name=self._names.claim(f"{name}/out")) for _ in range(count)]
        operands = [self._as_value(given) for given in inputs]
        node = ir.node(op_type, operands, attributes, outputs=outputs, name=name, domain=domain)
        node.meta[ORIGIN] = origin
        node.meta[ORIGINAL_OPERATOR] = self.operator.code
        graph.opset_imports.setdefault(domain, 1)
        graph.append(node)
        infer_types(node)

        if not folds or domain or any(is_float(output) for output in outputs):
            return outputs
        arrays = evaluate(node)
        if not arrays:
            return outputs
        graph.remove(node, safe=True)
        return [self._constant(array) for array in arrays]

    def operand(self, index: int, *, channels_first: bool = False) -> ir.Value:
        """The `value` of one of the operator's inputs."""
        return self.value(self.operator.inputs[index], channels_first=channels_first)

    def value(self, tensor: Tensor | None, *, channels_first: bool = False) -> ir.Value:
        """The tensor's real numbers. Unless `channels_first`, its axes are in the file's order."""
        if tensor is None:
            raise ValueError("an operand is missing")
        if tensor.data is not None:
            if channels_first:
                return self.weights(tensor, TO_FIRST)
            return self.weights(tensor)

        if tensor not in self._layouts:
            if tensor not in self._inputs:
                raise ValueError(f'nothing makes the tensor "{tensor.name}" before it is read')
            self._layouts[tensor] = {False: self._with_qdq_pair(self._inputs[tensor], tensor)}
        layouts = self._layouts[tensor]
        if channels_first not in layouts:
            order = TO_FIRST if channels_first else TO_LAST
            layouts[channels_first] = self.op("Transpose", layouts[not channels_first], perm=order)
        return layouts[channels_first]

    def weights(self, tensor: Tensor | None, order: Sequence[int] | None = None) -> ir.Value:
        """The tensor's real numbers, with its axes in `order` if that is given.

        A constant is transposed at once, and first gets leading axes of size 1 until it has as many as `order`.
        """
        if tensor is None or tensor.data is None:
            value = self.value(tensor)
            if order:
                return self.op("Transpose", value, perm=list(order))
            return value

        order = order or range(tensor.data.ndim)
        added_axes = len(order) - tensor.data.ndim
        array = tensor.data.reshape((1,) * added_axes + tensor.shape).transpose(order)
        weight = tensor.weight()
        if weight is not None:
            axis = None
            if weight.axis is not None:
                axis = list(order).index(weight.axis + added_axes)
            return self._dequantized(replace(weight, integers=array, axis=axis))

        if array.dtype.kind == "f":
            if np.isnan(array).any():
                raise ValueError(f'weight "{tensor.name}" holds NaN')
            array = array.astype(np.float32)
        return self._constant(array)

    def setting(self, index: int) -> Array:
        """An operand that must be constant, such as the axes of a reduction."""
        array = constant(self.operand(index))
        if array is None:
            raise NotImplementedError("its settings are computed at run time")
        return array

    def option(self, name: str, default: Any = 0) -> Any:
        found = self.operator.options.get(name)
        if found is None:
            return default
        return found

    def shape(self, index: int = 0) -> tuple[int, ...]:
        """An operand's shape in the file's order. It adds no transpose to the graph."""
        tensor = self.operator.inputs[index]
        if tensor in self._layouts and False not in self._layouts[tensor]:
            return _shape_with_channels_last(self._layouts[tensor][True])
        if tensor is not None and tensor.data is not None:
            return tensor.shape
        return dims(self.value(tensor))

    def has_channels_first(self, tensors: Sequence[Tensor | None]) -> bool:
        """Whether an operator that can work in either order should take ONNX's.

        It should if all of its computed operands are images, and one of them was made in that order.
        """
        found = False
        for tensor in tensors:
            if tensor is None:
                continue
            if len(tensor.shape) > 4:
                return False
            if tensor.data is not None:
                continue
            if len(tensor.shape) != 4:
                return False
            if tensor in self._layouts:
                was_made_channels_first = next(iter(self._layouts[tensor]))
                found = found or was_made_channels_first
        return found

    def define(self, tensor: Tensor, value: ir.Value, *, channels_first: bool) -> None:
        """Let the value stand for an operator's output."""
        if channels_first:
            shape = _shape_with_channels_last(value)
        else:
            shape = dims(value)
        if tensor in self._layouts or tensor in self._inputs or tensor.data is not None:
            raise ValueError(f'the tensor "{tensor.name}" is made twice')
        if value.dtype != real_type(tensor) or (shape != tensor.shape and not tensor.open_axes):
            raise ValueError(f'"{tensor.name}" does not have the type or the shape that it is declared with')

        if name_of(value) in self.builder.graph.initializers and is_float(value):
            value = self.op("Identity", value)
        if value.producer() is not None:
            value.name = tensor.name
        self._values_by_name[tensor.name] = value
        self._layouts[tensor] = {channels_first: self._with_qdq_pair(value, tensor)}

    def _dequantized(self, weight: QuantizedWeight) -> ir.Value:
        integers = weight.integers
        zero_point = weight.zero_point
        if integers.dtype == np.int64:
            # This is the bias of a layer with 16-bit activations. ONNX dequantizes 32 bits at most, which most fit in.
            integers = integers.astype(np.int32)
            zero_point = zero_point.astype(np.int32)
            if not np.array_equal(integers, weight.integers):
                return self._constant(weight.real())
        if weight.axis is None:
            return self.op("DequantizeLinear", integers, weight.scale, zero_point)
        return self.op("DequantizeLinear", integers, weight.scale, zero_point, axis=weight.axis)

    def _with_qdq_pair(self, value: ir.Value, tensor: Tensor) -> ir.Value:
        """The value, rounded as the tensor holds it if that is quantized to 16 bits or fewer."""
        if tensor.scale is None or tensor.zero_point is None or tensor.zero_point.itemsize > 2:
            return value
        scale = self._constant(tensor.scale.reshape(()))
        zero_point = self._constant(tensor.zero_point.reshape(()))
        integers = self.op("QuantizeLinear", value, scale, zero_point, folds=False)
        return self.op("DequantizeLinear", integers, scale, zero_point)

    def _as_value(self, given: ReaderOperand) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, np.ndarray):
            return self._constant(given)
        if isinstance(given, float):
            return self._constant(np.array(given, np.float32))
        return self._constant(np.array(given, np.int64))

    def _constant(self, array: Array) -> ir.Value:
        return self.builder.constant(self._names.claim("constant"), np.array(array, order="C"))


def real_type(tensor: Tensor) -> ir.DataType:
    """The type of the value that stands for the tensor in a graph."""
    if tensor.dtype == RESOURCE:
        return ir.DataType.INT32
    if tensor.scale is not None or np.dtype(tensor.dtype).kind == "f":
        return ir.DataType.FLOAT
    return ir.DataType.from_numpy(np.dtype(tensor.dtype))


def _shape_with_channels_last(image: ir.Value) -> tuple[int, ...]:
    shape = dims(image)
    return tuple(shape[axis] for axis in TO_LAST)
