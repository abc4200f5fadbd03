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
# Each attribute that a node may have: its type, or the one value that we implement.
_BLOCK_ATTRIBUTES = {"bits": int, "block_size": int}
_GQA_ATTRIBUTES = {
    **dict.fromkeys(("num_heads", "kv_num_heads", "local_window_size", "do_rotary", "sliding_window_cache"), int),
    **dict.fromkeys(("scale", "qk_norm_epsilon"), float),
    "softcap": 0,
    "rotary_interleaved": 0,
}
_GQA_COS = 7
_GQA_HEAD_NORMS = (14, 15)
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
    head_input: ir.Value  # the final norm's output, for every token
    final_norm: ir.TensorProtocol
    embedding: StoredMatrix = field(init=False)
    layers: list[ExportLayer] = field(default_factory=list)
    windows: list[int | None] = field(default_factory=list)
    attentions: set[ExportAttention] = field(default_factory=set)
    epsilons: set[float] = field(default_factory=set)


def recognize(logits: ir.Value) -> ExportGraph:
    head, read = _projection(logits)
    read = _before_pruning(read)
    epsilons: set[float] = set()
    stream, final_norm = _norm(read, epsilons)
    found = ExportGraph(head, read, final_norm, epsilons=epsilons)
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
            earlier, layer.norms[branch] = _norm(normed, epsilons)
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
    if node is None or node.op_type != "Cast" or _attributes(node, {"to": int}).get("to") not in _FLOAT_TYPES:
        return value
    return _input(node, 0)


def _made_by(value: ir.Value, *op_types: str) -> ir.Node:
    node = _uncast(value).producer()
    if node is None or node.op_type not in op_types:
        raise unexpected(node, f"stands where {' or '.join(op_types)} is expected")
    return node


def _is(value: ir.Value, op_type: str) -> bool:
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
    return _input(_made_by(_input(_made_by(value, "Unsqueeze"), 0), "Gather"), 0) if _is(value, "Unsqueeze") else value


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
    epsilons.add(_attributes(node, {"epsilon": float}).get("epsilon", 1e-12))
    return node, constant_input(node, 2)


def _plain_norm_scale(node: ir.Node, epsilons: set[float]) -> ir.TensorProtocol:
    epsilons.add(_attributes(node, {"epsilon": float, "axis": -1, "stash_type": int}).get("epsilon", 1e-5))
    return constant_input(node, 1)


def _projection(value: ir.Value) -> tuple[Projection, ir.Value]:
    """A product with a weight, perhaps with a bias, perhaps one piece of a fused one; and what it reads."""
    if _is(value, "Split"):
        split = _made_by(value, "Split")
        piece = _uncast(value).index() or 0
        whole, read = _whole_projection(_input(split, 0))
        if _attributes(split, {"axis": int, "num_outputs": int}).get("axis") not in (-1, 2):
            raise unexpected(split, "does not cut the last axis")
        sizes = [len(whole.rows) // len(split.outputs)] * len(split.outputs)
        if optional_input(split, 1) is not None:
            sizes = read_tensor(constant_input(split, 1)).ravel().tolist()
        if len(sizes) != len(split.outputs) or sum(sizes) != len(whole.rows):
            raise unexpected(split, "has sizes that do not fit its input")
        return whole.cut(sum(sizes[:piece]), sizes[piece]), read
    return _whole_projection(value)


def _whole_projection(value: ir.Value) -> tuple[Projection, ir.Value]:
    bias = None
    if _is(value, "Add"):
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
    return StoredMatrix(
        node,
        data,
        rows,
        columns,
        scales=constant_input(node, 2),
        zero_points=constant_input(node, 3) if optional_input(node, 3) is not None else None,
        bits=node.attributes.get_int("bits", 4),
        block_size=node.attributes.get_int("block_size", 128),
    )


def _mlp(output: ir.Value, layer: ExportLayer, found: ExportGraph) -> ir.Value:
    """Note the block's projections in `layer`, and return what it reads."""
    layer.projections["down"], gated = _projection(output)
    product = _made_by(gated, "Mul")
    silu = _made_by(_input(product, 0), "Mul")
    gate = _input(silu, 0)
    if _input(_made_by(_input(silu, 1), "Sigmoid"), 0) is not gate:
        raise unexpected(silu, "is not a SiLU")
    layer.projections["gate"], read = _projection(gate)
    layer.projections["up"], also_read = _projection(_input(product, 1))
    if read is not also_read:
        raise unexpected(product, "multiplies projections of different tensors")
    return read


def _attention(output: ir.Value, layer: ExportLayer, found: ExportGraph) -> ir.Value:
    layer.projections["o"], mixed = _projection(output)
    node = _made_by(mixed, "GroupQueryAttention")
    given = _attributes(node, _GQA_ATTRIBUTES)
    for index, what in _GQA_REFUSED_INPUTS.items():
        if optional_input(node, index) is not None:
            raise unexpected(node, f"takes {what}")
    heads = given.get("num_heads", 0)
    kv_heads = given.get("kv_num_heads", 0)
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise unexpected(node, f"has {heads} query heads for {kv_heads} key heads")
    size = layer.projections["o"].shape[1] // heads
    if given.get("scale") and abs(given["scale"] * size**0.5 - 1) > 1e-5:
        raise unexpected(node, f'sets "scale" to {given["scale"]:g}, not one over the root of its head size')

    tables = {(_input(node, _GQA_COS), _input(node, _GQA_COS + 1))} if given.get("do_rotary") else set()
    reads = set()
    if optional_input(node, 1) is None:
        fused, read = _projection(_input(node, 0))
        if len(fused.rows) != (heads + 2 * kv_heads) * size:
            raise unexpected(node, "has packed queries, keys and values of the wrong width")
        reads.add(read)
        for name, start, count in (("q", 0, heads), ("k", heads, kv_heads), ("v", heads + kv_heads, kv_heads)):
            layer.projections[name] = fused.cut(start * size, count * size)
    else:
        for index, name in enumerate("qkv"):
            value = _input(node, index)
            if name != "v" and not given.get("do_rotary"):
                rotary = _made_by(value, "RotaryEmbedding")
                _attributes(rotary, {"interleaved": 0, "num_heads": int, "rotary_embedding_dim": int})
                tables.add((_input(rotary, 2), _input(rotary, 3)))
                value = _input(rotary, 0)
            if name != "v" and _is(value, "Reshape"):
                norm = _made_by(_input(_made_by(value, "Reshape"), 0), _NORM)
                layer.norms[name] = _plain_norm_scale(norm, found.epsilons)
                value = _input(_made_by(_input(norm, 0), "Reshape"), 0)
            layer.projections[name], read = _projection(value)
            reads.add(read)
    for name, index in zip("qk", _GQA_HEAD_NORMS, strict=True):
        if optional_input(node, index) is not None:
            layer.norms[name] = constant_input(node, index)
            found.epsilons.add(given.get("qk_norm_epsilon", 1e-6))
    if len(reads) != 1 or len(tables) != 1:
        raise unexpected(node, "has no rotary embedding, or projections of different tensors")
    found.attentions.add(ExportAttention(heads, kv_heads, size, *tables.pop()))
    window = given.get("local_window_size", -1)
    found.windows.insert(0, window if window > 0 else None)
    return reads.pop()


def _embedding(node: ir.Node) -> StoredMatrix:
    if not _input(node, 1).is_graph_input():
        raise unexpected(node, "does not look up the token ids")
    table = _input(node, 0)
    # A tied table is the head's own weight, transposed or flattened.
    tie = "Transpose" if node.op_type == "Gather" else "Reshape"
    data = constant_input(_made_by(table, tie) if _is(table, tie) else node, 0)
    if node.op_type == "Gather":
        _attributes(node, {"axis": 0})
        transposed = _is(table, tie)
        rows, columns = _matrix_shape(node, data)[:: -1 if transposed else 1]
        return StoredMatrix(node, data, rows, columns, transposed)
    given = _attributes(node, {**_BLOCK_ATTRIBUTES, "gather_axis": 0, "quantize_axis": 1})
    rows = max(data.shape.numpy()[0], 1) if len(data.shape) else 1
    return _in_blocks(node, data, rows, data.nbytes * 8 // max(given.get("bits", 4), 1) // rows)
