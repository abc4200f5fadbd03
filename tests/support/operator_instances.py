"""How to draw each operator that the QNN provider has a builder for, and common pairs of them."""

import numpy as np
import onnx_ir as ir

from tests.support.instances import MAKERS, makes

NUMBERS = (np.float32,) * 4 + (np.int32, np.int64)
ANY_TYPE = (np.float32,) * 6 + (np.int32, np.int64, np.bool_)


def dims(value):
    return list(value.shape.numpy())


def axis(s, value):
    return s.number(-len(value.shape), len(value.shape) - 1)


def broadcast(s, shape):
    return [s.pick(size, size, 1) for size in shape[s.pick(0, 0, s.number(0, len(shape))) :]]


@makes("Atan Ceil Cos Elu Erf Exp Floor HardSwish Relu Round Selu Sigmoid Sin Softplus Tanh Identity IsNaN IsInf")
def unary(s, kind):
    return s.op(kind, s.input())


@makes("Abs Neg Sign")
def signed(s, kind):
    return s.op(kind, s.input(dtype=s.pick(*NUMBERS), low=-5, high=5))


@makes("Asin Log Reciprocal Sqrt Tan")
def positive(s, kind):
    return s.op(kind, s.input(low=0.1, high=0.9))


@makes("LeakyRelu ThresholdedRelu HardSigmoid Gelu")
def activation(s, kind):
    options = {"approximate": s.pick("none", "tanh")} if kind == "Gelu" else {"alpha": s.pick(None, 0.1, 1 / 6, 1.5)}
    return s.op(kind, s.input(), **options)


@makes("Clip")
def clip(s, kind):
    x = s.input()
    return s.op(
        kind, x, s.pick(None, 0.0, -1.0, 0.2), s.pick(None, 6.0, 0.7) if s.pick(0, 1, 1) else s.input([], low=1, high=2)
    )


@makes("Add Sub Mul Div Max Min Equal Greater GreaterOrEqual Less LessOrEqual Mod Sum Mean")
def binary(s, kind):
    dtype = np.float32 if kind in ("Sum", "Mean") else s.pick(*NUMBERS)
    x, other = s.input(dtype=dtype), s.input
    bounds = {"low": 1, "high": 4} if kind in ("Div", "Mod") else {}
    shape = broadcast(s, dims(x))
    operands = [x, other(shape, dtype, **bounds) if s.pick(0, 1) else s.rng.uniform(1, 4, shape).astype(dtype)]
    if kind in ("Sum", "Mean", "Max", "Min") and s.pick(0, 0, 1):
        operands.append(other(dims(x), dtype))
    return s.op(kind, *operands, fmod=1 if kind == "Mod" and dtype == np.float32 else None)


@makes("Pow")
def power(s, kind):
    exponent = s.pick(2.0, 3.0, 0.5, 1.7, -1.0, 2)
    return s.op(kind, s.input() if exponent in (2, 3) else s.input(low=0.3, high=3), exponent)


@makes("And Or Xor Not")
def logical(s, kind):
    x = s.input(dtype=np.bool_)
    return s.op(kind, x) if kind == "Not" else s.op(kind, x, s.input(broadcast(s, dims(x)), np.bool_))


@makes("Where")
def where(s, kind):
    dtype = s.pick(*ANY_TYPE)
    x = s.input(dtype=dtype)
    other = s.input(dims(x), dtype) if s.pick(0, 1) else np.array(-3, dtype)
    return s.op(kind, s.input(broadcast(s, dims(x)), np.bool_), x, other)


@makes("PRelu")
def prelu(s, kind):
    x = s.image()
    return s.op(kind, x, s.weight(s.pick(1, dims(x)[1]), *[1] * (len(x.shape) - 2)))


@makes("Cast")
def cast(s, kind):
    source, to = s.rng.choice([np.float32, np.int32, np.int64, np.bool_, np.uint8], 2, replace=False)
    x = s.input(dtype=source, low=0, high=2 if source == np.bool_ else 90)
    if source == np.float32:  # Next to a whole number, any rounding at all would change the result.
        s.samples[x.name] = np.floor(s.samples[x.name]) + np.float32(0.4)
    return s.op(kind, x, to=ir.DataType.from_numpy(np.dtype(to)))


@makes("Softmax LogSoftmax LpNormalization ArgMax ArgMin")
def along_an_axis(s, kind):
    x = s.input(s.shape(least=2))
    extra = {"p": s.pick(2, 2, 1)} if kind == "LpNormalization" else {}
    if kind.startswith("Arg"):
        extra = {"keepdims": s.pick(0, 1), "select_last_index": s.pick(0, 0, 0, 1)}
    return s.op(kind, x, axis=s.pick(-1, axis(s, x)), **extra)


@makes("ReduceMax ReduceMin ReduceMean ReduceSum ReduceProd ReduceL2 ReduceLogSumExp")
def reduction(s, kind):
    x = s.input(dtype=s.pick(*NUMBERS) if kind in ("ReduceMax", "ReduceMin", "ReduceSum") else np.float32)
    axes = s.rng.permutation(len(x.shape))[: 1 if kind == "ReduceProd" else s.number(1, 2)]
    return s.op(kind, x, axes, keepdims=s.pick(0, 1))


@makes("CumSum")
def cumsum(s, kind):
    x = s.input(dtype=s.pick(*NUMBERS))
    return s.op(kind, x, axis(s, x), exclusive=s.pick(0, 0, 0, 0, 1), reverse=s.pick(0, 0, 0, 0, 1))


@makes("TopK")
def top_k(s, kind):
    x = s.input(s.shape(least=3))
    return s.op(kind, x, [2], axis=s.pick(-1, axis(s, x)), largest=s.pick(1, 1, 1, 0), outputs=2)


def window(s, x, *, dilated=0.25):
    count = len(x.shape) - 2
    kernel = [s.pick(1, 2, 3, 3, 5) for _ in range(count)]
    options = {"kernel_shape": kernel, "strides": [s.pick(1, 1, 2, 3) for _ in range(count)]}
    if s.pick(0, 0, 0, 1):
        return options | {"auto_pad": s.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    options["pads"] = [s.number(0, size // 2) for size in kernel * 2]
    return options | ({"dilations": [s.pick(1, 2, 2) for _ in range(count)]} if s.rng.random() < dilated else {})


@makes("Conv ConvTranspose")
def convolution(s, kind="Conv", x=None):
    x = x or s.image()
    channels, options = dims(x)[1], window(s, x)
    group = s.pick(1, 1, channels, 3 if channels % 3 == 0 else 1)
    outputs = group * s.pick(1, 1, 2, 5)
    shape = [outputs, channels // group] if kind == "Conv" else [channels, outputs // group]
    weight = s.weight(*shape, *options["kernel_shape"])
    if kind == "ConvTranspose" and "pads" in options and s.pick(0, 1):
        options["output_padding"] = [s.number(0, stride - 1) for stride in options["strides"]]
    weight = s.input(weight.shape) if s.rng.random() < 0.08 else weight
    return s.op(kind, x, weight, s.pick(None, s.weight(outputs)), group=group, **options)


@makes("AveragePool MaxPool LpPool")
def pool(s, kind, x=None):
    x = x or s.image()
    options = window(s, x, dilated=0.2)
    extra = {"count_include_pad": s.pick(0, 1)} if kind == "AveragePool" else {}
    return s.op(kind, x, ceil_mode=s.pick(0, 0, 1) if "pads" in options else 0, **options, **extra)


@makes("GlobalAveragePool GlobalMaxPool")
def global_pool(s, kind):
    return s.op(kind, s.image())


@makes("MatMul")
def matmul(s, kind):
    x = s.input()
    shape = [dims(x)[-1], s.pick(1, 3, 10, 33)]
    batched = [*broadcast(s, dims(x)[:-2]), *shape]
    return s.op(kind, x, s.pick(lambda: s.weight(*shape), lambda: s.input(batched), lambda: s.weight(*batched))())


@makes("Gemm")
def gemm(s, kind):
    x, flipped, n = s.input(s.shape(2)), s.pick(0, 0, 0, 1), s.pick(1, 3, 10, 33)
    m, k = dims(x)[:: -1 if flipped else 1]
    transposed = s.pick(0, 1)
    weight = s.weight(*([n, k] if transposed else [k, n]))
    bias = s.pick(None, s.weight(n), s.weight(n), s.weight(1, n), s.weight(m, n), s.weight(1))
    scales = {"alpha": s.pick(1.0, 1.0, 1.0, 0.5), "beta": s.pick(1.0, 1.0, 1.0, 2.0)}
    weight = s.input(weight.shape) if s.rng.random() < 0.2 else weight
    return s.op(kind, x, weight, bias, transA=flipped, transB=transposed, **scales)


@makes("Einsum")
def einsum(s, kind):
    equation = s.pick(
        *("ij,jk->ik", "bhij,bhjk->bhik", "bhid,bhjd->bhij", "btc,chd->bthd", "bthd,bshd->bhts", "...ij,...jk"),
        *("ij->ji", "abc->b", "ii->i", "bii", "i,j->ij", "bi,ij,bj->b", "bd,bd->b", "a...c,c->...a", "bij,bij->bij"),
    )
    sizes = {letter: s.pick(2, 3, 5, 8) for letter in sorted(set(equation))}
    shapes = [[sizes[letter] for letter in term.replace("...", ".")] for term in equation.split("->")[0].split(",")]
    others = (s.input(shape) if s.pick(0, 1) else s.weight(*shape) for shape in shapes[1:])
    return s.op(kind, s.input(shapes[0]), *others, equation=equation)


@makes("BatchNormalization")
def batch_norm(s, kind="BatchNormalization", x=None):
    x = x or s.input(s.shape(2, 3, 4, 4, 5))
    count = dims(x)[1]
    return s.op(kind, x, s.weight(count, mean=1), s.weight(count), s.weight(count), s.weight(count) ** 2 + 0.3)


@makes("InstanceNormalization GroupNormalization LRN")
def channel_norm(s, kind):
    x = s.image()
    count = dims(x)[1]
    if kind == "LRN":
        return s.op(kind, x, size=s.pick(3, 5), alpha=s.pick(1e-4, 0.1))
    groups = s.pick(1, count, 3 if count % 3 == 0 else 1) if kind == "GroupNormalization" else None
    return s.op(kind, x, s.weight(count, mean=1), s.weight(count), num_groups=groups)


@makes("LayerNormalization RMSNormalization")
def layer_norm(s, kind, x=None):
    x = x or s.input(s.shape(least=5))
    start = -min(s.pick(1, 1, 1, 2), len(x.shape))
    bias = [s.weight(*dims(x)[start:])] if kind == "LayerNormalization" and s.pick(0, 1, 1) else []
    return s.op(kind, x, s.weight(*dims(x)[start:], mean=1), *bias, axis=start)


@makes("Reshape Flatten Squeeze Unsqueeze")
def reshape(s, kind):
    x = s.input(dtype=s.pick(*ANY_TYPE))
    if kind == "Reshape":
        return s.op(kind, x, [*s.rng.permutation(dims(x))[: s.number(0, len(x.shape))], -1], allowzero=s.pick(0, 1))
    return s.op(kind, x, [axis(s, x)]) if kind == "Unsqueeze" else s.op(kind, x)


@makes("Transpose")
def transpose(s, kind, x=None):
    x = x or s.input(s.shape(2, 3, 4, 4, 5, 6), s.pick(*ANY_TYPE))
    return s.op(kind, x, perm=s.rng.permutation(len(x.shape)).tolist())


@makes("Concat")
def concat(s, kind):
    dtype = s.pick(*ANY_TYPE)
    x = s.input(dtype=dtype)
    along, shape = axis(s, x), dims(x)
    shape[along] = s.pick(1, 3, 8)
    other = s.input(shape, dtype) if s.pick(0, 1) else s.weight(*shape, spread=3).astype(dtype)
    return s.op(kind, x, other, axis=along)


@makes("Split")
def split(s, kind):
    x = s.input(s.shape(least=3), s.pick(*ANY_TYPE))
    along = axis(s, x)
    if s.pick(0, 1):
        return s.op(kind, x, axis=along, num_outputs=2, outputs=2)
    return s.op(kind, x, [1, dims(x)[along] - 1], axis=along, outputs=2)


@makes("Slice")
def slice_(s, kind):
    x, step = s.input(s.shape(least=2), s.pick(*ANY_TYPE)), s.pick(1, 1, 2, 3, -1, -2)
    start, end = (s.pick(0, 1, -2), s.pick(2**62, -1)) if step > 0 else (s.pick(-1, -2), s.pick(-(2**62), 0))
    return s.op(kind, x, [start], [end], [axis(s, x)], [step])


@makes("Expand Tile")
def repeat(s, kind):
    shape = s.shape(1, 2, 3, 4, 4, 5, 6)
    if kind == "Tile":
        return s.op(kind, s.input(shape, s.pick(*ANY_TYPE)), [s.pick(1, 1, 2) for _ in shape])
    return s.op(kind, s.input(broadcast(s, shape) or [1], s.pick(*ANY_TYPE)), shape)


@makes("Pad")
def pad(s, kind="Pad", x=None):
    x, mode = x or s.input(s.shape(least=3)), s.pick("constant", "constant", "constant", "reflect", "edge", "wrap")
    choices = (0, 0, 1, 1, 2, -1) if mode == "constant" and s.pick(0, 0, 1) else (0, 0, 1, 1, 2)
    skipped = s.pick(0, min(2, len(x.shape) - 1), min(2, len(x.shape) - 1))
    pads = [0 if index < skipped else s.pick(*choices) for _ in range(2) for index in range(len(x.shape))]
    return s.op(kind, x, pads, s.pick(None, None, 0.0, 1.5) if mode == "constant" else None, mode=mode)


@makes("Gather")
def gather(s, kind):
    table = s.pick(0, 0, 1)
    x = s.value(s.weight(*s.shape(1, 2, 3, least=2))) if table else s.input(s.shape(least=2), s.pick(*ANY_TYPE))
    along = axis(s, x)
    size, shape = dims(x)[along], s.pick([], [4], [2, 5])
    low = s.pick(0, 0, -size)
    dynamic = table or s.pick(0, 0, 1)
    indices = (
        s.input(shape or [3], s.pick(np.int32, np.int64), 0, size) if dynamic else s.rng.integers(low, size, shape)
    )
    return s.op(kind, x, indices, axis=along)


@makes("GatherElements ScatterElements")
def by_elements(s, kind):
    x = s.input(s.shape(least=3))
    along = axis(s, x)
    indices = np.take(s.rng.random(dims(x)).argsort(along), [0, 1], along)
    if kind == "GatherElements":
        return s.op(kind, x, indices if s.pick(0, 1) else s.input(indices.shape, np.int64, 0, 3), axis=along)
    return s.op(kind, x, indices, s.input(indices.shape), axis=along, reduction=s.pick("none", "none", "add", "min"))


@makes("GatherND ScatterND")
def by_coordinates(s, kind):
    x = s.input(s.shape(2, 3, 4, 5, least=3)[::-1])
    depth = s.pick(1, 2)
    indices = np.array([[2, 1], [0, 0]])[:, :depth]
    if kind == "GatherND":
        return s.op(kind, x, indices)
    return s.op(kind, x, indices, s.input([2, *dims(x)[depth:]]), reduction=s.pick("none", "none", "add", "max"))


@makes("OneHot")
def one_hot(s, kind):
    return s.op(kind, s.input(s.shape(1, 2, 3), np.int64, 0, 7), 7, [0.0, 1.0], axis=s.pick(-1, 0))


@makes("DepthToSpace SpaceToDepth")
def blocks(s, kind):
    block = s.pick(2, 3)
    if kind == "SpaceToDepth":
        return s.op(kind, s.input([s.pick(1, 2), s.pick(1, 3, 5), block * 3, block * s.pick(2, 7)]), blocksize=block)
    x = s.input([s.pick(1, 2), block**2 * s.pick(1, 3), 5, s.pick(3, 8)])
    return s.op(kind, x, blocksize=block, mode=s.pick("DCR", "CRD"))


@makes("Resize")
def resize(s, kind="Resize", x=None):
    x, mode = x or s.image(), s.pick("nearest", "nearest", "linear", "linear", "cubic")
    scales = [1.0, 1.0, *(s.pick(2.0, 2.0, 2.0, 3.0, 1.5, 0.5, 0.7) for _ in dims(x)[2:])]
    options = {
        "mode": mode,
        "coordinate_transformation_mode": s.pick("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
        "nearest_mode": s.pick("floor", "floor", "round_prefer_floor", "round_prefer_ceil", "ceil"),
        "antialias": int(mode != "nearest" and s.rng.random() < 0.2),
    }
    sizes = [int(size * scale) for size, scale in zip(dims(x), scales, strict=True)]
    return s.op(kind, x, None, *s.pick((scales,), (None, sizes)), **options)


@makes("GridSample")
def grid_sample(s, kind):
    x = s.image(4)
    options = {"mode": s.pick("linear", "linear", "cubic"), "padding_mode": s.pick("zeros", "border", "reflection")}
    return s.op(kind, x, s.input([dims(x)[0], 5, 7, 2], low=-1.1, high=1.1), align_corners=s.pick(0, 1), **options)


@makes("RoiAlign")
def roi_align(s, kind):
    s.graph.opset_imports[""] = 21  # the last for which ONNX Runtime has a kernel
    boxes = np.array([[0, 0, 5, 6], [1, 2, 6, 4]], np.float32)
    options = {"mode": s.pick("avg", "avg", "max"), "sampling_ratio": s.pick(0, 2, 2)}
    options["coordinate_transformation_mode"] = s.pick("half_pixel", "output_half_pixel")
    return s.op(kind, s.image(4), boxes, [0, 0], output_height=3, output_width=2, **options)


@makes("STFT")
def stft(s, kind):
    length = s.pick(16, 25, 64)
    window = s.pick(None, np.hanning(length).astype(np.float32))
    return s.op(kind, s.input([s.pick(1, 2), 150, 1]), s.pick(5, 16), window, length, onesided=s.pick(1, 1, 0))


@makes("RNN GRU LSTM")
def recurrent(s, kind):
    gates, hidden = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind], s.pick(3, 16)
    direction = s.pick("forward", "forward", "reverse", "bidirectional")
    ways, batch, width = 1 + (direction == "bidirectional"), s.pick(1, 3), s.pick(5, 12)
    weights = s.weight(ways, gates * hidden, width, spread=0.3), s.weight(ways, gates * hidden, hidden, spread=0.3)
    states = [s.input([ways, batch, hidden]) for _ in range(s.pick(0, 1 + (kind == "LSTM")))]
    options = {"linear_before_reset": s.pick(0, 1)} if kind == "GRU" else {}
    inputs = s.input([s.pick(1, 4), batch, width]), *weights, s.pick(None, s.weight(ways, 2 * gates * hidden)), None
    return s.op(
        kind, *inputs, *states, hidden_size=hidden, direction=direction, outputs=2 + (kind == "LSTM"), **options
    )


@makes("Attention")
def attention(s, kind):
    batch, heads, size, length = s.pick(1, 2), s.pick(1, 2, 4), s.pick(4, 8), s.pick(5, 9)
    kv_heads, keys, flat = s.pick(heads, 1, max(heads // 2, 1)), s.pick(length, length + 2), s.pick(0, 1)
    shapes = [[batch, heads, length, size], *[[batch, kv_heads, keys, size]] * 2]
    inputs = [s.input([b, n, h * d] if flat else [b, h, n, d]) for b, h, n, d in shapes]
    allowed = (s.rng.random((length, keys)) < 0.7) | (np.arange(keys) == 0)
    mask = s.pick(None, None, allowed, s.weight(1, heads, length, keys))
    options = {"q_num_heads": heads, "kv_num_heads": kv_heads} if flat else {}
    causal = int(keys == length and s.pick(0, 1))
    return s.op(kind, *inputs, mask, is_causal=causal, scale=s.pick(None, 0.2), **options)


_FOLLOWERS = {
    "Relu": lambda s, x: s.op("Relu", x),
    "Clip": lambda s, x: s.op("Clip", x, 0.0, s.pick(1.0, 6.0)),
    "Sigmoid": lambda s, x: s.op("Sigmoid", x),
    "Mul": lambda s, x: s.op("Mul", x, s.input(broadcast(s, dims(x)))),
    "Add": lambda s, x: s.op("Add", x, s.weight(*broadcast(s, dims(x)))),
    "Softmax": lambda s, x: s.op("Softmax", x),
    "Transpose": lambda s, x: transpose(s, "Transpose", x),
    "Conv": lambda s, x: convolution(s, "Conv", x),
    "MaxPool": lambda s, x: pool(s, "MaxPool", x),
    "AveragePool": lambda s, x: pool(s, "AveragePool", x),
}
_LEADERS = {
    "Conv": convolution,
    "Pad": pad,
    "Resize": resize,
    "BatchNormalization": batch_norm,
    "LayerNormalization": layer_norm,
    "RMSNormalization": layer_norm,
    "AveragePool": pool,
    "Transpose": transpose,
}


@makes("pair")
def pair(s, _kind):
    first = s.pick(*_LEADERS)
    return _FOLLOWERS[s.pick(*_FOLLOWERS)](s, _LEADERS[first](s, first, s.image(4)))


KINDS = sorted(MAKERS)
_MANY_FORMS = {"pair": 8, "Resize": 6, "Pad": 5, "AveragePool": 4, "Conv": 4, "ConvTranspose": 4}
_MANY_FORMS |= dict.fromkeys(("Gemm", "MatMul", "MaxPool"), 3) | dict.fromkeys(("Attention", "Einsum", "Gather"), 2)


def draws(first, count):
    """Kinds and seeds: `count` of each kind, and more of those with many forms."""
    times = {kind: _MANY_FORMS.get(kind, 1) for kind in KINDS}
    return [(kind, seed) for kind in KINDS for seed in range(first * times[kind], (first + count) * times[kind])]
