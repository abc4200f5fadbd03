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
from inlay.tflite.vocabulary import CLAMP_LIMITS, LAYERS


def _exact_gelu(x: Array) -> Array:
    result: Array = x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    return result


def _tanh_gelu(x: Array) -> Array:
    result: Array = x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return result


# In int8, these operators become look-up tables.
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "CEIL": np.ceil,
    "COS": np.cos,
    "EXP": np.exp,
    "FLOOR": np.floor,
    "GELU": _exact_gelu,
    "LOG": np.log,
    "ROUND": np.rint,
    "SIN": np.sin,
    "SQRT": np.sqrt,
    "SQUARE": np.square,
}
_UNBOUNDED = ("EXP", "LOG")


def for_tflm(file: Flatbuffer, on_cpu: Collection[Operator] | None = None) -> Flatbuffer:
    """The file with the operators that have no kernel rewritten: all of them, or only those that are `on_cpu`.

    Each new operator has the origin of the one that it stands for. One that cannot be rewritten stays.
    """
    taken_names = {tensor.name for tensor in file.tensors}
    operators = []
    for operator in file.operators:
        needs_kernel = on_cpu is None or operator in on_cpu
        if needs_kernel and what_is_lacking(operator):
            operators += _Rewriter(operator, taken_names).rewritten()
        else:
            operators.append(operator)
    return replace(file, operators=operators)


class _Rewriter:
    """Makes the operators that stand for one."""

    def __init__(self, operator: Operator, taken_names: set[str]) -> None:
        self._operator = operator
        self._taken_names = taken_names
        self._replacements: list[Operator] = []

    def rewritten(self) -> list[Operator]:
        operator = self._operator
        code = operator.code
        is_unary = len(operator.inputs) == len(operator.computed_inputs) == len(operator.outputs) == 1
        if code in _FUNCTIONS and is_unary and _is_in_int8(operator):
            self._look_up(operator.computed_inputs[0], operator.outputs[0])
        elif code in ("RELU_0_TO_1", "RELU_N1_TO_1") and is_unary:
            self._clamp(operator.computed_inputs[0], operator.outputs[0])
        elif code == "CONCATENATION" and len(operator.inputs) > MOST_JOINED:
            self._concatenate(operator.given_inputs, operator.options["axis"], operator.outputs[0])
        elif code == "TILE" and _keeps_its_rank(operator):
            self._tile(operator.given_inputs[0], operator.outputs[0])
        elif _can_run_in_float(operator):
            self._in_float()
        return self._replacements or [operator]

    def _look_up(self, x: Tensor, result: Tensor) -> None:
        """A function of one int8 is a table of 256. That is exact, and needs no floating point unit."""
        assert x.encoding is not None
        assert result.encoding is not None
        function = _FUNCTIONS[self._operator.code]
        if self._operator.options.get("approximate"):
            function = _tanh_gelu
        scale, zero_point = x.encoding
        arguments = (np.arange(-128, 128) - int(zero_point)) * float(scale)
        low, high = Encoding(*result.encoding).span
        with np.errstate(all="ignore"):  # Below 0, a root or a logarithm takes its least value.
            values = np.nan_to_num(function(arguments), nan=-np.inf).clip(low, high)

        table = Tensor.encoded(self._fresh_name("table"), [256], result.encoding, values)
        integers = Tensor(self._fresh_name("indices"), "int32", x.shape)
        indices = Tensor(self._fresh_name("indices"), "int32", x.shape)
        offset = Tensor.constant(self._fresh_name("offset"), np.array([128], np.int32))
        self._add("CAST", [x], integers)
        self._add("ADD", [integers, offset], indices, "Add")
        self._add("GATHER", [table, indices], result, "Gather")

    def _clamp(self, x: Tensor, result: Tensor) -> None:
        if x.encoding != result.encoding:
            x = self._add("QUANTIZE", [x], self._like(result), "Quantize")
        self._clip(x, CLAMP_LIMITS[self._operator.code], result)

    def _clip(self, x: Tensor, limits: tuple[float, float], result: Tensor) -> Tensor:
        low = self._limit_for(x, limits[0])
        high = self._limit_for(x, limits[1])
        raised = self._add("MAXIMUM", [x, low], self._like(x), "MaximumMinimum")
        return self._add("MINIMUM", [raised, high], result, "MaximumMinimum")

    def _limit_for(self, x: Tensor, limit: float) -> Tensor:
        """A constant of the type and the encoding that `x` has."""
        array = np.array([limit], np.float32)
        if x.encoding:
            return Tensor.encoded(self._fresh_name("limit"), [1], x.encoding, array)
        return Tensor.constant(self._fresh_name("limit"), array)

    def _concatenate(self, parts: Sequence[Tensor], axis: int, result: Tensor) -> Tensor:
        """More parts than one operator takes are first joined in groups."""
        while len(parts) > MOST_JOINED:
            joined_groups = []
            for start in range(0, len(parts), MOST_JOINED):
                group = parts[start : start + MOST_JOINED]
                if len(group) == 1:
                    joined_groups.append(group[0])
                    continue
                shape = list(result.shape)
                shape[axis] = sum(part.shape[axis] for part in group)
                joined_groups.append(self._concatenate(group, axis, self._like(result, shape)))
            parts = joined_groups
        return self._add("CONCATENATION", parts, result, "Concatenation", axis=axis)

    def _tile(self, x: Tensor, result: Tensor) -> None:
        """Concatenate copies along one axis after another."""
        axes = [axis for axis, size in enumerate(x.shape) if size != result.shape[axis]]
        if not axes:  # One operator must still make the result.
            axes = [0]
        for axis in axes:
            copies = [x] * (result.shape[axis] // x.shape[axis])
            if axis == axes[-1]:
                tiled = result
            else:
                tiled = self._like(result, (*result.shape[: axis + 1], *x.shape[axis + 1 :]))
            x = self._concatenate(copies, axis, tiled)

    def _in_float(self) -> None:
        """Run the operator's float kernel between DEQUANTIZE and QUANTIZE."""
        operator = self._operator
        floats = {}
        for tensor in (*operator.given_inputs, *operator.outputs):
            if tensor.scale is not None:
                floats[tensor] = tensor.in_float(self._fresh_name("float"))

        for tensor in dict.fromkeys(operator.computed_inputs):
            if tensor in floats:
                self._add("DEQUANTIZE", [tensor], floats[tensor])
        self._replacements.append(operator.substituted(floats))
        for tensor in operator.outputs:
            if not tensor.encoding:
                continue
            real = floats[tensor]
            if operator.code in _UNBOUNDED:  # QUANTIZE casts to an integer before it clamps, which overflows.
                real = self._clip(real, Encoding(*tensor.encoding).span, self._like(real))
            self._add("QUANTIZE", [real], tensor, "Quantize")

    def _add(self, code: str, inputs: Sequence[Tensor], result: Tensor, kind: str = "", **options: Any) -> Tensor:
        """Add an operator. `kind` is the name of its table of options, less "Options"."""
        operator = Operator(code, list(inputs), [result], options=options, origin=self._operator.origin)
        if kind:
            operator.options_name = f"{kind}Options"
        self._replacements.append(operator)
        return result

    def _like(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        return replace(tensor, name=self._fresh_name("step"), shape=tuple(shape or tensor.shape))

    def _fresh_name(self, label: str) -> str:
        name = f"{self._operator.label}/{label}"
        if name in self._taken_names:
            name += f"_{len(self._taken_names)}"
        self._taken_names.add(name)
        return name


def _is_in_int8(operator: Operator) -> bool:
    return all(tensor.dtype == "int8" and tensor.encoding for tensor in operator.activations)


def _keeps_its_rank(operator: Operator) -> bool:
    source = operator.inputs[0]
    return source is not None and len(source.shape) == len(operator.outputs[0].shape)


def _can_run_in_float(operator: Operator) -> bool:
    has_kernel = resolver_method(operator.code, is_custom=operator.is_custom) is not None
    return has_kernel and operator.code not in LAYERS and not has_state(operator)
