"""The tables that the host looks a step's inputs up in, and how its graph reads them."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.builder import GraphBuilder, bind_weight, unbound_weights
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.store import WeightStore
from inlay.graph.values import dims, name_of, operand
from inlay.models import interface
from inlay.quantize.decoder.conditioned import ConditionedWeights


def store_rope_tables(tables: WeightStore, weights: ConditionedWeights, context_length: int) -> None:
    """Where LongRoPE's factors change within the context, the rows for short texts follow those for long ones."""
    short_tables = []
    short_length = weights.config.factors_change_at(context_length)
    if short_length:
        short_tables = weights.rope_tables(short_length)
    for number, pair in enumerate(weights.rope_tables(context_length)):
        for side, name in enumerate((interface.COS_TABLE, interface.SIN_TABLE)):
            table = pair[side]
            if short_length:
                # Only padding reads beyond the end of the short table.
                short = np.pad(short_tables[number][side], ((0, context_length - short_length), (0, 0)))
                table = np.concatenate([table, short])
            tables.add(interface.numbered(name, number), table)


def table_arrays(name: str, table: QuantizedWeight) -> dict[str, Array]:
    """A table of embeddings at 8 bits, with a scale for each row, as the host's store holds it."""
    return {name: table.integers, f"{name}/scale": table.scale[:, None]}


def bind_tables(graph: ir.Graph, tables: WeightStore, mask_depth: float) -> None:
    token_tables = interface.all_numbered(interface.TOKEN_TABLE, graph.initializers)
    for weight in unbound_weights(graph):
        name = name_of(weight)
        if name == interface.MASK_DEPTH:
            bind_weight(weight, ir.tensor(np.array(mask_depth, np.float32)))
        elif name == interface.EMBEDDING_TABLE or name in token_tables:
            _bind_embeddings(GraphBuilder(graph), weight, tables)
        else:
            bind_weight(weight, tables[name])


def _bind_embeddings(graph: GraphBuilder, table: ir.Value, tables: WeightStore) -> None:
    """Rewrite the lookup for the stored table: fp16, or int8 with a scale a row, or 4-bit blocks in uint8."""
    hidden_size = dims(table)[1]
    bind_weight(table, tables[name_of(table)])
    (lookup,) = table.consumers()
    ids = operand(lookup, 1)
    scales_name = f"{table.name}/scale"
    if table.dtype == ir.DataType.UINT8:
        scales = graph.constant(scales_name, tables[scales_name])
        block_size = hidden_size // dims(scales)[1]
        rows = graph.contrib_op(
            "GatherBlockQuantized", f"{table.name}.embedded", table, ids, scales, bits=4, block_size=block_size
        )
    else:
        stored_rows = graph.op("Gather", f"{table.name}.looked_up", table, ids)
        rows = graph.op("Cast", f"{table.name}.embedded", stored_rows, to=ir.DataType.FLOAT)
    if table.dtype == ir.DataType.INT8:
        scales = graph.constant(scales_name, tables[scales_name])
        row_scales = graph.op("Gather", f"{table.name}.row_scales", scales, ids)
        rows = graph.op("Mul", f"{table.name}.scaled", rows, row_scales)
    graph.replace(lookup.outputs[0], rows)
