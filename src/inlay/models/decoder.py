"""The float graph of a run of decoder layers. Prefill, decode and calibration differ only in their sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from inlay.graph.builder import Shape
from inlay.models import interface
from inlay.models.blocks.block import Block
from inlay.models.blocks.builder import BlockBuilder, RopeRows, SharingBuilder
from inlay.models.config import DecoderConfig
from inlay.models.layer import STREAM_GAIN
from inlay.models.layer_spec import LayerSpec
from inlay.models.states import cached_rows

UNIT_SCALE = "unit_scale"
HEAD_WEIGHT = "head.weight"
# A quantizer may put this square matrix before the head.
HEAD_BASIS = "head.basis"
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
        count = sum(config.specs[index].weight_count for index in self.layers)
        if self.has_head:
            count += config.weights_in_the_head
        return count


def split_into_parts(config: DecoderConfig, most_weights: int) -> list[Part]:
    """The fewest parts of at most `most_weights` weights each, if every layer is as large as the largest. A layer or a
    head that is larger than that stands alone."""
    in_a_layer = config.weights_in_the_largest_layer
    room_beside_the_head = max(most_weights - config.weights_in_the_head, 0)
    layers_beside_the_head = min(room_beside_the_head // in_a_layer, config.layers)
    earlier_layers = config.layers - layers_beside_the_head
    layers_in_a_part = max(most_weights // in_a_layer, 1)
    earlier_parts = math.ceil(earlier_layers / layers_in_a_part)
    parts = []
    for number in range(earlier_parts):
        start = earlier_layers * number // earlier_parts
        end = earlier_layers * (number + 1) // earlier_parts
        parts.append(Part(range(start, end), has_head=False))
    parts.append(Part(range(earlier_layers, config.layers), has_head=True))
    return parts


class DecoderBuilder:
    """Writes a graph that takes `tokens` tokens (any number, for None) and the layers' states, and gives their updates.

    Weights are named, and not held. A back end that needs another form of a block or a norm overrides the method.
    """

    # Whether a mask's rows repeat for each of the query heads that share a key head, or else are one for each token.
    repeats_masks: ClassVar[bool] = True

    def __init__(
        self, config: DecoderConfig, tokens: int | None, context_length: int, name: str, *, norms_have_scales: bool
    ) -> None:
        """`norms_have_scales` is false once the scales are folded into the matrices that follow the norms."""
        self.config = config
        self.graph = SharingBuilder(name)
        self._tokens = tokens or "tokens"
        self._context_length = context_length
        self._norms_have_scales = norms_have_scales
        # These are the inputs that the layers share, by their numbers.
        self._ropes: dict[int | None, RopeRows] = {}
        self._masks: dict[int | None, ir.Value] = {}

    def build(self, part: Part, *, last_only: bool = False, logits_name: str = interface.LOGITS) -> ir.Model:
        """The graph of `part`. With `last_only` the head reads one position, and the whole stream is an output too."""
        graph = self.graph
        config = self.config
        specs = [config.specs[index] for index in part.layers]
        stream_shape = [1, self._tokens, config.hidden_size]
        stream = graph.input(interface.stream(part.layers.start), stream_shape)
        self._add_rope_inputs(specs)
        self._add_mask_inputs(specs)
        for spec in specs:
            stream = self._layer(spec, stream)
        if specs and (last_only or not part.has_head):
            graph.output(stream, stream_shape)
        if part.has_head:
            rows = self._tokens
            if last_only:
                rows = 1
                last = graph.input(interface.LAST, [1], ir.DataType.INT32)
                stream = graph.op("Gather", f"{stream.name}#last", stream, last, axis=1)
            logits = self._logits(logits_name, self.stream_norm("head", stream))
            graph.output(logits, [1, rows, config.vocab_size])
        return graph.model()

    def block(self, block: Block, builder: BlockBuilder, normed: ir.Value) -> ir.Value:
        return block.graph(builder, normed)

    def stream_norm(self, name: str, stream: ir.Value) -> ir.Value:
        """Apply the norm of this name. The result is "NAME.input"."""
        scale_name = UNIT_SCALE
        if self._norms_have_scales:
            scale_name = f"{name}.norm"
        scale = self.graph.weight(scale_name, [self.config.hidden_size])
        epsilon = self.config.norm_epsilon
        return self.graph.op("RMSNormalization", f"{name}.input", stream, scale, axis=-1, epsilon=epsilon)

    def _add_rope_inputs(self, specs: Sequence[LayerSpec]) -> None:
        for spec in specs:
            number = self.config.rope_number(spec)
            if number is not None and number not in self._ropes:
                self._ropes[number] = RopeRows(self.graph, number, [1, 1, self._tokens, spec.head_size])

    def _add_mask_inputs(self, specs: Sequence[LayerSpec]) -> None:
        for spec in specs:
            number = self.config.mask_number(spec)
            if number is None or number in self._masks:
                continue
            shape: Shape = [1, 1, f"queries{number}", f"keys{number}"]
            if isinstance(self._tokens, int):
                rows = self._tokens
                if self.repeats_masks:
                    rows *= spec.group_size
                shape = [1, 1, rows, cached_rows(spec.window, self._context_length) + self._tokens]
            self._masks[number] = self.graph.input(interface.numbered(interface.MASK, number), shape)

    def _layer(self, spec: LayerSpec, stream: ir.Value) -> ir.Value:
        builder = BlockBuilder(
            graph=self.graph,
            settings=spec,
            tokens=self._tokens,
            context_length=self._context_length,
            states=self.config.specs[spec.cache_layer].states(),
            projection_shapes=spec.projection_shapes(),
            rope=self._ropes.get(self.config.rope_number(spec)),
            mask=self._masks.get(self.config.mask_number(spec)),
        )
        for block, stream_name in zip(spec.blocks, spec.stream_tensors(), strict=True):
            normed = stream
            if block.norm_module:
                normed = self.stream_norm(spec.tensor(block.name), stream)
            branch = self.block(block, builder, normed)
            if block.post_norm_module:
                branch = self.stream_norm(spec.tensor(block.post), branch)
                if not self._norms_have_scales:
                    branch = builder.project(block.post, branch)
            kept = spec.kept_stream(block)
            if kept:
                stream = self.graph.op("Mul", kept, stream, self.graph.weight(spec.tensor(f"{STREAM_GAIN}.gain"), [1]))
            stream = self.graph.op("Add", stream_name, stream, branch)
        return stream

    def _logits(self, name: str, normed: ir.Value) -> ir.Value:
        """Add the head's product, and its bias and cap if it has them. The last of those gives the logits `name`."""
        graph = self.graph
        config = self.config
        has_bias = config.family.has_layer_norms
        product_name = name
        biased_name = name
        if has_bias or config.logit_cap:
            product_name = "head.product"
        if config.logit_cap:
            biased_name = "head.biased"

        weight = graph.weight(HEAD_WEIGHT, [config.hidden_size, config.vocab_size])
        logits = graph.op("MatMul", product_name, normed, weight)
        if has_bias:
            logits = graph.op("Add", biased_name, logits, graph.weight(HEAD_BIAS, [config.vocab_size]))
        if config.logit_cap:
            bounded = graph.op("Tanh", "head.bounded", logits)
            logits = graph.op("Mul", name, bounded, graph.weight(HEAD_CAP, [1]))
        return logits
