"""The small graph that stays on the CPU, and prepares a step's inputs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.builder import GraphBuilder
from inlay.models import interface
from inlay.models.config import DecoderConfig
from inlay.models.states import StateSpec, cached_rows
from inlay.tasklib.decoders.genai_graphs import most_kv_heads

_TOKENS = "tokens"
_INT64 = ir.DataType.INT64


def build_prepare(
    config: DecoderConfig, context_length: int, states: Sequence[StateSpec], *, repeats_masks: bool
) -> ir.Model:
    """The graph that turns token ids, with any padding last, into all that the layers read but for their states.

    It keeps the position itself, through `start` and `next_start`: the one that onnxruntime-genai offers counts
    padding, and is off by one from the second chat turn. For the caches among the `states`, it says where
    the graph of `build_write` puts the new rows.
    """
    graph = GraphBuilder("prepare")
    ids = graph.input(interface.INPUT_IDS, [1, _TOKENS], _INT64)
    start = graph.optional_input(interface.START, np.zeros(1, np.int64))
    zero = graph.constant("zero", np.int64(0))
    one = graph.constant("one", np.int64(1))

    is_real = graph.op("GreaterOrEqual", "is_real", ids, zero)
    real_flags = graph.op("Cast", "real_flags", is_real, to=_INT64)
    real_count = graph.op("ReduceSum", "real_count", real_flags, keepdims=0)
    end = graph.op("Add", interface.NEXT_START, start, real_count)
    graph.output(end, [1], _INT64)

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
    for spec in config.specs:
        if spec.token_row_size:
            table = graph.weight(interface.token_table(spec.index), [config.vocab_size, spec.token_row_size])
            rows = graph.op("Gather", interface.token_rows(spec.index), table, ids)
            graph.output(rows, [1, _TOKENS, spec.token_row_size])
    if config.masks:
        _add_masks(graph, config, context_length, start, positions, repeats_masks=repeats_masks)
    if config.has_recurrent_states:
        column = graph.op("Unsqueeze", "real_column", is_real, graph.ints(2))
        graph.output(graph.op("Cast", interface.REAL_TOKENS, column, to=ir.DataType.FLOAT), [1, _TOKENS, 1])
    for window in dict.fromkeys(state.window for state in states if state.is_cache):
        places = slots
        if window:
            places = _places_in_a_ring(graph, window, positions, end)
        _add_cache_rows(graph, interface.cache_rows(window), most_kv_heads(states), places)
    return graph.model()


def _embedded(
    graph: GraphBuilder, config: DecoderConfig, context_length: int, ids: ir.Value, slots: ir.Value
) -> ir.Value:
    # Padding reads the table's last row, as the negative index that it is.
    table = graph.weight(interface.EMBEDDING_TABLE, [config.vocab_size, config.hidden_size])
    if not config.family.names.positions:
        return _with_given_rows(graph, interface.stream(0), graph.op("Gather", "token_rows", table, ids), config)
    shifts = graph.optional_input(interface.SHIFTS, np.zeros(1, np.int64))
    shifts.shape = ir.Shape(["shifted"])
    position_table = graph.weight(interface.POSITION_TABLE, [context_length, config.hidden_size])
    shifted_slots = graph.op("Add", "shifted_slots", slots, shifts)
    position_rows = graph.op("Gather", "learned_positions", position_table, shifted_slots)
    rows = _with_given_rows(graph, "rows_read", graph.op("Gather", "token_rows", table, ids), config)
    return graph.op("Add", interface.stream(0), rows, position_rows)


def _with_given_rows(graph: GraphBuilder, name: str, looked_up: ir.Value, config: DecoderConfig) -> ir.Value:
    """They enter here, and not on the way to the chip, so that a loud one is scaled down as a loud token is."""
    given = graph.optional_input(interface.GIVEN_ROWS, np.zeros((1, 1, config.hidden_size), np.float32))
    given.shape = ir.Shape([1, "given", config.hidden_size])
    flags = graph.optional_input(interface.IS_GIVEN, np.zeros((1, 1, 1), np.int64))
    flags.shape = ir.Shape([1, "given", 1])
    return graph.op("Where", name, graph.op("Cast", "is_given_row", flags, to=ir.DataType.BOOL), given, looked_up)


def _add_rope_rows(graph: GraphBuilder, config: DecoderConfig, context_length: int, slot_grid: ir.Value) -> None:
    rows = slot_grid
    table_length = context_length
    if config.factors_change_at(context_length):
        first_row = graph.optional_input(interface.FIRST_ROPE_ROW, np.zeros(1, np.int64))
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
    queries = graph.op("Unsqueeze", "query_positions", positions, graph.ints(0, 1, 3))
    furthest = queries
    if config.rows_attend_both_ways:
        reach = graph.optional_input(interface.REACH, np.zeros(1, np.int64))
        reach.shape = ir.Shape(["reaching"])
        furthest = graph.op("Unsqueeze", "furthest", graph.op("Add", "reached", positions, reach), graph.ints(0, 1, 3))
    opened = graph.constant("open", np.float32(0))
    for number, (window, group_size) in enumerate(config.masks):
        held = _held_positions(graph, f"held{number}", cached_rows(window, context_length), start, 2 * context_length)
        keys = graph.op("Concat", f"key_positions{number}", held, positions, axis=0)
        is_visible = graph.op("LessOrEqual", f"is_earlier{number}", keys, furthest)
        if window:
            last_forgotten = graph.op("Sub", f"last_forgotten{number}", queries, graph.ints(window))
            is_recent = graph.op("Greater", f"is_recent{number}", keys, last_forgotten)
            is_visible = graph.op("And", f"is_visible{number}", is_visible, is_recent)
        name = interface.numbered(interface.MASK, number)
        closed = graph.weight(interface.MASK_DEPTH, [])
        if repeats_masks:
            of_a_head = graph.op("Where", f"head_mask{number}", is_visible, opened, closed)
            mask = graph.op("Tile", name, of_a_head, graph.ints(1, 1, group_size, 1))
        else:
            mask = graph.op("Where", name, is_visible, opened, closed)
        # ONNX Runtime takes axes of one name for equal, and the masks differ in size.
        graph.output(mask, [1, 1, f"queries{number}", f"keys{number}"])


def _held_positions(graph: GraphBuilder, name: str, rows: int, start: ir.Value, never: int) -> ir.Value:
    """The position that each of a cache's rows holds before the step. A full cache is a ring that never wraps.

    A row not yet written gets the position `never`, which is later than any token's.
    """
    zero = graph.constant("zero", np.int64(0))
    count = graph.constant(f"{name}.count", np.int64(rows))
    places = graph.op("Range", f"{name}.places", zero, count, graph.constant("one", np.int64(1)))
    latest = graph.op("Sub", f"{name}.latest", start, graph.ints(1))
    distances = graph.op("Sub", f"{name}.distances", latest, places)
    ages = graph.op("Mod", f"{name}.ages", distances, count)
    held = graph.op("Sub", f"{name}.positions", latest, ages)
    is_written = graph.op("Less", f"{name}.is_written", places, start)
    return graph.op("Where", name, is_written, held, graph.ints(never))


def _places_in_a_ring(graph: GraphBuilder, window: int, positions: ir.Value, end: ir.Value) -> ir.Value:
    """The row of each of a step's tokens in a sliding cache. Padding would overwrite rows that are still seen, so it
    goes just past the ring's end. So does a token that a later one of the same step pushes out."""
    name = f"ring{window}"
    size = graph.ints(window)
    first_kept = graph.op("Sub", f"{name}.first_kept", end, size)
    is_recent = graph.op("GreaterOrEqual", f"{name}.is_recent", positions, first_kept)
    is_real = graph.op("Less", f"{name}.is_real", positions, end)
    is_kept = graph.op("And", f"{name}.is_kept", is_recent, is_real)
    remainders = graph.op("Mod", f"{name}.remainders", positions, size)
    return graph.op("Where", name, is_kept, remainders, size)


def _add_cache_rows(graph: GraphBuilder, name: str, kv_heads: int, places: ir.Value) -> None:
    """These are ScatterND's indices: (0, head, place) for each new row."""
    heads = np.zeros((1, kv_heads, 1, 3), np.int64)
    heads[0, :, 0, 1] = np.arange(kv_heads)
    column = graph.op("Unsqueeze", f"{name}.column", places, graph.ints(0, 1, 3))
    indices = graph.op("Mul", f"{name}.indices", column, graph.ints(0, 0, 1))
    rows = graph.op("Add", name, graph.constant("head_indices", heads), indices)
    graph.output(rows, [1, kv_heads, _TOKENS, 3], _INT64)
