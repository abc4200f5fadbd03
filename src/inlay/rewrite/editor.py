"""Replace one node by others. New nodes get their shapes, or are folded, as they are made."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.infer import evaluate, infer_types, permutation, working_on
from inlay.graph.operators import RESHAPES, multiply_adds
from inlay.graph.values import (
    GIVEN_WEIGHT,
    KEPT,
    ORIGIN,
    dims,
    is_float,
    is_static,
    is_used,
    name_of,
    operand,
    operands,
    origin,
    privately_made_by,
    rank,
    reads,
    results,
)

Operand = ir.Value | Array | np.generic | float | Sequence[int] | None
Replacement = ir.Value | Sequence[ir.Value | None] | None
# It returns what stands for the node's outputs, or None if it does not apply.
Rewrite = Callable[[ir.Node, "Editor"], Replacement]
_NAMES = "names"
_WORK = "work"


def unique_name(graph: ir.Graph, wanted: str) -> str:
    if _NAMES not in graph.meta:
        nodes = list(ir.traversal.RecursiveGraphIterator(graph))
        values = (*graph.inputs, *graph.initializers.values(), *(value for node in nodes for value in node.outputs))
        graph.meta[_NAMES] = dict.fromkeys((*map(name_of, nodes), *map(name_of, values)), 1)
    taken = graph.meta[_NAMES]
    name = wanted
    while name in taken:
        taken[wanted] += 1
        name = f"{wanted}_{taken[wanted]}"
    taken[name] = 1
    return name


class Change(NamedTuple):
    added: list[ir.Node]
    removed: list[ir.Node]


def work_added(graph: ir.Graph) -> tuple[int, int]:
    """The multiply-adds and the weights that editors have added to the graph so far, less those that they removed."""
    counts: tuple[int, int] = graph.meta.get(_WORK, (0, 0))
    return counts


def _count(graph: ir.Graph, node: ir.Node, sign: int) -> None:
    work, held = work_added(graph)
    own = sum(value.const_value.size for value in operands(node) if value.const_value is not None and is_float(value))
    graph.meta[_WORK] = work + sign * multiply_adds(node), held + sign * own


def remove_dead(graph: ir.Graph, nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Remove those of `nodes` that nothing reads, and whatever only they read."""
    waiting = list(nodes)
    removed = []
    while waiting:
        node = waiting.pop()
        if node.graph is not graph or any(map(is_used, node.outputs)):
            continue
        read = reads(node)
        _count(graph, node, -1)
        for inner in ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node])):
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
        graph.remove(node)
        removed.append(node)
        for value in read:
            if (producer := value.producer()) is not None:
                waiting.append(producer)
            elif not is_used(value) and value.graph is graph:
                graph.initializers.pop(name_of(value), None)
    return removed


class Editor:
    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        self.graph = node.graph
        self._node = node
        self._added: list[ir.Node] = []
        self._constants: list[ir.Value] = []

    def constant(self, array: Array) -> ir.Value:
        name = unique_name(self.graph, f"{self._node.name}/constant")
        value = ir.val(name, const_value=ir.tensor(array))
        self.graph.register_initializer(value)
        self._constants.append(value)
        return value

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Python floats become float32 constants, and ints and lists of them int64 ones."""
        return self.multi_op(op_type, 1, *inputs, **attributes)[0]

    def multi_op(self, op_type: str, count: int, *inputs: Operand, **attributes: Any) -> Sequence[ir.Value]:
        name = unique_name(self.graph, f"{origin(self._node)}/{op_type}")
        outputs = [ir.Value(name=unique_name(self.graph, f"{name}/out")) for _ in range(count)]
        given = {key: value for key, value in attributes.items() if value is not None}
        node = ir.node(op_type, [self._value(each) for each in inputs], given, outputs=outputs, name=name)
        self.adopt(node)
        return self.folded(node) or outputs

    def adopt(self, node: ir.Node) -> None:
        node.meta[ORIGIN] = origin(self._node)
        self.graph.insert_before(self._node, node)
        self._added.append(node)
        infer_types(node)
        _count(self.graph, node, 1)

    def folded(self, node: ir.Node) -> list[ir.Value] | None:
        """Constants for the node's results, if they are the same at every run."""
        arrays = evaluate(node)
        if arrays is None:
            return None
        values = [self.constant(array) for array in arrays]
        if node.inputs and (given := operand(node).meta.get(GIVEN_WEIGHT)):
            if node.op_type == "Transpose":
                values[0].meta[GIVEN_WEIGHT] = given.transposed(permutation(node))
            elif node.op_type in RESHAPES:
                values[0].meta[GIVEN_WEIGHT] = given.reshaped(arrays[0].shape)
        return values

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        while (earlier := value.producer()) and earlier.op_type in RESHAPES and not value.meta.get(KEPT):
            if not is_static(operand(earlier)):
                break
            value = operand(earlier)
        if dims(value) == tuple(shape):
            return value
        return self.op("Reshape", value, list(shape), allowzero=1 if 0 in shape else None)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        if earlier := privately_made_by(value, "Transpose"):
            value = operand(earlier)
            order = [permutation(earlier)[axis] for axis in order]
        moved = [axis for axis in order if dims(value)[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(value, [dims(value)[axis] for axis in order])
        return self.op("Transpose", value, perm=list(order))

    def move_axis(self, value: ir.Value, source: int, destination: int) -> ir.Value:
        order = list(range(rank(value)))
        order.insert(destination % len(order), order.pop(source))
        return self.transpose(value, order)

    def slice(self, value: ir.Value, axis: int, start: int, stop: int, step: int = 1) -> ir.Value:
        if len(range(start, stop, step)) == dims(value)[axis]:
            return value
        return self.op("Slice", value, [start], [stop], [axis], [step])

    def take(self, value: ir.Value, axis: int, indices: Array) -> ir.Value:
        """A Gather, or a Slice where that does the same."""
        first = int(indices[0])
        steps = set(np.diff(indices).tolist()) or {1}
        if len(steps) == 1 and min(steps) > 0:
            return self.slice(value, axis, first, int(indices[-1]) + 1, min(steps))
        return self.op("Gather", value, indices.astype(np.int64), axis=axis)

    def split(self, value: ir.Value, axis: int, sizes: Sequence[int]) -> list[ir.Value]:
        ends = list(itertools.accumulate(sizes))
        return [self.slice(value, axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]

    def concat(self, values: Sequence[Operand], axis: int) -> ir.Value:
        only = values[0]
        return only if len(values) == 1 and isinstance(only, ir.Value) else self.op("Concat", *values, axis=axis)

    def finish(self, replacement: Replacement) -> Change:
        """Put the replacement in the node's place, or undo all if there is none."""
        if replacement is not None:
            values = [replacement] if isinstance(replacement, ir.Value) else replacement
            for old, new in zip(self._node.outputs, values, strict=False):
                if new is not None and is_used(old):
                    self._stand_in(old, new)
            assert not any(map(is_used, results(self._node))), self._node.name
        removed = remove_dead(self.graph, [*self._added, *([] if replacement is None else [self._node])])
        for value in self._constants:
            if not is_used(value):
                self.graph.initializers.pop(name_of(value), None)
        return Change([node for node in self._added if node.graph is not None], removed)

    def _stand_in(self, old: ir.Value, new: ir.Value) -> None:
        named = old.is_graph_output() or (old.meta.get(KEPT) and new.const_value is None)
        fresh = new.producer() in self._added and not new.is_graph_output() and not new.meta.get(KEPT)
        if named and not fresh:
            copy = ir.node("Identity", [new], name=unique_name(self.graph, f"{origin(self._node)}/Identity"))
            copy.outputs[0].name = unique_name(self.graph, f"{copy.name}/out")
            self.adopt(copy)
            new = copy.outputs[0]
            fresh = True
        if fresh:
            new.name = old.name
            new.meta[KEPT] = old.meta.get(KEPT)
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def _value(self, given: Operand) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, np.ndarray | np.generic):
            return self.constant(np.asarray(given, np.float32 if given.dtype == np.float64 else None))
        return self.constant(np.array(given, np.float32 if isinstance(given, float) else np.int64))


def apply(rewrite: Rewrite, node: ir.Node) -> Change | None:
    """Apply a rewrite to the node. Returns the change, or None if the rewrite does not fit."""
    editor = Editor(node)
    with working_on(node):
        replacement = rewrite(node, editor)
        change = editor.finish(replacement)
    return None if replacement is None else change
