"""Recognize a decoder in an export's graph, by following the data from the logits back to the token ids.

Node names are never trusted, and any node or attribute on the way that is not expected is an error.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from inlay.load.models.export_weights import (
    ExportLayer,
    Projection,
    StoredMatrix,
    constant_input,
    optional_input,
    unexpected,
)
from inlay.load.models.onnx_file import read_tensor

_NORM = "SimplifiedLayerNormalization"
_SKIP_NORM = "SkipSimplifiedLayerNormalization"
_FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# These tables give each attribute that a node may have its type, or the one value that Inlay implements.
_BLOCK_ATTRIBUTES = {"bits": int, "block_size": int}
_GQA_ATTRIBUTES = {
    **dict.fromkeys(("num_heads", "kv_num_heads", "local_window_size", "do_rotary", "sliding_window_cache"), int),
    **dict.fromkeys(("scale", "qk_norm_epsilon"), float),
    "softcap": 0,
    "rotary_interleaved": 0,
}
# These are the places of GroupQueryAttention's inputs.
_GQA_COS = 7
_GQA_SIN = 8
_GQA_HEAD_NORMS = {"q": 14, "k": 15}
_GQA_REFUSED_INPUTS = {9: "position ids", 10: "an attention bias", 11: "attention sinks", 12: "a quantized cache"}


@dataclass(frozen=True)
class ExportAttention:
    heads: int
    kv_heads: int
    head_size: int
    cos: ir.Value
    sin: ir.Value


@dataclass
class ExportGraph:
    """What the walk found. Layers are in the order that they run."""

    head: Projection
    # This is the final norm's output for every token, even where the head reads only the last.
    head_input: ir.Value
    final_norm: ir.TensorProtocol
    embedding: StoredMatrix = field(init=False)
    layers: list[ExportLayer] = field(default_factory=list)
    windows: list[int | None] = field(default_factory=list)
    attentions: set[ExportAttention] = field(default_factory=set)
    epsilons: set[float] = field(default_factory=set)


def recognize(logits: ir.Value) -> ExportGraph:
    head, head_input = _projection(logits)
    head_input = _before_pruning(head_input)
    epsilons: set[float] = set()
    stream, final_norm = _norm(head_input, epsilons)
    found = ExportGraph(head, head_input, final_norm, epsilons=epsilons)
    seen = set()
    while stream.op_type in ("Add", _SKIP_NORM):
        if stream in seen:
            raise unexpected(stream, "is part of a cycle")
        seen.add(stream)
        layer = ExportLayer({}, {})
        for branch, read_branch in (("mlp", _mlp), ("attention", _attention)):
            if stream.op_type not in ("Add", _SKIP_NORM):
                raise unexpected(stream, "stands where a residual sum is expected")
            normed = read_branch(_input(stream, 1), layer, found)
            earlier, scale = _norm(normed, epsilons)
            layer.norms[branch] = scale
            if earlier is not _stream(_input(stream, 0)):
                raise unexpected(stream, f"does not add the {branch} block's output to that block's input")
            stream = earlier
        found.layers.insert(0, layer)
    found.embedding = _embedding(stream)
    return found


def _input(node: ir.Node, index: int) -> ir.Value:
    value = optional_input(node, index)
    if value is None:
        raise unexpected(node, f"lacks its input {index}")
    return value


def _uncast(value: ir.Value) -> ir.Value:
    """Exports for some providers change between float types around norms and logits."""
    node = value.producer()
    if node is None or node.op_type != "Cast":
        return value
    if _attributes(node, {"to": int}).get("to") not in _FLOAT_TYPES:
        return value
    return _input(node, 0)


def _made_by(value: ir.Value, *op_types: str) -> ir.Node:
    node = _uncast(value).producer()
    if node is None or node.op_type not in op_types:
        raise unexpected(node, f"stands where {' or '.join(op_types)} is expected")
    return node


def _is_made_by(value: ir.Value, op_type: str) -> bool:
    node = _uncast(value).producer()
    return node is not None and node.op_type == op_type


def _attributes(node: ir.Node, allowed: Mapping[str, object]) -> dict[str, Any]:
    values = {name: attribute.value for name, attribute in node.attributes.items()}
    for name, value in values.items():
        if name not in allowed or allowed[name] not in (type(value), value):
            raise unexpected(node, f'sets "{name}" to {value!r}, which Inlay does not implement')
    return values


def _before_pruning(value: ir.Value) -> ir.Value:
    """The stream of all tokens, where an export gives the head only the last."""
    if not _is_made_by(value, "Unsqueeze"):
        return value
    unsqueeze = _made_by(value, "Unsqueeze")
    gather = _made_by(_input(unsqueeze, 0), "Gather")
    return _input(gather, 0)


def _stream(value: ir.Value) -> ir.Node:
    """The node that last changed the residual stream: a sum, or the embedding."""
    node = _made_by(value, "Add", _SKIP_NORM, "Gather", "GatherBlockQuantized")
    if node.op_type == _SKIP_NORM and _uncast(value).index() != 3:
        raise unexpected(node, "passes on its normalized output as the residual stream")
    return node


def _norm(value: ir.Value, epsilons: set[float]) -> tuple[ir.Node, ir.TensorProtocol]:
    """The stream that is normalized, and the norm's scale."""
    node = _made_by(value, _NORM, _SKIP_NORM)
    if node.op_type == _NORM:
        return _stream(_input(node, 0)), _plain_norm_scale(node, epsilons)
    if _uncast(value).index() != 0 or optional_input(node, 3) is not None:
        raise unexpected(node, "has a bias, or is read at the wrong output")
    attributes = _attributes(node, {"epsilon": float})
    epsilons.add(attributes.get("epsilon", 1e-12))
    return node, constant_input(node, 2)


def _plain_norm_scale(node: ir.Node, epsilons: set[float]) -> ir.TensorProtocol:
    attributes = _attributes(node, {"epsilon": float, "axis": -1, "stash_type": int})
    epsilons.add(attributes.get("epsilon", 1e-5))
    return constant_input(node, 1)


def _projection(value: ir.Value) -> tuple[Projection, ir.Value]:
    """The product with a weight that makes `value`, and its input. It may have a bias, or be a piece of a fused one."""
    if not _is_made_by(value, "Split"):
        return _whole_projection(value)
    split = _made_by(value, "Split")
    piece = _uncast(value).index() or 0
    whole, operand = _whole_projection(_input(split, 0))
    if _attributes(split, {"axis": int, "num_outputs": int}).get("axis") not in (-1, 2):
        raise unexpected(split, "does not cut the last axis")

    pieces = len(split.outputs)
    if optional_input(split, 1) is None:
        sizes = [len(whole.rows) // pieces] * pieces
    else:
        sizes = read_tensor(constant_input(split, 1)).ravel().tolist()
    if len(sizes) != pieces or sum(sizes) != len(whole.rows):
        raise unexpected(split, "has sizes that do not fit its input")
    start = sum(sizes[:piece])
    return whole.cut(start, sizes[piece]), operand


def _whole_projection(value: ir.Value) -> tuple[Projection, ir.Value]:
    bias = None
    if _is_made_by(value, "Add"):
        add = _made_by(value, "Add")
        value = _input(add, 0)
        bias = constant_input(add, 1)
    node = _made_by(value, "MatMul", "MatMulNBits")
    if node.op_type == "MatMul":
        data = constant_input(node, 1)
        columns, rows = _matrix_shape(node, data)
        matrix = StoredMatrix(node, data, rows, columns, transposed=True)
    else:
        given = _attributes(
            node, {**_BLOCK_ATTRIBUTES, "K": int, "N": int, "accuracy_level": int, "weight_prepacked": 0}
        )
        if optional_input(node, 4) is not None:
            raise unexpected(node, "reorders its blocks (g_idx)")
        if optional_input(node, 5) is not None:
            if bias is not None:
                raise unexpected(node, "has two biases")
            bias = constant_input(node, 5)
        matrix = _in_blocks(node, constant_input(node, 1), given.get("N", 0), given.get("K", 0))
    if bias is not None and tuple(bias.shape) != (matrix.rows,):
        raise unexpected(node, f"has a bias of shape {bias.shape}")
    return Projection(matrix, range(matrix.rows), bias), _uncast(_input(node, 0))


def _matrix_shape(node: ir.Node, data: ir.TensorProtocol) -> tuple[int, ...]:
    if len(data.shape) != 2:
        raise unexpected(node, f"has a weight of shape {data.shape}")
    return tuple(data.shape.numpy())


def _in_blocks(node: ir.Node, data: ir.TensorProtocol, rows: int, columns: int) -> StoredMatrix:
    scales = constant_input(node, 2)
    zero_points = None
    if optional_input(node, 3) is not None:
        zero_points = constant_input(node, 3)
    return StoredMatrix(
        node,
        data,
        rows,
        columns,
        scales=scales,
        zero_points=zero_points,
        bits=node.attributes.get_int("bits", 4),
        block_size=node.attributes.get_int("block_size", 128),
    )


def _mlp(output: ir.Value, layer: ExportLayer, found: ExportGraph) -> ir.Value:
    """Note the block's projections in `layer`, and return its input."""
    down, gated = _projection(output)
    product = _made_by(gated, "Mul")
    silu = _made_by(_input(product, 0), "Mul")
    gate_output = _input(silu, 0)
    sigmoid = _made_by(_input(silu, 1), "Sigmoid")
    if _input(sigmoid, 0) is not gate_output:
        raise unexpected(silu, "is not a SiLU")
    gate, gate_input = _projection(gate_output)
    up, up_input = _projection(_input(product, 1))
    if gate_input is not up_input:
        raise unexpected(product, "multiplies projections of different tensors")
    layer.projections.update(down=down, gate=gate, up=up)
    return gate_input


def _attention(output: ir.Value, layer: ExportLayer, found: ExportGraph) -> ir.Value:
    """Note the block's projections and norms in `layer` and its settings in `found`, and return its input."""
    output_projection, attended = _projection(output)
    layer.projections["o"] = output_projection
    node = _made_by(attended, "GroupQueryAttention")
    given = _attributes(node, _GQA_ATTRIBUTES)
    for index, what in _GQA_REFUSED_INPUTS.items():
        if optional_input(node, index) is not None:
            raise unexpected(node, f"takes {what}")
    heads = given.get("num_heads", 0)
    kv_heads = given.get("kv_num_heads", 0)
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise unexpected(node, f"has {heads} query heads for {kv_heads} key heads")
    head_size = output_projection.shape[1] // heads
    if given.get("scale") and abs(given["scale"] * head_size**0.5 - 1) > 1e-5:
        raise unexpected(node, f'sets "scale" to {given["scale"]:g}, not one over the root of its head size')

    rotary_tables = set()
    if given.get("do_rotary"):
        rotary_tables.add((_input(node, _GQA_COS), _input(node, _GQA_SIN)))
    block_inputs = set()
    if optional_input(node, 1) is None:
        block_inputs.add(_packed_qkv(node, layer, heads * head_size, kv_heads * head_size))
    else:
        for index, name in enumerate("qkv"):
            value = _input(node, index)
            if name != "v" and not given.get("do_rotary"):
                rotary = _made_by(value, "RotaryEmbedding")
                _attributes(rotary, {"interleaved": 0, "num_heads": int, "rotary_embedding_dim": int})
                rotary_tables.add((_input(rotary, 2), _input(rotary, 3)))
                value = _input(rotary, 0)
            if name != "v" and _is_made_by(value, "Reshape"):
                scale, value = _head_norm(value, found.epsilons)
                layer.norms[name] = scale
            projection, operand = _projection(value)
            layer.projections[name] = projection
            block_inputs.add(operand)
    for name, index in _GQA_HEAD_NORMS.items():
        if optional_input(node, index) is not None:
            layer.norms[name] = constant_input(node, index)
            found.epsilons.add(given.get("qk_norm_epsilon", 1e-6))
    if len(block_inputs) != 1 or len(rotary_tables) != 1:
        raise unexpected(node, "has no rotary embedding, or projections of different tensors")

    cos, sin = rotary_tables.pop()
    found.attentions.add(ExportAttention(heads, kv_heads, head_size, cos, sin))
    window = given.get("local_window_size", -1)
    if window <= 0:
        window = None
    found.windows.insert(0, window)
    return block_inputs.pop()


def _packed_qkv(attention: ir.Node, layer: ExportLayer, query_width: int, key_width: int) -> ir.Value:
    """Note in `layer` the three projections that one product makes, and return its input."""
    fused, operand = _projection(_input(attention, 0))
    if len(fused.rows) != query_width + 2 * key_width:
        raise unexpected(attention, "has packed queries, keys and values of the wrong width")
    layer.projections["q"] = fused.cut(0, query_width)
    layer.projections["k"] = fused.cut(query_width, key_width)
    layer.projections["v"] = fused.cut(query_width + key_width, key_width)
    return operand


def _head_norm(value: ir.Value, epsilons: set[float]) -> tuple[ir.TensorProtocol, ir.Value]:
    """The scale of a norm of each head, which stands between two reshapes, and the input of the first."""
    join_heads = _made_by(value, "Reshape")
    norm = _made_by(_input(join_heads, 0), _NORM)
    scale = _plain_norm_scale(norm, epsilons)
    split_heads = _made_by(_input(norm, 0), "Reshape")
    return scale, _input(split_heads, 0)


def _embedding(node: ir.Node) -> StoredMatrix:
    if not _input(node, 1).is_graph_input():
        raise unexpected(node, "does not look up the token ids")
    if node.op_type == "Gather":
        data, is_tied = _embedding_table(node, "Transpose")
        _attributes(node, {"axis": 0})
        rows, columns = _matrix_shape(node, data)
        if is_tied:
            return StoredMatrix(node, data, columns, rows, transposed=True)
        return StoredMatrix(node, data, rows, columns)

    data, _ = _embedding_table(node, "Reshape")
    given = _attributes(node, {**_BLOCK_ATTRIBUTES, "gather_axis": 0, "quantize_axis": 1})
    rows = 1
    if len(data.shape):
        rows = max(data.shape.numpy()[0], 1)
    bits = max(given.get("bits", 4), 1)
    columns = data.nbytes * 8 // bits // rows
    return _in_blocks(node, data, rows, columns)


def _embedding_table(gather: ir.Node, tying_op_type: str) -> tuple[ir.TensorProtocol, bool]:
    """The table's data, and whether it is tied. A tied table is the head's own weight, transposed or flattened."""
    table = _input(gather, 0)
    if _is_made_by(table, tying_op_type):
        return constant_input(_made_by(table, tying_op_type), 0), True
    return constant_input(gather, 0), False
