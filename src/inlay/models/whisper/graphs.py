"""Whisper's two graphs, in float. Nodes are named after the checkpoint's modules."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.models.encoder_layers import EncoderLayers
from inlay.models.states import StateSpec
from inlay.models.whisper import interface
from inlay.models.whisper.config import WhisperConfig
from inlay.models.whisper.states import cross_attention_states, self_attention_states

_CLOSED = -1e4
# GELU(x) is relu(x) - a * exp(this polynomial of a), with a = |x|, to within 1e-4. It starts at the highest power.
_GELU_TAIL = (-0.0190034, -0.33891771, -0.79048032, -0.69314718)
_END_OF_THE_TAIL = 5.0


class _Layers(EncoderLayers):
    """What the encoder and the decoder are both made of."""

    def __init__(self, name: str, config: WhisperConfig, weights: Mapping[str, Floats], for_fp16: bool = False) -> None:
        super().__init__(name, config.d_model, weights, epsilon=1e-5)
        self._for_fp16 = for_fp16
        self.config = config

    def gelu(self, name: str, x: ir.Value) -> ir.Value:
        """For fp16, GELU's tail is computed from a polynomial.

        Most of Whisper's neurons rest in that negative tail, where an NPU's own fp16 GELU is off by up to a third, and
        those errors add up. Only the decoder does this: in the encoder it would cost five times the cycles.
        """
        graph = self.graph
        if not self._for_fp16:
            return graph.op("Gelu", name, x)
        end = graph.constant(f"gelu{_END_OF_THE_TAIL}", np.float32(_END_OF_THE_TAIL))
        coefficients = [graph.constant(f"gelu{value}", np.float32(value)) for value in _GELU_TAIL]
        magnitude = graph.op("Min", f"{name}.bounded", graph.op("Abs", f"{name}.size", x), end)
        polynomial = coefficients[0]
        for index, coefficient in enumerate(coefficients[1:]):
            term = graph.op("Mul", f"{name}.term{index}", magnitude, polynomial)
            polynomial = graph.op("Add", f"{name}.sum{index}", term, coefficient)
        tail = graph.op("Mul", f"{name}.tail", magnitude, graph.op("Exp", f"{name}.share", polynomial))
        return graph.op("Sub", name, graph.op("Relu", f"{name}.positive", x), tail)

    def add_mlp(self, layer: str, stream: ir.Value) -> ir.Value:
        normed = self.norm(f"{layer}.final_layer_norm", stream)
        wide = self.linear(f"{layer}.fc1", normed)
        branch = self.linear(f"{layer}.fc2", self.gelu(f"{layer}.gelu", wide))
        return self.graph.op("Add", f"{layer}.stream", stream, branch)


def encoder_graph(config: WhisperConfig, weights: Mapping[str, Floats]) -> ir.Model:
    """From a window's features to the keys and values that each of the decoder's layers attends to."""
    layers = _Layers(interface.ENCODER, config, weights)
    graph = layers.graph
    features = graph.input(interface.FEATURES, (1, config.num_mel_bins, 2 * config.max_source_positions))
    stream = _stem(layers, features)
    for index in range(config.encoder_layers):
        layer = f"encoder.layers.{index}"
        normed = layers.norm(f"{layer}.self_attn_layer_norm", stream)
        stream = layers.add_self_attention(f"{layer}.self_attn", stream, normed, config.encoder_attention_heads)
        stream = layers.add_mlp(layer, stream)
    sound = layers.norm("encoder.layer_norm", stream)
    for index in range(config.decoder_layers):
        keys, values = cross_attention_states(config, index, "float32")
        _give_cross_attention(layers, f"decoder.layers.{index}.encoder_attn.k_proj", sound, keys)
        _give_cross_attention(layers, f"decoder.layers.{index}.encoder_attn.v_proj", sound, values)
    return graph.model()


def _give_cross_attention(layers: _Layers, projection: str, sound: ir.Value, state: StateSpec) -> None:
    """Make one of the decoder's cross-attention states an output of the encoder."""
    config = layers.config
    rows = layers.linear(projection, sound)
    heads = layers.reshape(rows, 1, config.max_source_positions, config.decoder_attention_heads, -1)
    order = [0, 2, 3, 1] if state.layout == "columns" else [0, 2, 1, 3]
    laid_out = layers.graph.op("Transpose", state.output, heads, perm=order)
    layers.graph.output(laid_out, state.input_shape(config.context_length))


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
    shifted = [cut(padded, 1, shift, shift + 2 * positions) for shift in range(3)]
    neighbours = graph.op("Concat", "encoder.neighbours", *shifted, axis=2)
    first = layers.product("encoder.conv1", neighbours, taps("encoder.conv1"), layers.weights["encoder.conv1.bias"])
    # With a stride of 2, a position reads its own pair of frames, and the second of the pair before.
    pairs = layers.reshape(graph.op("Gelu", "encoder.conv1.gelu", first), 1, positions, 2 * width)
    seconds = cut(cut(pairs, 2, width, 2 * width), 1, 0, positions - 1)
    before = graph.op("Pad", "encoder.conv2.before", seconds, graph.ints(0, 1, 0, 0, 0, 0))
    matrix = taps("encoder.conv2")
    from_own = layers.product("encoder.conv2.own", pairs, matrix[:, width:], layers.weights["encoder.conv2.bias"])
    from_earlier = layers.product("encoder.conv2.earlier", before, matrix[:, :width])
    second = graph.op("Add", "encoder.conv2", from_own, from_earlier)
    sound = graph.op("Gelu", "encoder.conv2.gelu", second)
    return graph.op("Add", "encoder.embed_positions", sound, layers.weight("encoder.embed_positions.weight"))


def decoder_graph(config: WhisperConfig, weights: Mapping[str, Floats], *, for_fp16: bool = False) -> ir.Model:
    """From one token, the cache of those before it, and the encoder's result, to the next token's logits."""
    layers = _Layers(interface.DECODER, config, weights, for_fp16)
    graph = layers.graph
    length = config.context_length
    token = graph.input(interface.TOKEN, (1, 1), ir.DataType.INT32)
    position = graph.input(interface.POSITION, (1, 1), ir.DataType.INT32)
    position_table = graph.constant(
        "decoder.embed_positions.weight", weights["decoder.embed_positions.weight"][:length]
    )
    token_row = graph.op("Gather", "decoder.embed_tokens", layers.weight("decoder.embed_tokens.weight"), token)
    position_row = graph.op("Gather", "decoder.embed_positions", position_table, position)
    stream = graph.op("Add", "decoder.stream", token_row, position_row)

    # The token's own key comes after the cache's, and is always open.
    columns = graph.constant("columns", np.array([*range(length), -1], np.int32))
    is_open = graph.op("Less", "is_open", columns, position)
    opened = graph.constant("open", np.float32(0))
    closed = graph.constant("closed", np.float32(_CLOSED))
    mask = graph.op("Where", "mask", is_open, opened, closed)

    for index in range(config.decoder_layers):
        stream = _add_self_attention(layers, index, stream, mask)
        stream = _add_cross_attention(layers, index, stream)
        stream = layers.add_mlp(f"decoder.layers.{index}", stream)

    head = weights.get("proj_out.weight", weights["decoder.embed_tokens.weight"])
    logits = layers.product(interface.LOGITS, layers.norm("decoder.layer_norm", stream), head)
    graph.output(logits, (1, 1, config.vocab_size))
    return graph.model()


def _add_self_attention(layers: _Layers, index: int, stream: ir.Value, mask: ir.Value) -> ir.Value:
    module = f"decoder.layers.{index}.self_attn"
    keys, values = self_attention_states(layers.config, index, "float32")
    normed = layers.norm(f"{module}_layer_norm", stream)
    q = _token_queries(layers, module, normed)
    k = _with_cache(layers, f"{module}.keys", layers.linear(f"{module}.k_proj", normed), keys)
    v = _with_cache(layers, f"{module}.values", layers.linear(f"{module}.v_proj", normed), values)
    return layers.add_attention(module, stream, layers.attend(module, q, k, v, mask))


def _add_cross_attention(layers: _Layers, index: int, stream: ir.Value) -> ir.Value:
    module = f"decoder.layers.{index}.encoder_attn"
    keys, values = cross_attention_states(layers.config, index, "float32")
    normed = layers.norm(f"{module}_layer_norm", stream)
    q = _token_queries(layers, module, normed)
    k = layers.graph.input(keys.input, keys.input_shape(layers.config.context_length))
    v = layers.graph.input(values.input, values.input_shape(layers.config.context_length))
    return layers.add_attention(module, stream, layers.attend(module, q, k, v))


def _token_queries(layers: _Layers, module: str, normed: ir.Value) -> ir.Value:
    """One token's queries, as [1, heads, 1, head size]."""
    heads = layers.config.decoder_attention_heads
    return layers.reshape(layers.queries(module, normed, heads), 1, heads, 1, -1)


def _with_cache(layers: _Layers, name: str, projected: ir.Value, cache: StateSpec) -> ir.Value:
    """The cached keys or values, and then the token's own, which are also an output."""
    graph = layers.graph
    one_token = cache.input_shape(1)
    new = layers.reshape(projected, *one_token, name=cache.output)
    graph.output(new, one_token)
    past = graph.input(cache.input, cache.input_shape(layers.config.context_length))
    return graph.op("Concat", name, past, new, axis=cache.shape.index("context"))
