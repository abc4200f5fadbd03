"""How to draw the patterns that rewrites look for, and the operators that the QNN provider lacks."""

import math

import numpy as np
import onnx_ir as ir

from tests.support.instances import makes
from tests.support.operator_instances import axis, broadcast, convolution, dims, pool

MS = "com.microsoft"


@makes("rare_activation")
def rare_activation(s, _kind):
    kind = s.pick("Mish", "Softsign", "Celu", "Sinh", "Cosh", "Acos", "ThresholdedRelu", "Sign", "Neg", "Pow")
    if kind in ("Neg", "Pow"):
        return s.op(kind, s.input(dtype=np.int32)) if kind == "Neg" else s.op(kind, s.input(), 3)
    x = s.input(low=-1, high=1) if kind == "Acos" else s.input(low=-8, high=8)
    return s.op(kind, x, alpha=s.pick(0.5, 2.0) if kind in ("Celu", "ThresholdedRelu") else None)


@makes("composite_reduction")
def composite_reduction(s, _kind):
    kind = s.pick("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
    x = s.input(low=0.1, high=80 if kind == "ReduceLogSumExp" else 3)
    return s.op(kind, x, s.pick(None, s.rng.permutation(len(x.shape))[:2]), keepdims=s.pick(0, 1))


@makes("composite")
def composite(s, _kind):
    kind = s.pick("Shrink", "MeanVarianceNormalization", "RotaryEmbedding", "CastLike")
    if kind == "RotaryEmbedding":
        tables = s.weight(1, 5, 4), s.weight(1, 5, 4)
        return s.op(kind, s.input([1, s.pick(1, 3), 5, 8]), *tables, interleaved=s.pick(0, 1))
    if kind == "CastLike":
        return s.op(kind, s.input(dtype=np.int32), s.input())
    return s.op(kind, s.input(), lambd=0.3, bias=s.pick(None, 0.1)) if kind == "Shrink" else s.op(kind, s.image(4))


@makes("Trilu")
def trilu(s, kind):
    x = s.input(s.shape(2, 3, 4), s.pick(np.float32, np.int64, np.bool_))
    return s.op(kind, x, s.pick(None, 1, -2), upper=s.pick(0, 1))


@makes("any_einsum")
def any_einsum(s, _kind):
    sizes = {letter: s.pick(1, 2, 3, 4) for letter in "abcdefg"}
    terms = ["".join(s.rng.choice(list(sizes), s.number(1, 5))) for _ in range(s.number(1, 3))]
    letters = sorted(set("".join(terms)))
    wanted = "".join(s.rng.permutation(letters)[: s.number(0, len(letters))])
    operands = [s.input([sizes[letter] for letter in term]) for term in terms]
    return s.op("Einsum", *operands, equation=",".join(terms) + s.pick("", f"->{wanted}", f" -> {wanted}"))


@makes("many_axes")
def many_axes(s, _kind):
    x = s.input([s.pick(1, 2, 2, 3) for _ in range(s.number(6, 8))])
    shape, along = dims(x), axis(s, x)
    return s.pick(
        lambda: s.op("Transpose", x, perm=s.rng.permutation(len(shape)).tolist()),
        lambda: s.op(s.pick("Add", "Mul", "Max"), x, s.input(broadcast(s, shape))),
        lambda: s.op("Where", s.input(broadcast(s, shape), np.bool_), x, s.weight(*broadcast(s, shape))),
        lambda: s.op("Clip", x, -0.5, 0.5),
        lambda: s.op(s.pick("Softmax", "ArgMax"), x, axis=along),
        lambda: s.op(
            s.pick("ReduceSum", "ReduceMax", "ReduceMean"), x, s.rng.permutation(len(shape))[:3], keepdims=s.pick(0, 1)
        ),
        lambda: s.op("Concat", x, s.input(shape), axis=along),
        lambda: s.op("Split", x, axis=along, num_outputs=2, outputs=2),
        lambda: s.op("Gather", x, s.pick(0, [[0, -1], [0, 0]]), axis=along),
        lambda: s.op("Slice", x, [-1, 0], [-9, 1], [0, -2], [-1, 1]),
        lambda: s.op("Pad", x, [s.pick(0, 0, 1) for _ in shape * 2], 0.5),
        lambda: s.op("Tile", x, [s.pick(1, 1, 2) for _ in shape]),
        lambda: s.op("Expand", x, [3 if size == 1 else size for size in shape]),
        lambda: s.op("MatMul", x, s.pick(s.weight(shape[-1], 3), s.input([*broadcast(s, shape[:-2]), shape[-1], 2]))),
        lambda: s.op("LayerNormalization", x, s.weight(shape[-1]), s.weight(shape[-1])),
        lambda: s.op("CumSum", x, along),
    )()


@makes("cached_attention")
def cached_attention(s, _kind):
    query, new, past = s.input([1, 4, 3, 8]), [1, 2, 3, 8], [1, 2, 5, 8]
    tensors = query, s.input(new), s.input(new), s.pick(None, s.weight(3, 8)), s.input(past), s.input(past)
    return s.op("Attention", *tensors, softcap=s.pick(None, 2.0), is_causal=s.pick(0, 1), outputs=3)


def padding_mask(s, batch, length):
    return s.pick(
        None, np.full(batch, length - 2, np.int32), np.tile(np.arange(length) < 3, (batch, 1)).astype(np.int32)
    )


@makes("packed_attention MultiHeadAttention")
def contrib_attention(s, kind):
    batch, length, heads = s.pick(1, 2), 5, s.pick(1, 2)
    x, mask = s.input([batch, length, 8]), padding_mask(s, batch, length)
    options = {"num_heads": heads, "unidirectional": s.pick(0, 1), "scale": s.pick(None, 0.3), "domain": MS}
    if kind == "packed_attention":
        return s.op("Attention", x, s.weight(8, 24), s.weight(24), mask, **options)
    return s.op(kind, x, s.input(dims(x)), s.input(dims(x)), s.pick(None, s.weight(24)), mask, **options)


@makes("fused_activation")
def fused_activation(s, _kind):
    kind, x = s.pick("Gelu", "BiasGelu", "FastGelu", "QuickGelu"), s.input(s.shape(2, 3))
    return s.op(
        kind, x, *[s.weight(dims(x)[-1])] * (kind == "BiasGelu" or (kind == "FastGelu" and s.pick(0, 1))), domain=MS
    )


@makes("fused_product")
def fused_product(s, _kind):
    kind, flips = s.pick("FusedMatMul", "FusedConv", "FusedGemm"), {"transA": s.pick(0, 1), "transB": s.pick(0, 1)}
    if kind == "FusedMatMul":
        return s.op(kind, s.input([3, 5, 5]), s.input([3, 5, 5]), alpha=s.pick(1.0, 0.25), **flips, domain=MS)
    if kind == "FusedGemm":
        options = s.pick({"activation": "Relu"}, {"activation": "LeakyRelu", "activation_alpha": 0.2})
        return s.op(kind, s.input([5, 5]), s.weight(5, 5), s.weight(5), **flips, **options, domain=MS)
    options = s.pick({"activation": "Sigmoid"}, {"activation": "Clip", "activation_params": [0.0, 1.0]})
    return s.op(kind, s.input([1, 3, 7, 7]), s.weight(4, 3, 3, 3), s.weight(4), **options, domain=MS)


@makes("fused_norm")
def fused_norm(s, _kind):
    kind, x = s.pick("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "Simplified"), s.input([2, 3, 8])
    if kind == "Simplified":
        return s.op("SimplifiedLayerNormalization", x, s.weight(8), epsilon=0.1, axis=-1)
    extras = [s.weight(8) for _ in range(s.number(0, 1 if "Simplified" in kind else 2))]
    return s.op(kind, x, s.input(dims(x)), s.weight(8), *extras, epsilon=0.1, domain=MS)


@makes("EmbedLayerNormalization")
def embedding(s, kind):
    ids, has_segments = s.input([2, 5], np.int32), s.pick(0, 1)
    segments, table = (s.input([2, 5], np.int32, 0, 2), s.weight(2, 8)) if has_segments else (None, None)
    tables = s.weight(10, 8), s.weight(7, 8), table, s.weight(8), s.weight(8)
    return s.op(kind, ids, segments, *tables, np.tril(np.ones((2, 5), np.int32), 2), outputs=2, domain=MS)


def either_way(s, op_type, left, right):
    return s.op(op_type, *s.pick((left, right), (right, left)))


@makes("spelled_gelu near_gelu")
def spelled_gelu(s, kind):
    x, off = s.input(), 1.1 if kind == "near_gelu" else 1.0
    if s.pick(0, 1):
        scaled = s.op("Div", x, off * math.sqrt(2)) if s.pick(0, 1) else either_way(s, "Mul", x, off * math.sqrt(0.5))
        curve = s.op("Erf", scaled)
    else:
        cube = s.op("Pow", x, 3.0) if s.pick(0, 1) else s.op("Mul", s.op("Mul", x, x), x)
        inside = either_way(s, "Add", x, either_way(s, "Mul", cube, off * 0.044715))
        curve = s.op("Tanh", either_way(s, "Mul", inside, math.sqrt(2 / math.pi)))
    factors = [x, 0.5, either_way(s, "Add", curve, 1.0)]
    last = factors.pop(s.number(0, 2))
    return either_way(s, "Mul", either_way(s, "Mul", *factors), last)


@makes("spelled_norm near_norm")
def spelled_norm(s, kind):
    x = s.input(s.shape(2, 3, 4, least=3))
    axes = [-2] if kind == "near_norm" else s.pick([-1], [len(x.shape) - 1], [-2, -1])
    x = s.op("Sub", x, s.op("ReduceMean", x, axes)) if s.pick(0, 1) else x
    square = s.op("Pow", x, 2.0) if s.pick(0, 1) else s.op("Mul", x, x)
    variance = either_way(s, "Add", s.op("ReduceMean", square, axes), s.pick(1e-5, 0.1))
    return s.pick(
        lambda: s.op("Div", x, s.op("Sqrt", variance)),
        lambda: either_way(s, "Mul", x, s.op("Reciprocal", s.op("Sqrt", variance))),
        lambda: either_way(s, "Mul", x, s.op("Div", 1.0, s.op("Sqrt", variance))),
        lambda: either_way(s, "Mul", x, s.op("Pow", variance, -0.5)),
    )()


@makes("constant_coordinates")
def constant_coordinates(s, _kind):
    x = s.input(s.shape(2, 3, 4, least=2), s.pick(np.float32, np.bool_))
    batch_axes = s.pick(0, 0, 1)
    indexed = dims(x)[batch_axes : s.number(batch_axes + 1, len(x.shape))]
    shape = [*dims(x)[:batch_axes], *s.pick([3], [1, 1, 2, 4])]
    indices = np.stack([s.rng.integers(-size, size, shape) for size in indexed], axis=-1)
    return s.op("GatherND", x, indices, batch_dims=batch_axes)


@makes("constant_picks")
def constant_picks(s, _kind):
    x = s.input(s.shape(1, 2, 3, 4, least=2))
    axis = s.number(-len(x.shape), len(x.shape) - 1)
    size = dims(x)[axis]
    return s.op("Gather", x, s.rng.integers(-size, size, s.pick([], [1], [3], [2, 2])), axis=axis)


@makes("saturated_sigmoid")
def saturated_sigmoid(s, _kind):
    x = s.input([3, 8])
    huge = s.pick(np.inf, -np.inf, 3e38, -1e5)
    anchors = np.where(np.arange(8) % 3 == 0, np.float32(huge), s.weight(8))
    y = s.pick(
        lambda: either_way(s, "Add", x, anchors),
        lambda: s.op("Sub", x, anchors),
        lambda: s.op("Where", s.op("Greater", x, 0.5), x, huge),
    )()
    return s.op(s.pick("Sigmoid", "Tanh"), s.op("Gather", y, [2, 0]) if s.pick(0, 1) else y)


@makes("scaled_layer")
def scaled_layer(s, _kind):
    kind = s.pick("Conv", "ConvTranspose", "MatMul", "Gemm", "LayerNormalization")
    if kind.startswith("Conv"):
        y = convolution(s, kind)
        shape = [dims(y)[1], *[1] * (len(y.shape) - 2)]
    else:
        x = s.input([*s.pick([4], [4] if kind == "Gemm" else [2, 3]), 5])
        weights = {"MatMul": [s.weight(5, 5)], "Gemm": [s.weight(5, 5), s.weight(5)]}.get(kind, [s.weight(5)])
        y, shape = s.op(kind, x, *weights, transB=s.pick(0, 1) if kind == "Gemm" else None), [5]
    for _ in range(s.pick(1, 2)):
        y = s.op(s.pick("Add", "Sub", "Mul", "Div"), y, s.weight(*s.pick(shape, shape, []), mean=2))
    return y


@makes("scaled_scores")
def scaled_scores(s, _kind):
    def heads(order):
        y = s.op("MatMul", s.input([1, 5, 6]), s.weight(6, 6))
        y = s.op("Add", y, s.weight(6)) if s.pick(0, 1) else y
        return s.op("Transpose", s.op("Reshape", y, [1, 5, 2, 3]), perm=order)

    return s.op(s.pick("Mul", "Div"), s.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), s.pick(0.3, -8.0))


@makes("conv_1d")
def conv_1d(s, _kind):
    return convolution(s, "Conv", s.input([s.pick(1, 2), s.pick(1, 6), s.number(9, 70)]))


@makes("padded_conv")
def padded_conv(s, _kind):
    x = s.image()
    pads = [0 if index < 2 else s.pick(0, 1, 2) for _ in range(2) for index in range(len(x.shape))]
    return convolution(s, "Conv", s.op("Pad", x, pads, s.pick(None, 0.0)))


@makes("outlier_channel")
def outlier_channel(s, _kind):
    gains = np.where(np.arange(6) == s.number(0, 5), np.float32(100), np.float32(1))
    if s.pick(0, 1):
        groups = s.pick(1, 6)
        first = s.weight(6, 6 // groups, 3, 3) * gains[:, None, None, None]
        y = s.op("Conv", s.input([1, 6, 8, 8]), first, s.weight(6) * gains, group=groups)
        y = s.op("MaxPool", s.op("Relu", y), kernel_shape=[2, 2]) if s.pick(0, 1) else y
        return s.op("Conv", y, s.weight(4, 6, 1, 1) / gains[:, None, None])
    y = s.op("LeakyRelu", s.op("Gemm", s.input([3, 5]), s.weight(5, 6) * gains, s.weight(6)))
    return s.op("MatMul", y, s.weight(6, 4) / gains[:, None])


@makes("no_op")
def no_op(s, _kind):
    x = s.op("Relu", s.input(s.shape(3, 4, least=2)))
    order = s.rng.permutation(len(x.shape)).tolist()
    y = s.pick(
        lambda: s.op(s.pick("Identity", "Dropout", "Sum"), x),
        lambda: s.op("Mul", 1.0, x),
        lambda: s.op("Cast", x, to=ir.DataType.FLOAT),
        lambda: s.op("Slice", x, [0], [99], [1]),
        lambda: s.op("Reshape", s.op("Unsqueeze", s.op("Flatten", x), [0]), [-1]),
        lambda: s.op("Transpose", s.op("Transpose", x, perm=order), perm=s.pick(order, np.argsort(order).tolist())),
    )()
    return s.pick([y], [y, x], [s.op("Neg", y)])


@makes("window_1d")
def window_1d(s, _kind):
    kind = s.pick("Conv", "ConvTranspose", "MaxPool", "AveragePool")
    return (convolution if "Conv" in kind else pool)(s, kind, s.image(3))


@makes("broadcast_constant quotient")
def broadcast_constant(s, kind):
    x = s.input(s.shape(2, 3, 4, least=2))
    return s.op("Div" if kind == "quotient" else s.pick("Add", "Mul", "Sub"), x, s.weight(dims(x)[-1], mean=2))


@makes("dropped_axes")
def dropped_axes(s, _kind):
    return s.op("ReduceMean", s.image(4), s.pick([2, 3], [1]), keepdims=0)


@makes("grouped_conv wide_conv")
def grouped_conv(s, kind):
    groups = s.pick(2, 3, 12) if kind == "grouped_conv" else s.pick(1, 1, 5)
    inputs, outputs = (1, 1) if groups == 5 else (s.pick(2, 3, 4), s.pick(1, 2))
    weights = s.weight(groups * outputs, inputs, 3, 2), s.pick(None, s.weight(groups * outputs))
    return s.op("Conv", s.input([1, groups * inputs, 6, 7]), *weights, group=groups, pads=[1, 0, 0, 1])


@makes("batched_product")
def batched_product(s, _kind):
    batch = s.pick([], [2, 3], [1, 4])
    return s.op("MatMul", s.input([*batch, 3, 5]), s.input([*batch, 5, 4]))


@makes("odd_channels")
def odd_channels(s, _kind):
    """Between two layers with weights."""
    x, count = s.input([1, 3, 8, 8]), s.pick(3, 5, 10)

    def layer():
        return s.op(s.pick("Relu", "Sigmoid"), s.op("Conv", x, s.weight(count, 3, 3, 3), s.weight(count), pads=[1] * 4))

    y = s.pick(
        layer,
        lambda: s.op("Add", layer(), layer()),
        lambda: s.op("Conv", layer(), s.weight(count, 1, 3, 3), s.weight(count), group=count),
        lambda: s.op("Concat", layer(), s.op("Conv", x, s.weight(2, 3, 1, 1)), axis=1),
    )()
    y = s.pick(
        lambda: s.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2]),
        lambda: s.op("GlobalAveragePool", y),
        lambda: s.op("PRelu", y, s.weight(dims(y)[1], 1, 1)),
        lambda: s.op("Resize", y, None, [1.0, 1.0, 2.0, 2.0]),
    )()
    if s.pick(0, 1):
        return s.op("Conv", y, s.weight(8, dims(y)[1], 1, 1))
    return s.op("Gemm", s.op("Flatten", y), s.weight(math.prod(dims(y)), 7))


@makes("flattened_softmax")
def flattened_softmax(s, _kind):
    shape = [s.number(2, 4) for _ in range(s.number(3, 4))]
    flat = s.op("Reshape", s.input(shape), [-1, shape[-1]])
    return s.op("Reshape", s.op("Softmax", flat, axis=s.pick(1, -1)), shape)


@makes("key_mask")
def key_mask(s, _kind):
    batch, heads, queries, keys = s.number(1, 2), s.number(2, 3), s.number(2, 5), s.number(2, 5)
    scores = s.input([batch, heads, queries, keys])
    mask = s.input([batch, 1, 1, keys])
    first = s.op("Softmax", s.op("Add", scores, mask), axis=-1)
    return s.op("Softmax", s.op("Add", mask, first), axis=-1)


def additive_mask(s, flags, form):
    """What exporters add to the scores, for `flags` [1, tokens] that are 0 at the padding."""
    tokens = flags.shape[1]
    keys = s.op("Reshape", flags, [1, 1, 1, tokens])
    if form == "product":
        return s.op("Mul", s.op("Sub", 1.0, s.op("Cast", keys, to=ir.DataType.FLOAT)), -1e4)
    if form == "choice":
        is_open = s.op("And", np.ones((1, 1, tokens, 1), bool), s.op("Cast", keys, to=ir.DataType.BOOL))
        return s.op("Where", is_open, 0.0, -3e38)
    spread = s.op("Expand", keys, [1, 1, tokens, tokens])
    is_hidden = s.op("Sub", 1.0, s.op("Cast", spread, to=ir.DataType.FLOAT))
    return s.op("Where", s.op("Cast", is_hidden, to=ir.DataType.BOOL), -3e38, is_hidden)


def attention_layer(s, x, mask, heads, *, guards_nan=False):
    _, tokens, width = x.shape

    def in_heads(order):
        projected = s.op("MatMul", x, s.weight(width, width, spread=0.5 / width**0.5))
        return s.op("Transpose", s.op("Reshape", projected, [1, tokens, heads, width // heads]), perm=order)

    scores = s.op("MatMul", in_heads([0, 2, 1, 3]), in_heads([0, 2, 3, 1]))
    probabilities = s.op("Softmax", s.op("Add", scores, mask), axis=-1)
    if guards_nan:
        probabilities = s.op("Where", s.op("IsNaN", probabilities), 0.0, probabilities)
    mixed = s.op("Transpose", s.op("MatMul", probabilities, in_heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return s.op("Reshape", mixed, [1, tokens, width])


@makes("padded_attention")
def padded_attention(s, _kind):
    tokens, heads = s.number(2, 6), s.number(1, 3)
    x = s.input([1, tokens, heads * s.number(2, 4)])
    flags = s.input([1, tokens], np.int64, low=0, high=2)
    s.samples[flags.name][..., 0] = 1
    mask = additive_mask(s, flags, s.pick("product", "choice", "fill"))
    return attention_layer(s, attention_layer(s, x, mask, heads), mask, heads)


@makes("embedding_lookup")
def embedding_lookup(s, _kind):
    rows = s.number(3, 9)
    table = s.weight(rows, s.number(2, 5))
    table[0] = 0
    return s.op("Gather", table, s.input([1, 12], np.int64, low=-rows, high=rows), axis=s.pick(0, -2))


@makes("late_clamp")
def late_clamp(s, _kind):
    x = s.input([1, 3, 5, 5])
    y = s.op("Concat", *(s.op("Conv", x, s.weight(2, 3, 2, 2)) for _ in range(s.number(1, 3))), axis=s.pick(1, 2))
    y = s.op("Reshape", y, [2, -1]) if s.pick(0, 1) else y
    return s.op("Relu", y) if s.pick(0, 1) else s.op("Clip", y, s.pick(None, -1.0), 0.5)


@makes("mixed_colours")
def mixed_colours(s, _kind):
    mixed = s.pick(1, 3)
    # A bias would reach the padding, so with one the pair must stay as it is.
    bias = s.weight(mixed) if s.number(1, 10) == 1 else None
    colours = s.op("Conv", s.input([1, 3, 9, 8]), s.weight(mixed, 3, 1, 1), bias)
    return s.op("Conv", colours, s.weight(5, mixed, 3, 3), s.weight(5), pads=[1] * 4, strides=[s.pick(1, 2)] * 2)


@makes("inner_arg_max")
def inner_arg_max(s, _kind):
    x = s.input(s.shape(least=2))
    axis = s.number(0, len(x.shape) - 2) - s.pick(0, len(x.shape))
    return s.op(s.pick("ArgMax", "ArgMin"), x, axis=axis, keepdims=s.pick(0, 1), select_last_index=s.pick(0, 1))


@makes("window_3d")
def window_3d(s, _kind):
    x = s.input([s.pick(1, 2), 4, s.number(3, 5), 6, 7])
    kernel = [s.number(1, 3) for _ in range(3)]
    window = {"strides": [s.number(1, 2) for _ in range(3)], "pads": [s.number(0, size - 1) for size in kernel * 2]}
    kind = s.pick("Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool")
    if kind.endswith("Pool"):
        return s.op(kind, x, kernel_shape=kernel, **window)
    groups = s.pick(1, 2, 4)
    weights = s.weight(4, 4 // groups, *kernel), s.pick(None, s.weight(4))
    return s.op(kind, x, *weights, group=groups, dilations=[s.number(1, 2), 1, 1], **window)


@makes("Col2Im")
def col2im(s, kind):
    count = s.pick(1, 2, 2, 3)
    block, strides, dilations = ([s.number(1, most) for _ in range(count)] for most in (3, 3, 2))
    if count != 2:  # There ONNX Runtime, the judge, dilates otherwise than the standard's own reference does.
        dilations = [1] * count
    pads = [s.number(0, 1) for _ in range(2 * count)]
    image = [s.number(5, 8) for _ in range(count)]
    blocks = 1
    for i in range(count):
        blocks *= (image[i] + pads[i] + pads[i + count] - (block[i] - 1) * dilations[i] - 1) // strides[i] + 1
    x = s.input([s.pick(1, 2), s.pick(1, 3, 33) * math.prod(block), blocks])
    return s.op(kind, x, image, block, strides=strides, dilations=dilations, pads=pads)


@makes("shuffled_pixels")
def shuffled_pixels(s, _kind):
    block = s.number(2, 4)
    channels = s.number(1, 3) * block * block
    x = s.input([s.pick(1, 2), channels, 2 * block, 3 * block])
    if s.number(0, 3) == 0:
        return s.op("SpaceToDepth", x, blocksize=block)
    if s.pick(0, 1):
        x = s.op("Conv", x, s.weight(channels, channels, 1, 1), s.pick(None, s.weight(channels)))
    if s.pick(0, 1):
        x = s.op("Clip", x, -1.0, 2.0)
    return s.op("DepthToSpace", x, blocksize=block, mode=s.pick("CRD", "CRD", "DCR"))


@makes("fused_rotary")
def fused_rotary(s, _kind):
    batch, heads, length, half = s.pick(1, 2), s.number(1, 3), s.number(2, 5), s.pick(2, 4)
    unturned = s.pick(0, 4)
    shape = s.pick([batch, length, heads * (2 * half + unturned)], [batch, heads, length, 2 * half + unturned])
    positions = s.pick(
        lambda: [3],
        lambda: s.rng.integers(0, 9, (batch, length)),
        lambda: s.input([batch, length], np.int64, high=9),
    )()
    sizes = {"num_heads": heads, "rotary_embedding_dim": 2 * half} if unturned else {}
    tables = s.weight(9, half), s.weight(9, half)
    return s.op("RotaryEmbedding", s.input(shape), positions, *tables, interleaved=s.pick(0, 1), domain=MS, **sizes)


@makes("other_contrib")
def other_contrib(s, _kind):
    return s.pick(
        lambda: s.op("ExpandDims", s.input([3, 4]), np.int32(1), domain=MS),
        lambda: s.op("TransposeMatMul", s.input([4, 3]), s.input([4, 5]), transA=1, domain=MS),
        lambda: s.op(
            "GridSample", s.input([1, 2, 4, 4]), s.input([1, 3, 3, 2]), mode=s.pick(None, "nearest"), domain=MS
        ),
    )()


@makes("constant_places")
def constant_places(s, _kind):
    shape = s.shape(1, 2, 3, 4, least=2)
    x = s.input(shape)
    reduction = s.pick(None, None, "add", "mul", "max")
    if s.pick(0, 1):
        along = axis(s, x)
        order = s.rng.random(shape).argsort(axis=along)
        indices = np.take(order, range(s.number(1, 2)), axis=along) - s.pick(0, shape[along])
        return s.op("ScatterElements", x, indices, s.input(indices.shape), axis=along, reduction=reduction)
    depth = s.number(1, len(shape))
    rows = s.rng.permutation(math.prod(shape[:depth]))[: s.number(1, 4)]
    indices = np.stack(np.unravel_index(rows, shape[:depth]), axis=-1)
    return s.op("ScatterND", x, indices, s.input([len(rows), *shape[depth:]]), reduction=reduction)


@makes("assigned_box")
def assigned_box(s, _kind):
    """This is how PyTorch exports `x[1:3, :, 2] = y`."""
    shape = s.shape(2, 3, 4, 5)
    starts = [s.number(0, size - 1) for size in shape]
    box = [np.arange(start, s.number(start + 1, size)) for start, size in zip(starts, shape, strict=True)]
    indices = np.stack(np.meshgrid(*box, indexing="ij"), axis=-1)
    return s.op("ScatterND", s.input(shape), indices, s.input(indices.shape[:-1]), reduction=s.pick(None, None, "add"))
