"""Replace one node by others. New nodes get their shapes, or are folded, as they are made."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.builder import CONTRIB_DOMAIN
from inlay.graph.infer import evaluate, infer_types, permutation, working_on
from inlay.graph.operators import RESHAPES, multiply_adds
from inlay.graph.quantized import QuantizedWeight, quantized_weight
from inlay.graph.values import (
    GIVEN_WEIGHT,
    KEPT,
    ORIGIN,
    dims,
    has_used_outputs,
    is_float,
    is_static,
    is_used,
    name_of,
    node_outputs,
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
# A rewrite returns what stands for the node's outputs, or None if it does not apply.
Rewrite = Callable[[ir.Node, "Editor"], Replacement]
# These are keys of a graph's `meta`.
_NAMES = "names"
_WORK = "work"


def unique_name(graph: ir.Graph, wanted: str) -> str:
    """Reserve the wanted name, with a number after it if a node or a tensor has it already."""
    if _NAMES not in graph.meta:
        nodes = list(ir.traversal.RecursiveGraphIterator(graph))
        values = [*graph.inputs, *graph.initializers.values(), *node_outputs(nodes)]
        names = [name_of(node) for node in nodes] + [name_of(value) for value in values]
        graph.meta[_NAMES] = dict.fromkeys(names, 1)

    # Each name that is taken has the last number that was put after it.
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


def _count_work(graph: ir.Graph, node: ir.Node, sign: int) -> None:
    """Count a node as added, with a sign of 1, or as removed, with -1."""
    work, weights = work_added(graph)
    work += sign * multiply_adds(node)
    for value in operands(node):
        if value.const_value is not None and is_float(value):
            weights += sign * value.const_value.size
    graph.meta[_WORK] = work, weights


def remove_dead(graph: ir.Graph, nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Remove those of `nodes` that nothing reads, and whatever only they read."""
    waiting = list(nodes)
    removed = []
    while waiting:
        node = waiting.pop()
        if node.graph is not graph or has_used_outputs(node, 0):
            continue
        read = reads(node)
        _count_work(graph, node, -1)
        _detach_inputs(node)
        graph.remove(node)
        removed.append(node)
        for value in read:
            producer = value.producer()
            if producer is not None:
                waiting.append(producer)
            elif not is_used(value) and value.graph is graph:
                graph.initializers.pop(name_of(value), None)
    return removed


def _detach_inputs(node: ir.Node) -> None:
    """Let neither the node nor those in its branches or its loop body count as readers of anything."""
    for reader in ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node])):
        for index in range(len(reader.inputs)):
            reader.replace_input_with(index, None)


class Editor:
    """Adds the nodes that are to replace one node, just before it. `finish` makes the change, or takes it back."""

    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        self.graph = node.graph
        self._node = node
        self._added: list[ir.Node] = []
        self._constants: list[ir.Value] = []

    def constant(self, array: Array | ir.TensorProtocol) -> ir.Value:
        """A tensor is taken as it is, so several graphs can share it."""
        name = unique_name(self.graph, f"{self._node.name}/constant")
        value = ir.val(name, const_value=ir.tensor(array))
        self.graph.register_initializer(value)
        self._constants.append(value)
        return value

    def given_weight(self, weight: QuantizedWeight) -> ir.Value:
        """A constant of real numbers that keeps the integers in which it came."""
        value = self.constant(weight.real())
        value.meta[GIVEN_WEIGHT] = weight
        return value

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Python floats become float32 constants, and ints and lists of them int64 ones."""
        return self.multi_op(op_type, 1, *inputs, **attributes)[0]

    def multi_op(self, op_type: str, count: int, *inputs: Operand, **attributes: Any) -> Sequence[ir.Value]:
        """Add a node with `count` outputs. An attribute that is None is left out."""
        return self._add("", op_type, count, inputs, attributes)

    def contrib_op(self, op_type: str, count: int, *inputs: Operand, **attributes: Any) -> Sequence[ir.Value]:
        """The same for one of ONNX Runtime's own operators, in the place of another of those."""
        return self._add(CONTRIB_DOMAIN, op_type, count, inputs, attributes)

    def _add(
        self, domain: str, op_type: str, count: int, inputs: Sequence[Operand], attributes: dict[str, Any]
    ) -> Sequence[ir.Value]:
        name = unique_name(self.graph, f"{origin(self._node)}/{op_type}")
        outputs = [ir.Value(name=unique_name(self.graph, f"{name}/out")) for _ in range(count)]
        values = [self._as_value(given) for given in inputs]
        attributes = {key: value for key, value in attributes.items() if value is not None}
        node = ir.node(op_type, values, attributes, outputs=outputs, name=name, domain=domain)
        self.adopt(node)
        constants = self.folded(node)
        if constants:
            return constants
        return outputs

    def adopt(self, node: ir.Node) -> None:
        node.meta[ORIGIN] = origin(self._node)
        self.graph.insert_before(self._node, node)
        self._added.append(node)
        infer_types(node)
        _count_work(self.graph, node, 1)

    def folded(self, node: ir.Node) -> list[ir.Value] | None:
        """Constants for the node's results, if they are the same at every run."""
        weight = quantized_weight(node)
        if weight is not None:
            return [self.given_weight(weight)]
        arrays = evaluate(node)
        if arrays is None:
            return None
        values = [self.constant(array) for array in arrays]
        if not node.inputs:
            return values

        # A weight that came quantized keeps its integers when it is only rearranged.
        given = operand(node).meta.get(GIVEN_WEIGHT)
        if given is not None and node.op_type == "Transpose":
            values[0].meta[GIVEN_WEIGHT] = given.transposed(permutation(node))
        elif given is not None and node.op_type in RESHAPES:
            values[0].meta[GIVEN_WEIGHT] = given.reshaped(arrays[0].shape)
        return values

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """The tensor in this shape. Reshapes that lead up to it are skipped."""
        while not value.meta.get(KEPT):
            earlier = value.producer()
            if earlier is None or earlier.op_type not in RESHAPES or not is_static(operand(earlier)):
                break
            value = operand(earlier)
        if dims(value) == tuple(shape):
            return value
        if 0 in shape:
            return self.op("Reshape", value, list(shape), allowzero=1)
        return self.op("Reshape", value, list(shape))

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        """A Transpose, merged with one just before it, or a reshape where only axes of size 1 move."""
        earlier = privately_made_by(value, "Transpose")
        if earlier is not None:
            value = operand(earlier)
            order = [permutation(earlier)[axis] for axis in order]
        long_axes = [axis for axis in order if dims(value)[axis] != 1]
        if long_axes == sorted(long_axes):
            return self.reshape(value, [dims(value)[axis] for axis in order])
        return self.op("Transpose", value, perm=list(order))

    def move_axis(self, value: ir.Value, source: int, destination: int) -> ir.Value:
        order = list(range(rank(value)))
        destination %= len(order)
        moved = order.pop(source)
        order.insert(destination, moved)
        return self.transpose(value, order)

    def slice(self, value: ir.Value, axis: int, start: int, stop: int, step: int = 1) -> ir.Value:
        if len(range(start, stop, step)) == dims(value)[axis]:
            return value
        return self.op("Slice", value, [start], [stop], [axis], [step])

    def take(self, value: ir.Value, axis: int, indices: Array) -> ir.Value:
        """A Gather, or a Slice where that does the same."""
        first = int(indices[0])
        last = int(indices[-1])
        step = 1
        if len(indices) > 1:
            step = int(indices[1]) - first
        if step > 0 and (np.diff(indices) == step).all():
            return self.slice(value, axis, first, last + 1, step)
        return self.op("Gather", value, indices.astype(np.int64), axis=axis)

    def split(self, value: ir.Value, axis: int, sizes: Sequence[int]) -> list[ir.Value]:
        parts = []
        start = 0
        for size in sizes:
            parts.append(self.slice(value, axis, start, start + size))
            start += size
        return parts

    def concat(self, values: Sequence[Operand], axis: int) -> ir.Value:
        first = values[0]
        if len(values) == 1 and isinstance(first, ir.Value):
            return first
        return self.op("Concat", *values, axis=axis)

    def finish(self, replacement: Replacement) -> Change:
        """Put the replacement in the node's place, or undo all if there is none."""
        maybe_dead = list(self._added)
        if replacement is not None:
            if isinstance(replacement, ir.Value):
                replacement = [replacement]
            for old, new in zip(self._node.outputs, replacement, strict=False):
                if new is not None and is_used(old):
                    self._replace_output(old, new)
            assert not any(map(is_used, results(self._node))), self._node.name
            maybe_dead = [*self._added, self._node]

        removed = remove_dead(self.graph, maybe_dead)
        for value in self._constants:
            if not is_used(value):
                self.graph.initializers.pop(name_of(value), None)
        added = [node for node in self._added if node.graph is not None]
        return Change(added, removed)

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """A tensor whose name must survive gives it to the new one, or to a copy if that cannot be renamed."""
        name_must_survive = old.is_graph_output() or (old.meta.get(KEPT) and new.const_value is None)
        can_be_renamed = new.producer() in self._added and not new.is_graph_output() and not new.meta.get(KEPT)
        if name_must_survive and not can_be_renamed:
            copy = ir.node("Identity", [new], name=unique_name(self.graph, f"{origin(self._node)}/Identity"))
            new = copy.outputs[0]
            new.name = unique_name(self.graph, f"{copy.name}/out")
            self.adopt(copy)
            can_be_renamed = True
        if can_be_renamed:
            new.name = old.name
            new.meta[KEPT] = old.meta.get(KEPT)
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def _as_value(self, given: Operand) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, np.ndarray | np.generic):
            array = np.asarray(given)
            if array.dtype == np.float64:
                array = array.astype(np.float32)
        elif isinstance(given, float):
            array = np.array(given, np.float32)
        else:
            array = np.array(given, np.int64)
        return self.constant(array)


def apply(rewrite: Rewrite, node: ir.Node) -> Change | None:
    """Apply a rewrite to the node. Returns the change, or None if the rewrite does not fit."""
    editor = Editor(node)
    with working_on(node):
        replacement = rewrite(node, editor)
        change = editor.finish(replacement)
    if replacement is None:
        return None
    return change
