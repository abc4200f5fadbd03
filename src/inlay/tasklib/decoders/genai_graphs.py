"""The graphs through which onnxruntime-genai reads and writes the states, on the CPU. Inlay's runtime needs neither.

genai holds each layer's keys and values in buffers that are as long as the context. The ring of a sliding cache lies
at the start of each head's part of such a buffer. A state of a fixed size is not genai's to hold: its own slots for
those start as zero bytes, which is not the zero of a quantized state. It is forwarded from one step to the next.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.builder import GraphBuilder
from inlay.models import interface
from inlay.models.states import StateSpec

_TOKENS = "tokens"


def build_read(states: Sequence[StateSpec], context_length: int) -> ir.Model:
    """The graph that copies each sliding cache's ring out of its buffer, and gives each state of a fixed size."""
    graph = GraphBuilder("read")
    for state in states:
        if state.has_fixed_size:
            read = _forwarded_or_zero(graph, state, context_length)
        elif state.window:
            buffer = graph.input(state.cache_names.past, _buffer_shape(state, context_length), _dtype(state))
            read = graph.op("Slice", state.input, buffer, graph.ints(0), graph.ints(state.window), graph.ints(2))
        else:
            continue
        graph.output(read, state.input_shape(context_length), _dtype(state))
    return graph.model()


def build_write(states: Sequence[StateSpec], context_length: int) -> ir.Model:
    """The graph that writes the new rows into the buffers, in place where past and present share one, and moves each
    window on."""
    graph = GraphBuilder("write")
    caches = [state for state in states if state.is_cache]
    indices = _CacheIndices(graph, caches, context_length)
    for cache in caches:
        whole = _buffer_shape(cache, context_length)
        _, kv_heads, _, head_size = whole
        past = graph.input(cache.cache_names.past, whole, _dtype(cache))
        new = graph.input(cache.output, [1, kv_heads, _TOKENS, head_size], _dtype(cache))
        present = graph.op("ScatterND", cache.cache_names.present, past, indices.of(cache), new)
        graph.output(present, whole, _dtype(cache))

    windows = [state for state in states if state.kind == "window"]
    if windows:
        last = graph.op("Cast", "last_real", graph.input(interface.LAST, [1], ir.DataType.INT32), to=ir.DataType.INT64)
        real_tokens = graph.op("Add", "real_count", last, graph.ints(1))
        for window in windows:
            _move_window(graph, window, real_tokens, context_length)
    return graph.model()


def _forwarded_or_zero(graph: GraphBuilder, state: StateSpec, context_length: int) -> ir.Value:
    """Before the first step nothing has been forwarded, so the input has its default: one zero, spread over all."""
    shape = state.input_shape(context_length)
    name = interface.forwarded(state.input)
    forwarded = graph.optional_input(name, np.full([1] * len(shape), state.zero_point, state.dtype))
    forwarded.shape = ir.Shape([f"{name}.axis{axis}" for axis in range(len(shape))])
    return graph.op("Expand", state.input, forwarded, graph.ints(*shape))


def _move_window(graph: GraphBuilder, window: StateSpec, real_tokens: ir.Value, context_length: int) -> None:
    """As many of the oldest rows leave as there are real tokens, so the padding's rows never enter."""
    shape = window.input_shape(context_length)
    axis = window.token_axis
    new_shape: list[int | str] = list(shape)
    new_shape[axis] = _TOKENS
    past = graph.input(window.input, shape, _dtype(window))
    new = graph.input(window.output, new_shape, _dtype(window))
    name = interface.moved_on(window.input)
    joined = graph.op("Concat", f"{name}.joined", past, new, axis=axis)
    end = graph.op("Add", f"{name}.end", real_tokens, graph.ints(shape[axis]))
    graph.output(graph.op("Slice", name, joined, real_tokens, end, graph.ints(axis)), shape, _dtype(window))


class _CacheIndices:
    """ScatterND's indices for the new rows. Caches of the same form share theirs."""

    def __init__(self, graph: GraphBuilder, caches: Sequence[StateSpec], context_length: int) -> None:
        self._graph = graph
        self._context_length = context_length
        self._most_heads = most_kv_heads(caches)
        self._rows = {}
        for window in dict.fromkeys(cache.window for cache in caches):
            shape = (1, self._most_heads, _TOKENS, 3)
            self._rows[window] = graph.input(interface.cache_rows(window), shape, ir.DataType.INT64)
        self._known: dict[tuple[object, ...], ir.Value] = {}

    def of(self, cache: StateSpec) -> ir.Value:
        form = cache.window, cache.shape, cache.layout
        if form not in self._known:
            self._known[form] = self._work_out(cache)
        return self._known[form]

    def _work_out(self, cache: StateSpec) -> ir.Value:
        graph = self._graph
        name = f"places_of_{cache.output}"
        _, kv_heads, length, head_size = cache.input_shape(self._context_length)
        rows = self._rows[cache.window]
        if kv_heads < self._most_heads:
            rows = graph.op("Slice", name, rows, graph.ints(0), graph.ints(kv_heads), graph.ints(1))
        if cache.layout == "columns_declared_as_rows":
            return _key_cells(graph, name, rows, head_size, length)
        return rows


def most_kv_heads(states: Sequence[StateSpec]) -> int:
    return max(state.input_shape(1)[1] for state in states if state.is_cache)


def _key_cells(graph: GraphBuilder, name: str, rows: ir.Value, head_size: int, columns: int) -> ir.Value:
    """ScatterND's indices for each value of each new key, where a head's keys lie as so many columns."""
    size = graph.ints(head_size)
    each_row = graph.op("Unsqueeze", f"{name}.each", rows, graph.ints(3))
    head, place = graph.multi_op("Split", [f"{name}.head", f"{name}.place"], each_row, graph.ints(2, 1), axis=4)
    channel_starts = graph.constant(f"{name}.starts", np.arange(head_size, dtype=np.int64)[:, None] * columns)
    in_its_column = graph.op("Add", f"{name}.in_its_column", place, channel_starts)
    # A key whose place is past the last column is not to be kept, and must not land in the next channel.
    is_kept = graph.op("Less", f"{name}.is_kept", place, graph.ints(columns))
    flat = graph.op("Where", f"{name}.flat", is_kept, in_its_column, graph.ints(columns * head_size))
    heads = graph.op("Tile", f"{name}.heads", head, graph.ints(1, 1, 1, head_size, 1))
    row = graph.op("Div", f"{name}.cell_row", flat, size)
    column = graph.op("Mod", f"{name}.cell_column", flat, size)
    return graph.op("Concat", f"{name}.cells", heads, row, column, axis=4)


def _buffer_shape(cache: StateSpec, context_length: int) -> tuple[int, ...]:
    return cache.unwindowed().input_shape(context_length)


def _dtype(state: StateSpec) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(state.dtype))
