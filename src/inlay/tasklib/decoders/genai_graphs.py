"""The graphs through which onnxruntime-genai writes and reads the caches, on the CPU. Inlay's runtime needs neither.

genai holds every layer's keys and values in buffers of one shape, as long as the context. The ring of a sliding cache
lies at the start of each head's part of such a buffer.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.builder import GraphBuilder
from inlay.models import interface
from inlay.models.states import StateSpec

_TOKENS = "tokens"


def build_read(caches: Sequence[StateSpec], context_length: int) -> ir.Model:
    """The graph that copies each sliding cache's ring out of its buffer."""
    graph = GraphBuilder("read")
    for cache, names in zip(caches, _names(caches), strict=True):
        if cache.window is None:
            continue
        buffer = graph.input(names.past, _buffer_shape(cache, context_length), _dtype(cache))
        ring = graph.op("Slice", cache.input, buffer, graph.ints(0), graph.ints(cache.window), graph.ints(2))
        graph.output(ring, cache.input_shape(context_length), _dtype(cache))
    return graph.model()


def build_write(caches: Sequence[StateSpec], context_length: int) -> ir.Model:
    """The graph that writes the new rows into the buffers: in place, where past and present share one."""
    graph = GraphBuilder("write")
    whole = _buffer_shape(caches[0], context_length)
    _, kv_heads, _, head_size = whole
    indices = {}
    for window in dict.fromkeys(cache.window for cache in caches):
        rows = graph.input(interface.cache_rows(window), [1, kv_heads, _TOKENS, 3], ir.DataType.INT64)
        indices[window, "rows"] = rows
        if caches[0].layout == "columns_declared_as_rows":
            indices[window, caches[0].layout] = _key_cells(graph, rows, head_size, window or context_length)
    for cache, names in zip(caches, _names(caches), strict=True):
        past = graph.input(names.past, whole, _dtype(cache))
        new = graph.input(cache.output, [1, kv_heads, _TOKENS, head_size], _dtype(cache))
        present = graph.op("ScatterND", names.present, past, indices[cache.window, cache.layout], new)
        graph.output(present, whole, _dtype(cache))
    return graph.model()


def _key_cells(graph: GraphBuilder, rows: ir.Value, head_size: int, columns: int) -> ir.Value:
    """ScatterND's indices for each value of each new key, where a head's keys lie as so many columns."""
    name = rows.name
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


def _names(caches: Sequence[StateSpec]) -> list[interface.CacheTensor]:
    return interface.cache_tensors(range(len(caches) // 2))


def _buffer_shape(cache: StateSpec, context_length: int) -> tuple[int, ...]:
    return cache.unwindowed().input_shape(context_length)


def _dtype(cache: StateSpec) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(cache.dtype))
