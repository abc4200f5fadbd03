"""Write the host's steps as a graph of standard operators, in a notation like NumPy's. Sizes may be open."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from inlay.graph.builder import Shape
from inlay.graph.values import dims, name_of

# A bundle's graphs have this opset or a later one, in which the host's steps mean the same.
_OPSET = 21
_END = np.iinfo(np.int64).max


class Expr:
    """A tensor of a `HostGraph`. Numbers and arrays that meet it in an operator take its type."""

    # NumPy leaves `array * expr` to this class.
    __array_ufunc__ = None

    def __init__(self, graph: HostGraph, value: ir.Value, dtype: npt.DTypeLike) -> None:
        self.graph = graph
        self.value = value
        self.dtype = np.dtype(dtype)

    def op(self, op_type: str, *others: Term, gives: npt.DTypeLike | None = None, **attributes: Any) -> Expr:
        """An operator whose first input is this tensor. Its result has the same type, unless it `gives` another."""
        inputs = [self, *(self.like(other) for other in others)]
        return self.graph.node(op_type, inputs, [gives or self.dtype], attributes)[0]

    def like(self, other: Term) -> Expr:
        return self.graph.tensor(other, self.dtype)

    def astype(self, dtype: npt.DTypeLike) -> Expr:
        if self.dtype == dtype:
            return self
        return self.op("Cast", gives=dtype, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def __add__(self, other: Term) -> Expr:
        return self.op("Add", other)

    def __sub__(self, other: Term) -> Expr:
        return self.op("Sub", other)

    def __rsub__(self, other: Term) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Term) -> Expr:
        return self.op("Mul", other)

    def __truediv__(self, other: Term) -> Expr:
        """A quotient of integers is rounded towards zero."""
        return self.op("Div", other)

    def __rtruediv__(self, other: Term) -> Expr:
        return self.like(other) / self

    def __matmul__(self, other: Term) -> Expr:
        return self.op("MatMul", other)

    def __lt__(self, other: Term) -> Expr:
        return self.op("Less", other, gives=bool)

    def __le__(self, other: Term) -> Expr:
        return self.op("LessOrEqual", other, gives=bool)

    def __gt__(self, other: Term) -> Expr:
        return self.op("Greater", other, gives=bool)

    def __ge__(self, other: Term) -> Expr:
        return self.op("GreaterOrEqual", other, gives=bool)

    def equals(self, other: Term) -> Expr:
        return self.op("Equal", other, gives=bool)

    def __and__(self, other: Term) -> Expr:
        return self.op("And", other)

    def __or__(self, other: Term) -> Expr:
        return self.op("Or", other)

    def __invert__(self) -> Expr:
        return self.op("Not")

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value until its graph runs")

    __radd__ = __add__
    __rmul__ = __mul__

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> Expr:
        """Each axis is indexed by itself: by a slice, by indices, or by a mask."""
        parts = index if isinstance(index, tuple) else (index,)
        result = self
        # The last axes go first, so that the numbers of the others still hold.
        for place, part in reversed(list(enumerate(parts))):
            axis = sum(earlier is not None for earlier in parts[:place])
            result = result._indexed(axis, part)
        return result

    def _indexed(self, axis: int, part: _Index) -> Expr:
        sizes = self.graph.sizes
        if part is None:
            return self.op("Unsqueeze", sizes(axis))
        if isinstance(part, slice):
            if part.start is None and part.stop is None:
                return self
            start = 0 if part.start is None else part.start
            stop = _END if part.stop is None else part.stop
            return self.op("Slice", sizes(start), sizes(stop), sizes(axis))
        indices = self.graph.tensor(part, np.int64)
        return self.op("Compress" if indices.dtype == bool else "Gather", indices, axis=axis)

    @property
    def rank(self) -> int:
        """Only that of a network's output is known."""
        assert self.value.shape is not None
        return len(self.value.shape)

    def shape(self) -> Expr:
        return self.op("Shape", gives=np.int64)

    def size(self, axis: int) -> Expr:
        return self.shape()[axis]

    def reshape(self, *sizes: Expr | int) -> Expr:
        return self.op("Reshape", self.graph.sizes(*sizes), allowzero=1)

    def transpose(self, *axes: int) -> Expr:
        return self.op("Transpose", perm=axes)

    def pad(self, before: Sequence[Expr | int], after: Sequence[Expr | int], value: Term = 0) -> Expr:
        """A negative amount cuts."""
        return self.op("Pad", self.graph.sizes(*before, *after), value)

    def floor(self) -> Expr:
        return self.op("Floor")

    def round(self) -> Expr:
        """A half goes to the even neighbour, as in Python."""
        return self.op("Round")

    def at_least(self, other: Term) -> Expr:
        return self.op("Max", other)

    def at_most(self, other: Term) -> Expr:
        return self.op("Min", other)

    def clip(self, low: Term, high: Term) -> Expr:
        return self.at_least(low).at_most(high)

    def sum(self, *axes: int) -> Expr:
        """This and the other reductions work on all axes if none is named."""
        return self._reduced("ReduceSum", axes)

    def mean(self, *axes: int) -> Expr:
        return self._reduced("ReduceMean", axes)

    def max(self, *axes: int) -> Expr:
        return self._reduced("ReduceMax", axes)

    def any(self, *axes: int) -> Expr:
        return self.astype(np.uint8).max(*axes).astype(bool)

    def all(self, *axes: int) -> Expr:
        return ~(~self).any(*axes)

    def _reduced(self, op_type: str, axes: Sequence[int]) -> Expr:
        if not axes:
            return self.op(op_type, keepdims=0)
        return self.op(op_type, self.graph.sizes(*axes), keepdims=0)

    def argmax(self, axis: int) -> Expr:
        return self.op("ArgMax", gives=np.int64, axis=axis, keepdims=0)

    def cumsum(self) -> Expr:
        return self.op("CumSum", self.graph.tensor(0, np.int64))

    def nonzero(self) -> Expr:
        """The places of a vector's true elements."""
        return self.op("NonZero", gives=np.int64)[0]

    def top(self, count: Expr | int, axis: int = 0) -> tuple[Expr, Expr]:
        """Up to so many of the largest values, in order, and their places. Of equal ones the earlier comes first."""
        wanted = self.size(axis).at_most(count).reshape(1)
        values, places = self.graph.node("TopK", [self, wanted], [self.dtype, np.int64], {"axis": axis})
        return values, places

    def arange(self) -> Expr:
        """The whole numbers from 0 that are below this one."""
        return self.like(0).op("Range", self, 1)

    def where(self, condition: Expr, otherwise: Term) -> Expr:
        """This tensor where the condition holds, and the other elsewhere."""
        return condition.op("Where", self, self.like(otherwise), gives=self.dtype)

    def either(self, condition: Expr, otherwise: Expr) -> Expr:
        """This tensor if a scalar holds, and else the other, which may have other sizes.

        Both are computed, as a provider is offered the branches of an If as graphs of their own, and could take them.
        """
        everything = self.graph.tensor(_END, np.int64)
        mine = self.reshape(-1)[: everything.where(condition, 0)]
        theirs = otherwise.reshape(-1)[: everything.where(~condition, 0)]
        return self.graph.concat([mine, theirs]).op("Reshape", self.shape().where(condition, otherwise.shape()))

    def checked(self, condition: Expr, fault: str) -> Expr:
        """The same tensor, which fails the run unless the condition holds.

        ONNX has no assertion. This takes an element that is not there, in a node whose name the runtime's error quotes.
        """
        zero = self.graph.sizes(0)[(~condition).astype(np.int64)]
        node = zero.value.producer()
        assert node is not None
        node.name = f"{fault} ({node.name})"
        same = self.op("Reshape", self.shape() + zero, allowzero=1)
        same.value.type = self.value.type
        same.value.shape = self.value.shape
        return same

    def finite(self, fault: str) -> Expr:
        """The same tensor, which fails the run if it holds NaN or an infinity."""
        if self.dtype.kind != "f":
            return self
        real = self.astype(np.float32)
        return self.checked((real - real).sum().equals(0), fault)


Term = Expr | npt.ArrayLike
_Index = Term | slice | None
# It puts a network into the graph: its inputs in, and its outputs out, by name.
RunNetwork = Callable[[Mapping[str, Expr]], Mapping[str, Expr]]


@dataclass(frozen=True)
class HostEdge:
    """An input or an output, as an application's developer is told of it."""

    name: str
    dtype: str
    shape: Shape
    meaning: str
    # A small error in the network's outputs makes only a small one in this output.
    is_steady: bool = False


class HostGraph:
    def __init__(self, taken_names: Collection[str] = ()) -> None:
        """The `taken_names` are those of the network that is to join the graph."""
        self.body = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name="task")
        # These are under the names that were asked for.
        self.inputs: dict[str, HostEdge] = {}
        self.outputs: dict[str, HostEdge] = {}
        self._taken_names = set(taken_names)
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Expr] = {}

    def input(self, name: str, dtype: npt.DTypeLike, shape: Shape, meaning: str) -> Expr:
        value = ir.val(self._free_name(name), ir.DataType.from_numpy(np.dtype(dtype)), shape)
        value.doc_string = meaning
        self.body.inputs.append(value)
        self.inputs[name] = _edge(value, shape)
        return Expr(self, value, dtype)

    def output(self, name: str, tensor: Expr, shape: Shape, meaning: str, *, is_steady: bool = False) -> None:
        """Doubles are given as floats."""
        if tensor.dtype == np.float64:
            tensor = tensor.astype(np.float32)
        value = tensor.op("Identity").value
        value.name = self._free_name(name)
        value.dtype = ir.DataType.from_numpy(tensor.dtype)
        value.shape = ir.Shape(shape)
        value.doc_string = meaning
        self.body.outputs.append(value)
        self.outputs[name] = _edge(value, shape, is_steady=is_steady)

    def pass_on(self, tensor: Expr, meaning: str) -> None:
        """Give one of the network's outputs as it is, under its own name."""
        value = tensor.value
        value.doc_string = meaning
        self.body.outputs.append(value)
        self.outputs[name_of(value)] = _edge(value, dims(value), is_steady=True)

    def _free_name(self, name: str) -> str:
        """The network's tensors keep their names, as a compiled stage finds them by those."""
        while name in self._taken_names:
            name = f"task_{name}"
        self._taken_names.add(name)
        return name

    def tensor(self, term: Term, dtype: npt.DTypeLike) -> Expr:
        """A constant of this type. A tensor of the graph stays as it is."""
        if isinstance(term, Expr):
            return term
        array = np.array(term, dtype)
        key = array.dtype.name, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self._initializer(ir.tensor(array), dtype)
        return self._constants[key]

    def strings(self, texts: Sequence[str]) -> Expr:
        encoded = [text.encode(errors="replace") for text in texts]
        return self._initializer(ir.StringTensor(encoded, shape=ir.Shape([len(encoded)])), object)

    def _initializer(self, tensor: ir.TensorProtocol, dtype: npt.DTypeLike) -> Expr:
        value = ir.val(f"host/constant{len(self.body.initializers)}", const_value=tensor)
        self.body.register_initializer(value)
        return Expr(self, value, dtype)

    def sizes(self, *sizes: Expr | int) -> Expr:
        """A vector of int64, from numbers and scalars."""
        numbers = [size for size in sizes if not isinstance(size, Expr)]
        if len(numbers) == len(sizes):
            return self.tensor(numbers, np.int64)
        return self.stack([self.tensor(size, np.int64).astype(np.int64) for size in sizes])

    def concat(self, tensors: Sequence[Expr], axis: int = 0) -> Expr:
        return tensors[0].op("Concat", *tensors[1:], axis=axis)

    def stack(self, tensors: Sequence[Expr], axis: int = 0) -> Expr:
        return self.concat([tensor.op("Unsqueeze", self.sizes(axis)) for tensor in tensors], axis)

    def node(
        self, op_type: str, inputs: Sequence[Expr], gives: Sequence[npt.DTypeLike], attributes: Mapping[str, Any]
    ) -> list[Expr]:
        name = f"host/{op_type}{len(self.body)}"
        outputs = [ir.Value(name=f"{name}:{number}") for number in range(len(gives))]
        self.body.append(ir.node(op_type, [tensor.value for tensor in inputs], attributes, outputs=outputs, name=name))
        return [Expr(self, value, dtype) for value, dtype in zip(outputs, gives, strict=True)]


def _edge(value: ir.Value, shape: Shape, *, is_steady: bool = False) -> HostEdge:
    assert value.dtype is not None
    dtype = "string" if value.dtype == ir.DataType.STRING else value.dtype.numpy().name
    return HostEdge(name_of(value), dtype, shape, value.doc_string or "", is_steady)
