"""The two small graphs that stay on the CPU: one prepares a step's inputs, and one writes the cache."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.builder import GraphBuilder
from inlay.models import interface
from inlay.models.config import DecoderConfig
from inlay.models.states import StateSpec

_TOKENS = "tokens"
_INT64 = ir.DataType.INT64


def build_prepare(
    config: DecoderConfig, context_length: int, *, repeats_masks: bool, with_cache_rows: bool
) -> ir.Model:
    """The graph that turns token ids, with any padding last, into all that the layers read but for their states.

    It keeps the position itself, through `start` and `next_start`: the one that onnxruntime-genai offers counts
    padding, and is off by one from the second chat turn. `with_cache_rows` adds what the graph of `build_write` reads.
    """
    graph = GraphBuilder("prepare")
    ids = graph.input(interface.INPUT_IDS, [1, _TOKENS], _INT64)
    start = _optional_input(graph, interface.START)
    zero = graph.constant("zero", np.int64(0))
    one = graph.constant("one", np.int64(1))

    is_real = graph.op("GreaterOrEqual", "is_real", ids, zero)
    real_flags = graph.op("Cast", "real_flags", is_real, to=_INT64)
    real_count = graph.op("ReduceSum", "real_count", real_flags, keepdims=0)
    graph.output(graph.op("Add", interface.NEXT_START, start, real_count), [1], _INT64)

    at_least_one = graph.op("Max", "some", real_count, one)
    last = graph.op("Sub", "before_end", at_least_one, graph.ints(1))
    graph.output(graph.op("Cast", interface.LAST, last, to=ir.DataType.INT32), [1], ir.DataType.INT32)

    count = graph.op("Size", "count", ids)
    offsets = graph.op("Range", "offsets", zero, count, one)
    positions = graph.op("Add", "positions", start, offsets)
    # Padding beyond the context lands on the last row, which no later token can exist to read.
    slots = graph.op("Min", "slots", positions, graph.ints(context_length - 1))
    slot_grid = graph.op("Unsqueeze", "slot_grid", slots, graph.ints(0, 1))

    graph.output(_embedded(graph, config, context_length, ids, slots), [1, _TOKENS, config.hidden_size])
    _add_rope_rows(graph, config, context_length, slot_grid)
    if config.masks:
        _add_masks(graph, config, context_length, start, positions, repeats_masks=repeats_masks)
    if config.has_recurrent_states:
        column = graph.op("Unsqueeze", "real_column", is_real, graph.ints(2))
        graph.output(graph.op("Cast", interface.REAL_TOKENS, column, to=ir.DataType.FLOAT), [1, _TOKENS, 1])
    if with_cache_rows:
        _add_cache_rows(graph, config.specs[0].kv_heads, slot_grid)
    return graph.model()


def _optional_input(graph: GraphBuilder, name: str) -> ir.Value:
    """Add an input that is 0 unless it is fed."""
    value = graph.constant(name, np.zeros(1, np.int64))
    graph.graph.inputs.append(value)
    return value


def _embedded(
    graph: GraphBuilder, config: DecoderConfig, context_length: int, ids: ir.Value, slots: ir.Value
) -> ir.Value:
    # Padding reads the table's last row, as the negative index that it is.
    table = graph.weight(interface.EMBEDDING_TABLE, [config.vocab_size, config.hidden_size])
    if not config.family.names.positions:
        return graph.op("Gather", interface.stream(0), table, ids)
    shifts = _optional_input(graph, interface.SHIFTS)
    shifts.shape = ir.Shape(["shifted"])
    position_table = graph.weight(interface.POSITION_TABLE, [context_length, config.hidden_size])
    shifted_slots = graph.op("Add", "shifted_slots", slots, shifts)
    position_rows = graph.op("Gather", "learned_positions", position_table, shifted_slots)
    token_rows = graph.op("Gather", "token_rows", table, ids)
    return graph.op("Add", interface.stream(0), token_rows, position_rows)


def _add_rope_rows(graph: GraphBuilder, config: DecoderConfig, context_length: int, slot_grid: ir.Value) -> None:
    rows = slot_grid
    table_length = context_length
    if config.factors_change_at(context_length):
        first_row = _optional_input(graph, interface.FIRST_ROPE_ROW)
        rows = graph.op("Add", "rope_rows", slot_grid, first_row)
        table_length = 2 * context_length
    for number, (rope, _) in enumerate(config.ropes):
        for name, table_name in ((interface.COS, interface.COS_TABLE), (interface.SIN, interface.SIN_TABLE)):
            table = graph.weight(interface.numbered(table_name, number), [table_length, rope.head_size])
            looked_up = graph.op("Gather", interface.numbered(name, number), table, rows)
            graph.output(looked_up, [1, 1, _TOKENS, rope.head_size])


def _add_masks(
    graph: GraphBuilder,
    config: DecoderConfig,
    context_length: int,
    start: ir.Value,
    positions: ir.Value,
    *,
    repeats_masks: bool,
) -> None:
    """A mask's columns are the cache's rows and then the new tokens."""
    zero = graph.constant("zero", np.int64(0))
    end = graph.constant("context_length", np.int64(context_length))
    one = graph.constant("one", np.int64(1))
    cache_rows = graph.op("Range", "cache_rows", zero, end, one)
    is_written = graph.op("Less", "is_written", cache_rows, start)
    # A row not yet written gets a position later than any token's.
    held = graph.op("Where", "held_positions", is_written, cache_rows, graph.ints(2 * context_length))
    keys = graph.op("Concat", "key_positions", held, positions, axis=0)
    queries = graph.op("Unsqueeze", "query_positions", positions, graph.ints(0, 1, 3))
    is_earlier = graph.op("LessOrEqual", "is_earlier", keys, queries)
    opened = graph.constant("open", np.float32(0))
    for number, (window, group_size) in enumerate(config.masks):
        is_visible = is_earlier
        if window:
            last_forgotten = graph.op("Sub", f"last_forgotten{number}", queries, graph.ints(window))
            is_recent = graph.op("Greater", f"is_recent{number}", keys, last_forgotten)
            is_visible = graph.op("And", f"is_visible{number}", is_earlier, is_recent)
        name = interface.numbered(interface.MASK, number)
        closed = graph.weight(interface.MASK_DEPTH, [])
        if repeats_masks:
            of_a_head = graph.op("Where", f"head_mask{number}", is_visible, opened, closed)
            mask = graph.op("Tile", name, of_a_head, graph.ints(1, 1, group_size, 1))
        else:
            mask = graph.op("Where", name, is_visible, opened, closed)
        graph.output(mask, [1, 1, "queries", "keys"])


def _add_cache_rows(graph: GraphBuilder, kv_heads: int, slot_grid: ir.Value) -> None:
    """These are ScatterND's indices: (0, head, position) for each new row."""
    heads = np.zeros((1, kv_heads, 1, 3), np.int64)
    heads[0, :, 0, 1] = np.arange(kv_heads)
    column = graph.op("Unsqueeze", "slot_column", slot_grid, graph.ints(3))
    positions = graph.op("Mul", "slot_indices", column, graph.ints(0, 0, 1))
    rows = graph.op("Add", interface.ROWS, graph.constant("head_indices", heads), positions)
    graph.output(rows, [1, kv_heads, _TOKENS, 3], _INT64)


def build_write(caches: Sequence[StateSpec], context_length: int) -> ir.Model:
    """The graph that writes the new rows into the caches: in place, where past and present share a buffer.

    It is for onnxruntime-genai, so the states must be every layer's keys and values, all of one shape.
    """
    graph = GraphBuilder("write")
    whole = caches[0].input_shape(context_length)
    _, kv_heads, _, head_size = whole
    rows = graph.input(interface.ROWS, [1, kv_heads, _TOKENS, 3], _INT64)
    indices = {"rows": rows}
    if caches[0].layout == "columns_declared_as_rows":
        indices["columns_declared_as_rows"] = _key_cells(graph, head_size, context_length, rows)
    all_names = interface.cache_tensors(range(len(caches) // 2))
    for cache, names in zip(caches, all_names, strict=True):
        dtype = ir.DataType.from_numpy(np.dtype(cache.dtype))
        past = graph.input(cache.input, whole, dtype)
        new = graph.input(cache.output, [1, kv_heads, _TOKENS, head_size], dtype)
        graph.output(graph.op("ScatterND", names.present, past, indices[cache.layout], new), whole, dtype)
    return graph.model()


def _key_cells(graph: GraphBuilder, head_size: int, context_length: int, rows: ir.Value) -> ir.Value:
    """ScatterND's indices for each value of each new key, where a head's keys lie as columns."""
    size = graph.ints(head_size)
    each_row = graph.op("Unsqueeze", "each_row", rows, graph.ints(3))
    head, position = graph.multi_op("Split", ["head", "position"], each_row, graph.ints(2, 1), axis=4)
    channel_starts = graph.constant("channel_starts", np.arange(head_size, dtype=np.int64)[:, None] * context_length)
    flat = graph.op("Add", "flat", position, channel_starts)
    heads = graph.op("Tile", "heads", head, graph.ints(1, 1, 1, head_size, 1))
    row = graph.op("Div", "cell_row", flat, size)
    column = graph.op("Mod", "cell_column", flat, size)
    return graph.op("Concat", "key_cells", heads, row, column, axis=4)
