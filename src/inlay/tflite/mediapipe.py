"""MediaPipe's custom operators become built-in ones, which every runtime and compiler knows.

Their options are the bytes of C structs of 32-bit integers, which start with the padding and the two strides.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inlay.graph.arrays import Array
from inlay.tflite.names import UniqueNames
from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.vocabulary import SAME, VALID

_PADDINGS = {1: SAME, 2: VALID}
# MediaPipe holds the place of a maximum as a float, this much above the whole number.
_INDEX_OFFSET = 0.1


def with_builtin_operators(file: Flatbuffer) -> Flatbuffer:
    """An operator in a form that MediaPipe's own models do not have stays a custom one."""
    names = UniqueNames(tensor.name for tensor in file.tensors)
    operators = []
    for operator in file.operators:
        builtins = _Builtins(operator, names)
        is_in_float = all(tensor.dtype == "float32" for tensor in (*operator.given_inputs, *operator.outputs))
        if operator.is_custom and operator.code in _REWRITES and is_in_float:
            _REWRITES[operator.code](operator, builtins)
        operators += builtins.operators or [operator]
    return replace(file, operators=operators)


class _Builtins:
    """Collects the operators that stand for one."""

    def __init__(self, custom: Operator, names: UniqueNames) -> None:
        self.operators: list[Operator] = []
        self._custom = custom
        self._names = names
        content = custom.custom_options or b""
        self.numbers: list[int] = np.frombuffer(content, "<i4", len(content) // 4).tolist()

    def constant(self, array: Array) -> Tensor:
        return Tensor.constant(self._names.claim(f"{self._custom.label}/constant"), array)

    def tensor(self, shape: Sequence[int], dtype: str = "float32") -> Tensor:
        return Tensor(self._names.claim(f"{self._custom.label}/step"), dtype, tuple(shape))

    def add(self, code: str, inputs: Sequence[Tensor], result: Tensor, kind: str = "", **options: Any) -> Tensor:
        """`kind` is the name of the operator's table of options, less "Options"."""
        options_name = f"{kind}Options" if kind else None
        self.operators.append(Operator(code, list(inputs), [result], options_name, options, origin=self._custom.origin))
        return result

    def enlarged(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        size = self.constant(np.array(shape[1:3], np.int32))
        return self.add("RESIZE_NEAREST_NEIGHBOR", [x, size], self.tensor(shape), "ResizeNearestNeighbor")

    def ones_where_equal(self, x: Tensor, other: Tensor) -> Tensor:
        is_equal = self.add("EQUAL", [x, other], self.tensor(x.shape, "bool"))
        return self.add("CAST", [is_equal], self.tensor(x.shape))


def _transposed_convolution(operator: Operator, builtins: _Builtins) -> None:
    if len(operator.given_inputs) != 3 or len(operator.outputs) != 1 or len(builtins.numbers) < 3:
        return
    x, weights, bias = operator.given_inputs
    (result,) = operator.outputs
    padding, stride_w, stride_h = builtins.numbers[:3]
    if padding not in _PADDINGS:
        return
    shape = builtins.constant(np.array(result.shape, np.int32))
    options = {"padding": _PADDINGS[padding], "strideW": stride_w, "strideH": stride_h}
    builtins.add("TRANSPOSE_CONV", [shape, weights, x, bias], result, "TransposeConv", **options)
    builtins.operators[-1].version = 3


def _places_in_windows(builtins: _Builtins, large: Tensor, small: Tensor) -> Array | None:
    """Each pixel's number in its window, if the windows just tile the large image and no activation follows."""
    if len(builtins.numbers) < 6 or len(large.shape) != 4 or len(small.shape) != 4:
        return None
    _, stride_w, stride_h, width, height, activation = builtins.numbers[:6]
    batch, rows, columns, channels = small.shape
    tiles = (stride_h, stride_w) == (height, width) and large.shape == (batch, rows * height, columns * width, channels)
    if activation or not tiles:
        return None
    window = np.arange(height * width, dtype=np.float32).reshape(1, height, width, 1)
    return np.tile(window, (1, rows, columns, 1))


def _pool_with_places(operator: Operator, builtins: _Builtins) -> None:
    if len(operator.given_inputs) != 1 or len(operator.outputs) != 2:
        return
    (x,) = operator.given_inputs
    maxima, indices = operator.outputs
    places = _places_in_windows(builtins, x, maxima)
    if places is None:
        return
    _, width, height = builtins.numbers[:3]
    window = {"padding": VALID, "strideW": width, "strideH": height, "filterWidth": width, "filterHeight": height}
    builtins.add("MAX_POOL_2D", [x], maxima, "Pool2D", **window)

    # Of several equal maxima the first counts, so each has a rank that falls with its place.
    count = width * height
    is_a_maximum = builtins.ones_where_equal(x, builtins.enlarged(maxima, x.shape))
    ranks = builtins.add("MUL", [is_a_maximum, builtins.constant(count - places)], builtins.tensor(x.shape), "Mul")
    best = builtins.add("MAX_POOL_2D", [ranks], builtins.tensor(maxima.shape), "Pool2D", **window)
    builtins.add("SUB", [builtins.constant(np.array([count + _INDEX_OFFSET], np.float32)), best], indices, "Sub")


def _unpool(operator: Operator, builtins: _Builtins) -> None:
    if len(operator.given_inputs) != 2 or len(operator.outputs) != 1:
        return
    x, indices = operator.given_inputs
    (result,) = operator.outputs
    places = _places_in_windows(builtins, result, x)
    if places is None:
        return
    whole = builtins.add("FLOOR", [indices], builtins.tensor(indices.shape))
    is_the_place = builtins.ones_where_equal(builtins.enlarged(whole, result.shape), builtins.constant(places))
    builtins.add("MUL", [builtins.enlarged(x, result.shape), is_the_place], result, "Mul")


_REWRITES: dict[str, Callable[[Operator, _Builtins], None]] = {
    "Convolution2DTransposeBias": _transposed_convolution,
    "MaxPoolingWithArgmax2D": _pool_with_places,
    "MaxUnpooling2D": _unpool,
}
