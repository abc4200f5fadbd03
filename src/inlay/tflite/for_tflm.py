"""Write the operators for which TensorFlow Lite Micro has no kernel in terms of those for which it has."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inlay.graph.arrays import Array
from inlay.graph.encodings import Encoding
from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.state import has_state
from inlay.tflite.tflm_kernels import MOST_JOINED, resolver_method, what_is_lacking
from inlay.tflite.vocabulary import CLAMPS, LAYERS

_LIMITS = {code: limits for limits, code in CLAMPS.items()}
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "CEIL": np.ceil,
    "COS": np.cos,
    "EXP": np.exp,
    "FLOOR": np.floor,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "LOG": np.log,
    "ROUND": np.rint,
    "SIN": np.sin,
    "SQRT": np.sqrt,
    "SQUARE": np.square,
}
_UNBOUNDED = ("EXP", "LOG")


def for_tflm(file: Flatbuffer, on_cpu: Collection[Operator] | None = None) -> Flatbuffer:
    """The file with those of its operators rewritten that are `on_cpu`, or all, and have no kernel. Each new operator
    has the origin of the one that it stands for, and one that cannot be rewritten stays."""
    taken = {tensor.name for tensor in file.tensors}
    operators = []
    for operator in file.operators:
        is_lacking = (on_cpu is None or operator in on_cpu) and what_is_lacking(operator)
        operators += _Rewriter(operator, taken).rewritten() if is_lacking else [operator]
    return replace(file, operators=operators)


class _Rewriter:
    def __init__(self, operator: Operator, taken: set[str]) -> None:
        self._operator = operator
        self._taken = taken
        self._made: list[Operator] = []

    def rewritten(self) -> list[Operator]:
        operator = self._operator
        code = operator.code
        is_unary = len(operator.inputs) == len(operator.computed_inputs) == len(operator.outputs) == 1
        if code in _FUNCTIONS and is_unary and all(t.dtype == "int8" and t.encoding for t in operator.activations):
            self._look_up(*operator.activations)
        elif code in ("RELU_0_TO_1", "RELU_N1_TO_1") and is_unary:
            self._clamp(*operator.activations)
        elif code == "CONCATENATION" and len(operator.inputs) > MOST_JOINED:
            self._join([tensor for tensor in operator.inputs if tensor], operator.options["axis"], operator.outputs[0])
        elif code == "TILE" and (source := operator.inputs[0]) and len(source.shape) == len(operator.outputs[0].shape):
            self._tile(source, operator.outputs[0])
        elif resolver_method(code, is_custom=operator.is_custom) and code not in LAYERS and not has_state(operator):
            self._in_float()
        return self._made or [operator]

    def _look_up(self, x: Tensor, result: Tensor) -> None:
        """A function of one int8 is a table of 256. That is exact, and needs no floating point unit."""
        assert x.encoding is not None
        assert result.encoding is not None
        scale, zero_point = x.encoding
        real = (np.arange(-128, 128) - int(zero_point)) * float(scale)
        function = _tanh_gelu if self._operator.options.get("approximate") else _FUNCTIONS[self._operator.code]
        with np.errstate(all="ignore"):  # Below 0, a root or a logarithm takes its least value.
            values = np.nan_to_num(function(real), nan=-np.inf).clip(*Encoding(*result.encoding).span)
        table = Tensor.encoded(self._name("table"), [256], result.encoding, values)
        integers, indices = (Tensor(self._name("indices"), "int32", x.shape) for _ in range(2))
        self._add("CAST", [x], integers)
        self._add("ADD", [integers, Tensor.constant(self._name("offset"), np.array([128], np.int32))], indices, "Add")
        self._add("GATHER", [table, indices], result, "Gather")

    def _clamp(self, x: Tensor, result: Tensor) -> None:
        if x.encoding != result.encoding:
            x = self._add("QUANTIZE", [x], self._like(result), "Quantize")
        self._limit(x, _LIMITS[self._operator.code], result)

    def _limit(self, x: Tensor, limits: tuple[float, float], result: Tensor) -> Tensor:
        low, high = (
            Tensor.encoded(self._name("limit"), [1], x.encoding, each)
            if x.encoding
            else Tensor.constant(self._name("limit"), each)
            for each in np.array(limits, np.float32).reshape(2, 1)
        )
        x = self._add("MAXIMUM", [x, low], self._like(x), "MaximumMinimum")
        return self._add("MINIMUM", [x, high], result, "MaximumMinimum")

    def _join(self, parts: Sequence[Tensor], axis: int, result: Tensor) -> Tensor:
        def joined(group: Sequence[Tensor]) -> Tensor:
            shape = list(result.shape)
            shape[axis] = sum(part.shape[axis] for part in group)
            return group[0] if len(group) == 1 else self._join(group, axis, self._like(result, shape))

        while len(parts) > MOST_JOINED:
            parts = [joined(parts[start : start + MOST_JOINED]) for start in range(0, len(parts), MOST_JOINED)]
        return self._add("CONCATENATION", parts, result, "Concatenation", axis=axis)

    def _tile(self, x: Tensor, result: Tensor) -> None:
        *others, last = [axis for axis, size in enumerate(x.shape) if size != result.shape[axis]] or [0]
        for axis in (*others, last):
            shape = (*result.shape[: axis + 1], *x.shape[axis + 1 :])
            copies = [x] * (result.shape[axis] // x.shape[axis])
            x = self._join(copies, axis, result if axis == last else self._like(result, shape))

    def _in_float(self) -> None:
        operator = self._operator
        quantized = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor and tensor.scale is not None]
        floats = {tensor: tensor.in_float(self._name("float")) for tensor in quantized}
        for tensor in dict.fromkeys(operator.computed_inputs):
            if tensor in floats:
                self._add("DEQUANTIZE", [tensor], floats[tensor])
        self._made.append(operator.substituted(floats))
        for tensor in operator.outputs:
            if tensor.encoding:
                real = floats[tensor]
                if operator.code in _UNBOUNDED:  # QUANTIZE casts to an integer before it clamps, which overflows.
                    real = self._limit(real, Encoding(*tensor.encoding).span, self._like(real))
                self._add("QUANTIZE", [real], tensor, "Quantize")

    def _add(self, code: str, inputs: Sequence[Tensor], result: Tensor, kind: str = "", **options: Any) -> Tensor:
        name = f"{kind}Options" if kind else None
        self._made.append(Operator(code, list(inputs), [result], name, options, origin=self._operator.origin))
        return result

    def _like(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        return replace(tensor, name=self._name("step"), shape=tuple(shape or tensor.shape))

    def _name(self, label: str) -> str:
        name = f"{self._operator.label}/{label}"
        name += f"_{len(self._taken)}" * (name in self._taken)
        self._taken.add(name)
        return name


def _tanh_gelu(x: Array) -> Array:
    result: Array = x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return result
