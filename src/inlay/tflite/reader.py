"""A graph in the making, from a TFLite file's operators.

TFLite has the channels last, and ONNX first. An image stays in ONNX's order until some operator needs the file's own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.builder import GraphBuilder
from inlay.graph.infer import evaluate, infer_types
from inlay.graph.values import ORIGIN, ORIGINAL_OPERATOR, constant, dims, is_float, name_of
from inlay.tflite.objects import RESOURCE, Operator, Tensor

DOMAIN = "tflite"  # of the operators that are passed through
TO_FIRST = [0, 3, 1, 2]
TO_LAST = [0, 2, 3, 1]
Operand = ir.Value | Array | float | Sequence[int] | None


class Reader:
    def __init__(self, name: str, tensors: Sequence[Tensor]) -> None:
        self.builder = GraphBuilder(name)
        self.operator = Operator("", [], [])
        self._taken = dict.fromkeys((tensor.name for tensor in tensors), 1)
        self._inputs: dict[Tensor, ir.Value] = {}
        self._values: dict[Tensor, dict[bool, ir.Value]] = {}  # by whether the channels are first
        self._named: dict[str, ir.Value] = {}

    def add_input(self, tensor: Tensor) -> None:
        self._inputs[tensor] = self.builder.input(tensor.name, tensor.shape, real_type(tensor))

    def add_output(self, tensor: Tensor) -> None:
        value = self.value(tensor)
        if value.name != tensor.name:
            if tensor in self._inputs or tensor.data is not None:
                raise ValueError(f'output "{tensor.name}" is not computed')
            if value.producer() is None:
                value = self.op("Identity", value, folds=False)
            self._named[tensor.name].name = self._fresh(f"{tensor.name}/inner")
            value.name = tensor.name
        self.builder.graph.outputs.append(value)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.multi_op(op_type, 1, *inputs, **attributes)[0]

    def multi_op(
        self, op_type: str, count: int, *inputs: Operand, folds: bool = True, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        """Arithmetic on shapes is worked out at once, as other operators' settings come from it."""
        graph = self.builder.graph
        source = self.operator.origin
        name = self._fresh(f"{source}/{op_type}")
        outputs = [ir.Value(name=self._fresh(f"{name}/out")) for _ in range(count)]
        node = ir.node(op_type, list(map(self._operand, inputs)), attributes, outputs=outputs, name=name, domain=domain)
        node.meta.update({ORIGIN: source, ORIGINAL_OPERATOR: self.operator.code})
        graph.opset_imports.setdefault(domain, 1)
        graph.append(node)
        infer_types(node)
        if folds and not domain and not any(map(is_float, outputs)) and (arrays := evaluate(node)):
            graph.remove(node, safe=True)
            return list(map(self._constant, arrays))
        return outputs

    def value(self, tensor: Tensor | None, *, first: bool = False) -> ir.Value:
        """The tensor's real numbers, with the channels last as in the file, or `first`."""
        if tensor is None:
            raise ValueError("an operand is missing")
        if tensor.data is not None:
            return self.weights(tensor, TO_FIRST if first else None)
        if tensor in self._inputs and tensor not in self._values:
            self._values[tensor] = {False: self._rounded(self._inputs[tensor], tensor)}
        if tensor not in self._values:
            raise ValueError(f'nothing makes the tensor "{tensor.name}" before it is read')
        forms = self._values[tensor]
        if first not in forms:
            forms[first] = self.op("Transpose", forms[not first], perm=TO_FIRST if first else TO_LAST)
        return forms[first]

    def weights(self, tensor: Tensor | None, order: Sequence[int] | None = None) -> ir.Value:
        """A constant's array, with its axes in `order` if that is given. It first gets as many axes as that has."""
        if tensor is None or tensor.data is None:
            return self.op("Transpose", self.value(tensor), perm=list(order)) if order else self.value(tensor)
        lacking = len(order) - tensor.data.ndim if order else 0
        array = tensor.data.reshape((1,) * lacking + tensor.shape).transpose(order or range(tensor.data.ndim))
        if (weight := tensor.weight()) is None:
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise ValueError(f'weight "{tensor.name}" holds NaN')
            return self._constant(array.astype(np.float32) if array.dtype.kind == "f" else array)
        axis = {} if weight.axis is None else {"axis": list(order or range(array.ndim)).index(weight.axis + lacking)}
        if array.dtype != np.int64:
            return self.op("DequantizeLinear", array, weight.scale, weight.zero_point, **axis)
        # The bias of a layer with 16-bit activations. ONNX restores 32 bits at most, which most such biases fit in.
        if np.array_equal(narrow := array.astype(np.int32), array):
            return self.op("DequantizeLinear", narrow, weight.scale, weight.zero_point.astype(np.int32), **axis)
        return self._constant(replace(weight, integers=array, axis=axis.get("axis")).real())

    def setting(self, index: int) -> Array:
        array = constant(self.value(self.operator.inputs[index]))
        if array is None:
            raise NotImplementedError("its settings are computed at run time")
        return array

    def option(self, name: str, default: Any = 0) -> Any:
        found = self.operator.options.get(name)
        return default if found is None else found

    def shape(self, index: int = 0) -> tuple[int, ...]:
        tensor = self.operator.inputs[index]
        if tensor in self._values and False not in self._values[tensor]:
            return tuple(dims(self._values[tensor][True])[axis] for axis in TO_LAST)
        return tensor.shape if tensor and tensor.data is not None else dims(self.value(tensor))

    def has_channels_first(self, tensors: Sequence[Tensor | None]) -> bool:
        """Whether an operator that can work in either order should take ONNX's."""
        varying = [tensor for tensor in tensors if tensor and tensor.data is None]
        if any(len(tensor.shape) != 4 for tensor in varying) or any(each and len(each.shape) > 4 for each in tensors):
            return False
        return any(next(iter(self._values.get(tensor, [False]))) for tensor in varying)

    def define(self, tensor: Tensor, value: ir.Value, *, first: bool) -> None:
        shape = tuple(dims(value)[axis] for axis in TO_LAST) if first else dims(value)
        if tensor in self._values or tensor in self._inputs or tensor.data is not None:
            raise ValueError(f'the tensor "{tensor.name}" is made twice')
        if value.dtype != real_type(tensor) or (shape != tensor.shape and not tensor.open_axes):
            raise ValueError(f'"{tensor.name}" does not have the type or the shape that it is declared with')
        if name_of(value) in self.builder.graph.initializers and is_float(value):
            value = self.op("Identity", value)
        if value.producer() is not None:
            value.name = tensor.name
        self._named[tensor.name] = value
        self._values[tensor] = {first: self._rounded(value, tensor)}

    def _rounded(self, value: ir.Value, tensor: Tensor) -> ir.Value:
        if tensor.scale is None or tensor.zero_point is None or tensor.zero_point.itemsize > 2:
            return value
        parameters = self._constant(tensor.scale.reshape(())), self._constant(tensor.zero_point.reshape(()))
        return self.op("DequantizeLinear", self.op("QuantizeLinear", value, *parameters, folds=False), *parameters)

    def _operand(self, given: Operand) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, np.ndarray):
            return self._constant(given)
        return self._constant(np.array(given, np.float32 if isinstance(given, float) else np.int64))

    def _constant(self, array: Array) -> ir.Value:
        return self.builder.constant(self._fresh("constant"), np.array(array, order="C"))

    def _fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 1
        return name


def real_type(tensor: Tensor) -> ir.DataType:
    if tensor.dtype == RESOURCE:
        return ir.DataType.INT32
    is_real = tensor.scale is not None or np.dtype(tensor.dtype).kind == "f"
    return ir.DataType.FLOAT if is_real else ir.DataType.from_numpy(np.dtype(tensor.dtype))
