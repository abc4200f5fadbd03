"""Whisper's two graphs, in float. Nodes are named after the checkpoint's modules."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.builder import GraphBuilder
from inlay.models.interface import CacheTensor
from inlay.models.whisper import interface
from inlay.models.whisper.config import WhisperConfig

_CLOSED = -1e4
# GELU(x) is relu(x) - a * exp(this polynomial of a), with a = |x|, to within 1e-4. It starts at the highest power.
_GELU_TAIL = (-0.0190034, -0.33891771, -0.79048032, -0.69314718)
_END_OF_THE_TAIL = 5.0


class _Layers:
    """What the encoder and the decoder are both made of. The residual stream is [1, positions, width]."""

    def __init__(self, name: str, config: WhisperConfig, weights: Mapping[str, Floats], for_fp16: bool = False) -> None:
        self.graph = GraphBuilder(name)
        self._for_fp16 = for_fp16
        self.config = config
        self.weights = weights

    def weight(self, name: str) -> ir.Value:
        return self.graph.constant(name, self.weights[name])

    def product(self, name: str, x: ir.Value, matrix: Floats, bias: Floats | None = None) -> ir.Value:
        """With a matrix of [outputs, inputs]."""
        graph = self.graph
        columns = graph.constant(f"{name}.weight", np.ascontiguousarray(matrix.T))
        if bias is None:
            return graph.op("MatMul", name, x, columns)
        product = graph.op("MatMul", f"{name}.product", x, columns)
        return graph.op("Add", name, product, graph.constant(f"{name}.bias", bias))

    def linear(self, module: str, x: ir.Value) -> ir.Value:
        return self.product(module, x, self.weights[f"{module}.weight"], self.weights.get(f"{module}.bias"))

    def queries(self, module: str, normed: ir.Value, heads: int) -> ir.Value:
        """With the scale of the scores folded in."""
        scale = (self.config.d_model // heads) ** -0.5
        matrix, bias = (self.weights[f"{module}.q_proj.{name}"] * scale for name in ("weight", "bias"))
        return self.product(f"{module}.q_proj", normed, matrix, bias)

    def norm(self, module: str, x: ir.Value) -> ir.Value:
        scale, bias = (self.weight(f"{module}.{name}") for name in ("weight", "bias"))
        return self.graph.op("LayerNormalization", module, x, scale, bias, axis=-1, epsilon=1e-5)

    def gelu(self, name: str, x: ir.Value) -> ir.Value:
        """Most of Whisper's neurons rest in GELU's negative tail, where an NPU's own fp16 GELU is off by up to a
        third. Those errors add up, so for fp16 the decoder computes the tail by itself. In the encoder that would
        cost five times the cycles."""
        graph = self.graph
        if not self._for_fp16:
            return graph.op("Gelu", name, x)
        end, first, *others = (graph.constant(f"gelu{n}", np.float32(n)) for n in (_END_OF_THE_TAIL, *_GELU_TAIL))
        size = graph.op("Min", f"{name}.bounded", graph.op("Abs", f"{name}.size", x), end)
        series = first
        for power, term in enumerate(others):
            series = graph.op("Add", f"{name}.sum{power}", graph.op("Mul", f"{name}.term{power}", size, series), term)
        tail = graph.op("Mul", f"{name}.tail", size, graph.op("Exp", f"{name}.share", series))
        return graph.op("Sub", name, graph.op("Relu", f"{name}.positive", x), tail)

    def reshape(self, x: ir.Value, *shape: int, name: str | None = None) -> ir.Value:
        return self.graph.op("Reshape", name or f"{x.name}.shaped", x, self.graph.ints(*shape))

    def attend(self, at: str, q: ir.Value, k: ir.Value, v: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        """The keys are columns."""
        graph = self.graph
        scores = graph.op("MatMul", f"{at}.scores", q, k)
        scores = graph.op("Add", f"{at}.masked", scores, mask) if mask else scores
        return graph.op("MatMul", f"{at}.mixed", graph.op("Softmax", f"{at}.probabilities", scores, axis=-1), v)

    def add_attention(self, module: str, stream: ir.Value, mixed: ir.Value) -> ir.Value:
        merged = self.reshape(mixed, 1, -1, self.config.d_model)
        return self.graph.op("Add", f"{module}.stream", stream, self.linear(f"{module}.out_proj", merged))

    def add_mlp(self, layer: str, stream: ir.Value) -> ir.Value:
        wide = self.linear(f"{layer}.fc1", self.norm(f"{layer}.final_layer_norm", stream))
        branch = self.linear(f"{layer}.fc2", self.gelu(f"{layer}.gelu", wide))
        return self.graph.op("Add", f"{layer}.stream", stream, branch)

    def cross_shape(self, kind: str) -> tuple[int, ...]:
        heads = self.config.decoder_attention_heads
        rows = (self.config.max_source_positions, self.config.d_model // heads)
        return (1, heads, *(rows[::-1] if kind == "k" else rows))


def encoder_graph(config: WhisperConfig, weights: Mapping[str, Floats]) -> ir.Model:
    """From a window's features to the keys and values that each of the decoder's layers attends to."""
    layers = _Layers(interface.ENCODER, config, weights)
    graph = layers.graph
    stream = _stem(layers, graph.input(interface.FEATURES, (1, config.num_mel_bins, 2 * config.max_source_positions)))
    for index in range(config.encoder_layers):
        layer = f"encoder.layers.{index}"
        stream = layers.add_mlp(layer, _add_encoder_attention(layers, f"{layer}.self_attn", stream))
    sound = layers.norm("encoder.layer_norm", stream)
    for index in range(config.decoder_layers):
        for kind, order in (("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
            rows = layers.linear(f"decoder.layers.{index}.encoder_attn.{kind}_proj", sound)
            heads = layers.reshape(rows, 1, config.max_source_positions, config.decoder_attention_heads, -1)
            graph.output(
                graph.op("Transpose", interface.cross(kind, index), heads, perm=order), layers.cross_shape(kind)
            )
    return graph.model()


def _stem(layers: _Layers, features: ir.Value) -> ir.Value:
    """The two convolutions of width 3, as products with matrices: an NPU tiles a signal of one long row badly."""
    graph = layers.graph
    width = layers.config.d_model
    positions = layers.config.max_source_positions

    def cut(x: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        return graph.op("Slice", f"{x.name}.{start}", x, graph.ints(start), graph.ints(end), graph.ints(axis))

    def taps(module: str) -> Floats:
        return layers.weights[f"{module}.weight"].transpose(0, 2, 1).reshape(width, -1)

    frames = graph.op("Transpose", "encoder.frames", features, perm=[0, 2, 1])
    padded = graph.op("Pad", "encoder.padded", frames, graph.ints(0, 1, 0, 0, 1, 0))
    neighbours = graph.op(
        "Concat", "encoder.neighbours", *(cut(padded, 1, i, i + 2 * positions) for i in range(3)), axis=2
    )
    first = layers.product("encoder.conv1", neighbours, taps("encoder.conv1"), layers.weights["encoder.conv1.bias"])
    # With a stride of 2, a position reads its own pair of frames, and the second of the pair before.
    pairs = layers.reshape(graph.op("Gelu", "encoder.conv1.gelu", first), 1, positions, 2 * width)
    seconds = cut(cut(pairs, 2, width, 2 * width), 1, 0, positions - 1)
    before = graph.op("Pad", "encoder.conv2.before", seconds, graph.ints(0, 1, 0, 0, 0, 0))
    matrix = taps("encoder.conv2")
    second = graph.op(
        "Add",
        "encoder.conv2",
        layers.product("encoder.conv2.own", pairs, matrix[:, width:], layers.weights["encoder.conv2.bias"]),
        layers.product("encoder.conv2.earlier", before, matrix[:, :width]),
    )
    sound = graph.op("Gelu", "encoder.conv2.gelu", second)
    return graph.op("Add", "encoder.embed_positions", sound, layers.weight("encoder.embed_positions.weight"))


def _add_encoder_attention(layers: _Layers, module: str, stream: ir.Value) -> ir.Value:
    """A branch for each head, as the scores of all of them at once would spill from an NPU's fast memory."""
    graph = layers.graph
    count = layers.config.encoder_attention_heads

    def heads(x: ir.Value, axis: int) -> Sequence[ir.Value]:
        return graph.multi_op("Split", [f"{x.name}.{i}" for i in range(count)], x, axis=axis, num_outputs=count)

    normed = layers.norm(f"{module}_layer_norm", stream)
    q = layers.queries(module, normed, count)
    k, v = (layers.linear(f"{module}.{kind}_proj", normed) for kind in "kv")
    columns = graph.op("Transpose", f"{k.name}.columns", k, perm=[0, 2, 1])
    branches = zip(heads(q, 2), heads(columns, 1), heads(v, 2), strict=True)
    mixed = [layers.attend(f"{module}.head{index}", *each) for index, each in enumerate(branches)]
    return layers.add_attention(module, stream, graph.op("Concat", f"{module}.merged", *mixed, axis=2))


def decoder_graph(config: WhisperConfig, weights: Mapping[str, Floats], *, for_fp16: bool = False) -> ir.Model:
    """From one token, the cache of those before it, and the encoder's result, to the next token's logits."""
    layers = _Layers(interface.DECODER, config, weights, for_fp16)
    graph = layers.graph
    heads = config.decoder_attention_heads
    length = config.context_length
    token, position = (graph.input(name, (1, 1), ir.DataType.INT32) for name in (interface.TOKEN, interface.POSITION))
    places = graph.constant("decoder.embed_positions.weight", weights["decoder.embed_positions.weight"][:length])
    stream = graph.op(
        "Add",
        "decoder.stream",
        graph.op("Gather", "decoder.embed_tokens", layers.weight("decoder.embed_tokens.weight"), token),
        graph.op("Gather", "decoder.embed_positions", places, position),
    )
    # The token's own key comes after the cache's, and is always open.
    columns = graph.constant("columns", np.array([*range(length), -1], np.int32))
    depths = (graph.constant(name, np.float32(depth)) for name, depth in (("open", 0), ("closed", _CLOSED)))
    mask = graph.op("Where", "mask", graph.op("Less", "is_open", columns, position), *depths)

    for index in range(config.decoder_layers):
        layer = f"decoder.layers.{index}"
        module = f"{layer}.self_attn"
        normed = layers.norm(f"{module}_layer_norm", stream)
        q = layers.reshape(layers.queries(module, normed, heads), 1, heads, 1, -1)
        k, v = (_with_cache(layers, module, normed, CacheTensor(kind, index)) for kind in "kv")
        stream = layers.add_attention(module, stream, layers.attend(module, q, k, v, mask))

        module = f"{layer}.encoder_attn"
        normed = layers.norm(f"{module}_layer_norm", stream)
        q = layers.reshape(layers.queries(module, normed, heads), 1, heads, 1, -1)
        k, v = (graph.input(interface.cross(kind, index), layers.cross_shape(kind)) for kind in "kv")
        stream = layers.add_mlp(layer, layers.add_attention(module, stream, layers.attend(module, q, k, v)))

    head = weights.get("proj_out.weight", weights["decoder.embed_tokens.weight"])
    logits = layers.product(interface.LOGITS, layers.norm("decoder.layer_norm", stream), head)
    graph.output(logits, (1, 1, config.vocab_size))
    return graph.model()


def _with_cache(layers: _Layers, module: str, normed: ir.Value, cache: CacheTensor) -> ir.Value:
    """The cached keys or values, and then the token's own. A token's values are a row, and its keys a column."""
    graph = layers.graph
    heads = layers.config.decoder_attention_heads
    size = layers.config.d_model // heads
    row = layers.linear(f"{module}.{cache.kind}_proj", normed)
    length = layers.config.context_length
    if cache.kind == "v":
        name, axis = f"{module}.values", 2
        new_shape, past_shape = (1, heads, 1, size), (1, heads, length, size)
    else:
        name, axis = f"{module}.keys", 3
        new_shape, past_shape = (1, heads, size, 1), (1, heads, size, length)
    new = layers.reshape(row, *new_shape, name=cache.new)
    graph.output(new, new_shape)
    return graph.op("Concat", name, graph.input(cache.past, past_shape), new, axis=axis)
