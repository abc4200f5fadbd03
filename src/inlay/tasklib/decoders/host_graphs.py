"""The two small graphs that stay on the CPU: one prepares a step's inputs, and one writes the cache."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from inlay.graph.builder import GraphBuilder
from inlay.models import interface
from inlay.models.config import DecoderConfig

_TOKENS = "tokens"
_INT64 = ir.DataType.INT64


def build_prepare(config: DecoderConfig, context_length: int) -> ir.Model:
    """The graph that turns token ids, with any padding last, into embeddings, RoPE rows, mask and cache rows.

    It keeps the position itself, through `start` and `next_start`: the one that onnxruntime-genai offers counts
    padding, and is off by one from the second chat turn.
    """
    graph = GraphBuilder("prepare")
    ids = graph.input(interface.INPUT_IDS, [1, _TOKENS], _INT64)
    start = graph.constant(interface.START, np.zeros(1, np.int64))
    graph.graph.inputs.append(start)
    zero = graph.constant("zero", np.int64(0))
    one = graph.constant("one", np.int64(1))

    is_real = graph.op("Cast", "real_flags", graph.op("GreaterOrEqual", "is_real", ids, zero), to=_INT64)
    real_count = graph.op("ReduceSum", "real_count", is_real, keepdims=0)
    graph.output(graph.op("Add", interface.NEXT_START, start, real_count), [1], _INT64)

    before_end = graph.op("Sub", "before_end", graph.op("Max", "some", real_count, one), graph.ints(1))
    graph.output(graph.op("Cast", interface.LAST, before_end, to=ir.DataType.INT32), [1], ir.DataType.INT32)

    offsets = graph.op("Range", "offsets", zero, graph.op("Size", "count", ids), one)
    positions = graph.op("Add", "positions", start, offsets)
    # Padding beyond the context lands on the last row, which no later token can exist to read.
    slots = graph.op("Min", "slots", positions, graph.ints(context_length - 1))
    slot_grid = graph.op("Unsqueeze", "slot_grid", slots, graph.ints(0, 1))

    graph.output(_embedded(graph, config, context_length, ids, slots), [1, _TOKENS, config.hidden_size])
    rope_rows = slot_grid
    table_length = context_length
    if config.factors_change_at(context_length):
        first_row = graph.constant(interface.FIRST_ROPE_ROW, np.zeros(1, np.int64))
        graph.graph.inputs.append(first_row)
        rope_rows = graph.op("Add", "rope_rows", slot_grid, first_row)
        table_length = 2 * context_length
    for number in range(len(config.ropes)):
        for name, table_name in ((interface.COS, interface.COS_TABLE), (interface.SIN, interface.SIN_TABLE)):
            table = graph.weight(interface.numbered(table_name, number), [table_length, config.head_size])
            looked_up = graph.op("Gather", interface.numbered(name, number), table, rope_rows)
            graph.output(looked_up, [1, 1, _TOKENS, config.head_size])
    for mask in _masks(graph, config, context_length, start, positions):
        graph.output(mask, [1, 1, "queries", "keys"])
    graph.output(_cache_rows(graph, config, slot_grid), [1, config.kv_heads, _TOKENS, 3], _INT64)
    return graph.model()


def _embedded(
    graph: GraphBuilder, config: DecoderConfig, context_length: int, ids: ir.Value, slots: ir.Value
) -> ir.Value:
    # Padding reads the table's last row, as the negative index that it is.
    table = graph.weight(interface.EMBEDDING_TABLE, [config.vocab_size, config.hidden_size])
    if not config.family.names.positions:
        return graph.op("Gather", interface.stream(0), table, ids)
    shifts = graph.constant(interface.SHIFTS, np.zeros(1, np.int64))
    shifts.shape = ir.Shape(["shifted"])
    graph.graph.inputs.append(shifts)
    learned = graph.weight(interface.POSITION_TABLE, [context_length, config.hidden_size])
    places = graph.op("Gather", "learned_positions", learned, graph.op("Add", "shifted_slots", slots, shifts))
    return graph.op("Add", interface.stream(0), graph.op("Gather", "token_rows", table, ids), places)


def _masks(
    graph: GraphBuilder, config: DecoderConfig, context_length: int, start: ir.Value, positions: ir.Value
) -> Iterator[ir.Value]:
    """A mask for each window. Its columns are the cache's rows and then the new tokens; its rows repeat for each head
    of a group."""
    cache_rows = graph.op(
        "Range",
        "cache_rows",
        graph.constant("zero", np.int64(0)),
        graph.constant("context_length", np.int64(context_length)),
        graph.constant("one", np.int64(1)),
    )
    is_written = graph.op("Less", "is_written", cache_rows, start)
    # A row not yet written gets a position later than any token's.
    held = graph.op("Where", "held_positions", is_written, cache_rows, graph.ints(2 * context_length))
    keys = graph.op("Concat", "key_positions", held, positions, axis=0)
    queries = graph.op("Unsqueeze", "query_positions", positions, graph.ints(0, 1, 3))
    is_earlier = graph.op("LessOrEqual", "is_earlier", keys, queries)
    opened = graph.constant("open", np.float32(0))
    repeats = graph.ints(1, 1, config.heads // config.kv_heads, 1)
    for number, window in enumerate(config.windows):
        visible = is_earlier
        if window:
            last_forgotten = graph.op("Sub", f"last_forgotten{number}", queries, graph.ints(window))
            is_recent = graph.op("Greater", f"is_recent{number}", keys, last_forgotten)
            visible = graph.op("And", f"is_visible{number}", is_earlier, is_recent)
        mask = graph.op("Where", f"head_mask{number}", visible, opened, graph.weight(interface.MASK_DEPTH, []))
        yield graph.op("Tile", interface.numbered(interface.MASK, number), mask, repeats)


def _cache_rows(graph: GraphBuilder, config: DecoderConfig, slot_grid: ir.Value) -> ir.Value:
    """ScatterND's indices: (0, head, position) for each new row."""
    heads = np.zeros((1, config.kv_heads, 1, 3), np.int64)
    heads[0, :, 0, 1] = np.arange(config.kv_heads)
    column = graph.op("Unsqueeze", "slot_column", slot_grid, graph.ints(3))
    positions = graph.op("Mul", "slot_indices", column, graph.ints(0, 0, 1))
    return graph.op("Add", interface.ROWS, graph.constant("head_indices", heads), positions)


def _key_cells(graph: GraphBuilder, config: DecoderConfig, context_length: int, rows: ir.Value) -> ir.Value:
    """ScatterND's indices for each value of each new key, where a head's keys lie as columns."""
    size = graph.ints(config.head_size)
    each_row = graph.op("Unsqueeze", "each_row", rows, graph.ints(3))
    head, position = graph.multi_op("Split", ["head", "position"], each_row, graph.ints(2, 1), axis=4)
    channels = graph.constant("channel_starts", np.arange(config.head_size, dtype=np.int64)[:, None] * context_length)
    flat = graph.op("Add", "flat", position, channels)
    heads = graph.op("Tile", "heads", head, graph.ints(1, 1, 1, config.head_size, 1))
    cell = graph.op("Div", "cell_row", flat, size), graph.op("Mod", "cell_column", flat, size)
    return graph.op("Concat", "key_cells", heads, *cell, axis=4)


def build_write(config: DecoderConfig, context_length: int, dtype: ir.DataType, *, keys_are_columns: bool) -> ir.Model:
    """The graph that writes the new rows into the cache: in place, where past and present share a buffer."""
    graph = GraphBuilder("write")
    rows = graph.input(interface.ROWS, [1, config.kv_heads, _TOKENS, 3], _INT64)
    whole = [1, config.kv_heads, context_length, config.head_size]
    indices = {"k": _key_cells(graph, config, context_length, rows) if keys_are_columns else rows, "v": rows}
    for cache in interface.cache_tensors(range(config.layers)):
        past = graph.input(cache.past, whole, dtype)
        new = graph.input(cache.new, [1, config.kv_heads, _TOKENS, config.head_size], dtype)
        graph.output(graph.op("ScatterND", cache.present, past, indices[cache.kind], new), whole, dtype)
    return graph.model()
