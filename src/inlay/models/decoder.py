"""The float graph of a run of decoder layers. Prefill, decode and calibration differ only in their sizes."""

from dataclasses import dataclass

import onnx_ir as ir

from inlay.graph.builder import GraphBuilder, Shape
from inlay.models import interface
from inlay.models.blocks.block import Block
from inlay.models.config import DecoderConfig
from inlay.models.interface import CacheTensor
from inlay.models.layer import matrix_name

UNIT_SCALE = "unit_scale"
HEAD_WEIGHT = "head.weight"
HEAD_BASIS = "head.basis"  # a square matrix that a quantizer may put before the head
IN_HEAD_BASIS = "head.rebased"
HEAD_NORM = "head.norm"
HEAD_BIAS = "head.bias"
HEAD_CAP = "head.cap"


@dataclass(frozen=True)
class Part:
    """What one graph computes: some layers, and the output head if it is the last."""

    layers: range
    has_head: bool

    def weights(self, config: DecoderConfig) -> int:
        return len(self.layers) * config.weights_in_a_layer + self.has_head * config.weights_in_the_head


def split_into_parts(config: DecoderConfig, most_weights: int) -> list[Part]:
    """The fewest parts of at most `most_weights` weights each. A layer or a head that is larger stands alone."""
    in_layer = config.weights_in_a_layer
    beside_head = min(max(most_weights - config.weights_in_the_head, 0) // in_layer, config.layers)
    earlier = config.layers - beside_head
    count = -(-earlier // max(most_weights // in_layer, 1))
    parts = [Part(range(earlier * i // count, earlier * (i + 1) // count), has_head=False) for i in range(count)]
    return [*parts, Part(range(earlier, config.layers), has_head=True)]


def stream_tensors(config: DecoderConfig, layer: int) -> list[str]:
    """The names of the residual stream after each of the layer's blocks."""
    return [*(f"layer{layer}.after_{block.name}" for block in config.blocks[:-1]), interface.stream(layer + 1)]


def branch_tensor(config: DecoderConfig, layer: int, block: Block) -> str:
    """The name of what a block adds to the stream, in a graph whose norms have no scales."""
    if block.post_norm_module:
        return f"layer{layer}.{block.post}"
    return f"layer{layer}.{block.writer}" + (".biased" if block.writer in config.biased else "")


def residual_of(name: str) -> str:
    """The name of a second matrix that holds what rounding the named one left over, or that of its product."""
    return f"{name}.residual"


def output_factors(matrix: str) -> str:
    """The name of a vector by which this matrix's outputs were divided, and are multiplied again after the product."""
    return f"{matrix}.factors"


def even_product(product: str) -> str:
    """The name of a product before that multiplication."""
    return f"{product}.even"


class DecoderBuilder:
    """Writes a graph that takes `tokens` tokens (any number, for None) and a whole cache, and gives its new rows.

    Weights are named, and not held. A back end that needs another form of a block or a norm overrides the method.
    """

    def __init__(
        self, config: DecoderConfig, tokens: int | None, context_length: int, name: str, *, norms_have_scales: bool
    ) -> None:
        self.config = config
        self.graph = GraphBuilder(name)
        self.tokens = tokens or "tokens"
        self._context_length = context_length
        self._norms_have_scales = norms_have_scales  # False once they are folded into the matrices that follow
        self._mask_shape: Shape = [1, 1, "queries", "keys"]
        if tokens:
            self._mask_shape = [1, 1, config.heads // config.kv_heads * tokens, context_length + tokens]

    def build(self, part: Part, *, last_only: bool = False, logits_name: str = interface.LOGITS) -> ir.Model:
        """The graph of `part`. With `last_only` the head reads one position, and the whole stream is an output too."""
        graph = self.graph
        config = self.config
        stream_shape = [1, self.tokens, config.hidden_size]
        stream = graph.input(interface.stream(part.layers.start), stream_shape)
        self._take_positions(part.layers)
        for layer in part.layers:
            for block, name in zip(config.blocks, stream_tensors(config, layer), strict=True):
                branch = self.block(block, layer, self.stream_norm(f"layer{layer}.{block.name}", stream))
                if block.post_norm_module:
                    branch = self.stream_norm(f"layer{layer}.{block.post}", branch)
                    branch = branch if self._norms_have_scales else self.project(layer, block.post, branch)
                stream = graph.op("Add", name, stream, branch)
        if part.layers and (last_only or not part.has_head):
            graph.output(stream, stream_shape)
        if part.has_head:
            if last_only:
                last = graph.input(interface.LAST, [1], ir.DataType.INT32)
                stream = graph.op("Gather", f"{stream.name}#last", stream, last, axis=1)
            logits = self._logits(logits_name, self.stream_norm("head", stream))
            graph.output(logits, [1, 1 if last_only else self.tokens, config.vocab_size])
        return graph.model()

    def _take_positions(self, layers: range) -> None:
        """Make inputs of the RoPE rows and the masks that these layers read."""
        config = self.config
        shape = [1, 1, self.tokens, config.head_size]
        self._rope_tables = {
            (number, 1): [
                self.graph.input(interface.numbered(name, number), shape) for name in (interface.COS, interface.SIN)
            ]
            for number in dict.fromkeys(config.rope_of_layer[layer] for layer in layers)
            if number is not None
        }
        self._masks = {
            number: self.graph.input(interface.numbered(interface.MASK, number), self._mask_shape)
            for number in dict.fromkeys(map(config.mask_of_layer, layers))
        }

    def mask(self, layer: int) -> ir.Value:
        return self._masks[self.config.mask_of_layer(layer)]

    def _logits(self, name: str, normed: ir.Value) -> ir.Value:
        graph = self.graph
        config = self.config
        weight = graph.weight(HEAD_WEIGHT, [config.hidden_size, config.vocab_size])
        has_bias = config.family.has_layer_norms
        logits = graph.op("MatMul", "head.product" if has_bias or config.logit_cap else name, normed, weight)
        if has_bias:
            bias = graph.weight(HEAD_BIAS, [config.vocab_size])
            logits = graph.op("Add", "head.biased" if config.logit_cap else name, logits, bias)
        if config.logit_cap:
            logits = graph.op("Mul", name, graph.op("Tanh", "head.bounded", logits), graph.weight(HEAD_CAP, [1]))
        return logits

    def block(self, block: Block, layer: int, normed: ir.Value) -> ir.Value:
        return block.graph(self, layer, normed)

    def stream_norm(self, at: str, stream: ir.Value) -> ir.Value:
        scale = f"{at}.norm" if self._norms_have_scales else UNIT_SCALE
        return self.norm(f"{at}.input", stream, self.graph.weight(scale, [self.config.hidden_size]))

    def norm(self, name: str, state: ir.Value, scale: ir.Value) -> ir.Value:
        return self.graph.op("RMSNormalization", name, state, scale, axis=-1, epsilon=self.config.norm_epsilon)

    def project(self, layer: int, projection: str, state: ir.Value) -> ir.Value:
        graph = self.graph
        at = f"layer{layer}.{projection}"
        outputs, inputs = self.config.projection_shapes()[projection]
        product = graph.op("MatMul", at, state, graph.weight(matrix_name(layer, projection), [inputs, outputs]))
        if projection not in self.config.biased:
            return product
        return graph.op("Add", f"{at}.biased", product, graph.weight(f"{at}.bias", [outputs]))

    def exchange_with_cache(self, cache: CacheTensor, new: ir.Value) -> ir.Value:
        """Make the new rows an output of the graph, and return the input that holds the cached ones."""
        config = self.config
        self.graph.output(new, [1, config.kv_heads, self.tokens, config.head_size])
        return self.graph.input(cache.past, [1, config.kv_heads, self._context_length, config.head_size])

    def apply_rope(self, layer: int, at: str, heads: ir.Value, count: int = 1, suffix: str = "") -> ir.Value:
        """Rotate `count` heads that lie side by side in the last axis, as x * cos + swap_halves(x) * sin.

        Two full-width products cost an NPU fewer cycles than four of half the width.
        """
        graph = self.graph
        if (number := self.config.rope_of_layer[layer]) is None:
            return self.reshape(f"{at}.rope{suffix}", heads, 0, 0, 0, 0)
        rotated = self.config.rotated_size(layer)
        sizes = [size for size in (rotated // 2, rotated // 2, self.config.head_size - rotated) if size]
        names = [f"{at}.swapped#piece{i}{suffix}" for i in range(count * len(sizes))]
        pieces = list(graph.multi_op("Split", names, heads, graph.ints(*sizes * count), axis=3))
        pieces[0 :: len(sizes)], pieces[1 :: len(sizes)] = pieces[1 :: len(sizes)], pieces[0 :: len(sizes)]
        swapped = graph.op("Concat", f"{at}.swapped{suffix}", *pieces, axis=3)
        if (number, count) not in self._rope_tables:
            self._rope_tables[number, count] = [
                graph.op("Concat", f"{table.name}#{count}", *[table] * count, axis=3)
                for table in self._rope_tables[number, 1]
            ]
        cos, sin = self._rope_tables[number, count]
        straight = graph.op("Mul", f"{at}.times_cos{suffix}", heads, cos)
        crossed = graph.op("Mul", f"{at}.times_sin{suffix}", swapped, sin)
        return graph.op("Add", f"{at}.rope{suffix}", straight, crossed)

    def reshape(self, name: str, value: ir.Value, *shape: int) -> ir.Value:
        return self.graph.op("Reshape", name, value, self.graph.ints(*shape))
