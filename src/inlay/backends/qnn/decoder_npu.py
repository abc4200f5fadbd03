"""A decoder for the NPU: 16-bit activations and an 8-bit cache. Each layer is conditioned, calibrated and rounded."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.backends.qnn.constants import least_weight_scale
from inlay.backends.qnn.decoder_form import MIRRORED_SCALE
from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import as_floats
from inlay.graph.encodings import Encoding, Range
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.store import WeightStore
from inlay.graph.values import name_of, operand
from inlay.models import conditioning, interface
from inlay.models.blocks.attention import score_tensors
from inlay.models.blocks.mlp import GatedMlp
from inlay.models.decoder import HEAD_BASIS, HEAD_WEIGHT, IN_HEAD_BASIS, stream_tensors
from inlay.models.folding import FoldedWeights
from inlay.models.rotation import Rotation
from inlay.quantize.decoder_table import DecoderTable
from inlay.quantize.encodings import HEADROOM, MASK_MARGIN, complete_at_16_bits, with_headroom
from inlay.quantize.gptq import round_rows, round_to_8_bits
from inlay.quantize.layer_steps import LayerSteps
from inlay.quantize.layerwise import LayerwiseRun, MeasuredLayer
from inlay.quantize.policy import LayerQuantizer
from inlay.quantize.quantized_layer import QuantizedLayer
from inlay.quantize.rounding import round_weight
from inlay.quantize.sensitivity import losses_at_4_bits, sampled_lengths

_LEAST_OUTPUTS_AN_INPUT = 16  # A narrower head would gain less from a basis of its own than that costs in bits.


class NpuQuantizer(LayerQuantizer):
    def __init__(
        self, weights: FoldedWeights, sequences: Sequence[Sequence[int]], context_length: int, budget: float | None
    ) -> None:
        self._weights = weights
        self._config = config = weights.config
        self._budget = budget  # of bits a weight; None for 8 bits throughout
        self._has_basis = bool(budget) and config.vocab_size >= _LEAST_OUTPUTS_AN_INPUT * config.hidden_size
        self._rotation = Rotation(config.hidden_size)
        self._context_length = context_length
        tables = [rope.tables(context_length) for rope in config.ropes]
        self.run = LayerwiseRun(config, tables, sequences, norms_have_scales=False)
        self._rope_gains = [float(np.abs(cos).max()) for cos, _ in tables]

    def embedding(self) -> dict[str, Array]:
        table = self._rotation.in_place(as_floats(self._weights.embedding()))
        first = QuantizedLayer(wide={interface.EMBEDDING_TABLE: round_weight(table, axis=0)})
        peak = float(max(table.max(), -table.min()))
        if (positions := self._weights.positions(self._context_length)) is not None:
            first.vectors[interface.POSITION_TABLE] = self._rotation.in_place(positions)
            peak += float(np.abs(positions).max())
        self.run.embed(table, positions)
        for number, gain in enumerate(self._rope_gains):
            names = (interface.numbered(name, number) for name in (interface.COS, interface.SIN))
            first.encodings |= dict.fromkeys(names, Encoding.uint16(-gain, gain))
        first.encodings[interface.stream(0)] = Encoding.centred_uint16(peak)
        return first.to_arrays()

    def layer(self, index: int) -> dict[str, Array]:
        layer = self._weights.layer(index)
        for block in self._config.blocks:
            block.rotate(layer, self._rotation)
        conditioning.fold_attention_scale(layer, self._config)
        conditioning.balance_cache(layer, self._config, self._config.rotated_size(index), self.run.stream)
        if any(isinstance(block, GatedMlp) for block in self._config.blocks):
            conditioning.even_neurons(layer)
        weights = layer.graph_weights(index)
        quantized, measured = self._measure(index, weights)

        rope = self._config.rope_of_layer[index]
        for cache in interface.cache_tensors(range(index, index + 1)):
            # Every channel was balanced to peak at 1, and some RoPE scalings then enlarge the keys. The HTP multiplies
            # by a uint8 activation accurately only if its zero point is 128.
            peak = self._rope_gains[rope] if cache.kind == "k" and rope is not None else 1.0
            quantized.encodings |= dict.fromkeys((cache.past, cache.new), Encoding.centred_uint8(peak))
        # A mix of values, or any part of one, lies within the values' own range, but for the rounding of its shares.
        quantized.encodings[f"layer{index}.mixed"] = Encoding.centred_uint16(1.1)
        post_norms = {f"layer{index}.{block.post}.input" for block in self._config.blocks}
        branches = [name_of(operand(node)) for node in measured.nodes if node.outputs[0].name in post_norms]
        for name in (*stream_tensors(self._config, index), *branches):  # Their negatives must fit too.
            low, high = measured.ranges[name]
            quantized.encodings[name] = Encoding.centred_uint16(HEADROOM * max(-low, high))

        # A masked score saturates just below the lowest open one, so the mask spends none of the 16 bits. The mask
        # must carry the highest score that far: a fixed -100 would leak in a model whose scores span more.
        scores, masked = score_tensors(index)
        low, high = with_headroom(measured.ranges[scores]).union(Range(0.0, 0.0))
        quantized.encodings[masked] = Encoding.uint16(low - MASK_MARGIN, high)
        quantized.mask_depth = low - MASK_MARGIN - high
        return self._round(quantized, weights, measured)

    def head(self) -> dict[str, Array]:
        head = self._rotation.fold_into_reader(as_floats(self._weights.head()), self._weights.final_norm())
        weights = {HEAD_WEIGHT: np.ascontiguousarray(head.T), **self._weights.after_the_head()}
        del head
        quantized, measured = self._measure(self._config.layers, weights)
        if self._has_basis:
            _even_head(quantized, weights, measured)
        return self._round(quantized, weights, measured)

    def store(self, steps: LayerSteps, weights: WeightStore, tables: WeightStore) -> float:
        self._table = table = DecoderTable(self._config, weights)
        ones = np.ones(2 * self._config.hidden_size, np.float32)
        table.add_vector(MIRRORED_SCALE, ones, Encoding.unsigned(8, 0, 1))  # The HTP refuses uint16 here.
        if self._budget:
            losses = steps.derived("losses", functools.partial(losses_at_4_bits, self.run, steps))
            self.bits_per_weight = round(table.spend(self._budget, losses, has_basis=self._has_basis), 3)
        with progress.step("store the weights"):
            first = QuantizedLayer.from_arrays(steps.embedding())
            table.encodings |= first.encodings
            embedding = first.wide.pop(interface.EMBEDDING_TABLE)
            tables.add(interface.EMBEDDING_TABLE, embedding.integers)
            tables.add(f"{interface.EMBEDDING_TABLE}/scale", embedding.scale[:, None])
            del embedding
            for name, floats in first.vectors.items():
                tables.add(name, floats)
            for index in range(self._config.layers + 1):
                table.add(QuantizedLayer.from_arrays(steps.layer(index)))
        return table.mask_depth

    def quantize_graph(self, model: ir.Model, *, on_host: bool) -> None:
        # onnxruntime-genai reads integer logits as garbage, with no error.
        self._table.quantize_graph(model, keep_float=[interface.LOGITS])

    def _measure(self, index: int, weights: Mapping[str, Floats]) -> tuple[QuantizedLayer, MeasuredLayer]:
        quantized = QuantizedLayer()
        if self._budget:
            sequences = self.run.sequences()
            quantized.sample = np.concatenate([sequences[i][:n] for i, n in sampled_lengths(self.run.lengths).items()])
        return quantized, self.run.measure(index, weights, keep_inputs=True)

    def _round(
        self, quantized: QuantizedLayer, weights: Mapping[str, Floats], measured: MeasuredLayer
    ) -> dict[str, Array]:
        quantized.encodings = complete_at_16_bits(measured.nodes, measured.ranges, quantized.encodings)
        quantized.vectors = {name: weight for name, weight in weights.items() if weight.ndim == 1}
        least = {}
        for name, tensors in measured.products.items():
            least[name] = least_weight_scale(*(float(quantized.encodings[tensor].scale) for tensor in tensors))
            quantized.wide[name] = round_weight(weights[name], 1, least[name])
        for name, gptq in measured.with_gptq():
            if self._budget:
                codes, scales = round_rows(weights[name].T, gptq, least[name])
                quantized.narrow[name] = QuantizedWeight.symmetric(codes.T, scales, 1)
            else:  # Beside 4-bit matrices, the error of the 8-bit ones would not be worth the time.
                scales = quantized.wide[name].scale
                quantized.wide[name].integers[...] = round_to_8_bits(weights[name].T, gptq, scales).T
        return quantized.to_arrays()


def _even_head(quantized: QuantizedLayer, weights: dict[str, Floats], measured: MeasuredLayer) -> None:
    """Put a basis before the head. It is rounded first, so that the head makes up for its error."""
    quantized.wide[HEAD_BASIS] = round_weight(conditioning.even_basis(weights[HEAD_WEIGHT]), 1)
    basis = quantized.wide[HEAD_BASIS].real()
    weights[HEAD_WEIGHT] = np.linalg.inv(basis) @ weights[HEAD_WEIGHT]
    normed, logits = measured.products[HEAD_WEIGHT]
    measured.products[HEAD_WEIGHT] = IN_HEAD_BASIS, logits
    rebased: list[Floats] = [rows @ basis for rows in measured.inputs.pop(normed)]
    measured.inputs[IN_HEAD_BASIS] = rebased
    peak = max(float(np.abs(rows).max()) for rows in rebased)
    quantized.encodings[IN_HEAD_BASIS] = Encoding.centred_uint16(HEADROOM * peak)
