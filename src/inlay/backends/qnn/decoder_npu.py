"""A decoder for the NPU: 16-bit activations and an 8-bit cache. Each layer is conditioned, calibrated and rounded."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.backends.qnn.constants import least_weight_scale
from inlay.backends.qnn.decoder_form import MIRRORED_SCALE
from inlay.backends.qnn.decoder_weights import NpuWeights
from inlay.backends.qnn.even_products import even_products
from inlay.backends.qnn.spec import Hexagon
from inlay.graph.arrays import Array, Floats
from inlay.graph.encodings import Encoding, Range
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.store import WeightStore
from inlay.graph.values import name_of, operand
from inlay.models import conditioning, interface
from inlay.models.blocks.attention import score_tensors
from inlay.models.decoder import HEAD_BASIS, HEAD_WEIGHT, IN_HEAD_BASIS, output_factors, residual_of, stream_tensors
from inlay.models.folding import FoldedWeights
from inlay.quantize.decoder import leveling
from inlay.quantize.decoder.layer_steps import LayerSteps
from inlay.quantize.decoder.layerwise import LayerwiseRun, MeasuredLayer
from inlay.quantize.decoder.mending import Mends
from inlay.quantize.decoder.quantized_layer import QuantizedLayer
from inlay.quantize.decoder.record import DecoderRecord
from inlay.quantize.decoder.sensitivity import losses_at_4_bits, sampled_lengths
from inlay.quantize.decoder.table import DecoderTable
from inlay.quantize.encodings import HEADROOM, MASK_MARGIN, complete_at_16_bits, with_headroom
from inlay.quantize.gptq import round_rows, round_to_8_bits
from inlay.quantize.policy import LayerQuantizer, StoredWeights
from inlay.quantize.rounding import round_weight

_LEAST_OUTPUTS_AN_INPUT = 16  # A narrower head would gain less from a basis of its own than that costs in bits.
_RESIDUAL_RANGE = 1 / 4  # of a product's range. The residual's own product is only the error of the first one.


class NpuQuantizer(LayerQuantizer):
    def __init__(
        self,
        weights: FoldedWeights,
        sequences: Sequence[Sequence[int]],
        context_length: int,
        budget: float | None,
        chip: Hexagon,
    ) -> None:
        self._chip = chip  # which plays no part until the steps are stored
        self._weights = NpuWeights(weights)
        self._config = config = weights.config
        self._budget = budget  # of bits a weight; None for 8 bits throughout
        self._has_basis = bool(budget) and config.vocab_size >= _LEAST_OUTPUTS_AN_INPUT * config.hidden_size
        self._context_length = context_length
        tables = self._weights.rope_tables(max(map(len, sequences)))
        self.run = LayerwiseRun(config, tables, sequences, norms_have_scales=False)
        # The gain is what the first position's cosines have. LongRoPE's two sets of factors may differ in it.
        self._rope_gains = [
            max(float(np.abs(rope.tables(length)[0]).max()) for length in (1, context_length)) for rope in config.ropes
        ]

    def embedding(self) -> dict[str, Array]:
        table = self._weights.embedding()
        first = QuantizedLayer(wide={interface.EMBEDDING_TABLE: round_weight(table, axis=0)})
        peak = float(max(table.max(), -table.min()))
        if (positions := self._weights.positions(self._context_length)) is not None:
            first.vectors[interface.POSITION_TABLE] = positions
            peak += float(np.abs(positions).max())
        self.run.embed(table, positions)
        first.token_peaks[interface.stream(0)] = np.abs(self.run.stream).max(axis=1)
        for number, gain in enumerate(self._rope_gains):
            names = (interface.numbered(name, number) for name in (interface.COS, interface.SIN))
            first.encodings |= dict.fromkeys(names, Encoding.uint16(-gain, gain))
        first.encodings[interface.stream(0)] = Encoding.centred_uint16(peak)
        return first.to_arrays()

    def layer(self, index: int) -> dict[str, Array]:
        layer = self._weights.layer(index, None)
        peaks = conditioning.cache_peaks(layer, self._config, self._config.rotated_size(index), self.run.stream)
        conditioning.balance_cache(layer, self._config, peaks)
        weights = layer.graph_weights(index)
        neurons = [f"layer{index}.{name}" for block in self._config.blocks if block.neurons for name in block.readers]
        watched = dict.fromkeys([*leveling.watched_tensors(self._config, index), *neurons])
        quantized, measured = self._measure(index, weights, list(watched))
        quantized.channel_peaks = {name: measured.channel_peaks[name] for name in neurons}
        quantized.cache_peaks = peaks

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
        weights = self._weights.head()
        quantized, measured = self._measure(self._config.layers, weights)
        if self._has_basis:
            _even_head(quantized, weights, measured)
        return self._round(quantized, weights, measured)

    def store(self, steps: LayerSteps, weights: WeightStore, tables: WeightStore, mends: Mends) -> StoredWeights:
        config = self._config
        self._table = table = DecoderTable(config, weights)
        ones = np.ones(2 * config.hidden_size, np.float32)
        table.add_vector(MIRRORED_SCALE, ones, Encoding.unsigned(8, 0, 1))  # The HTP refuses uint16 here.
        if self._budget:
            losses = steps.derived("losses", functools.partial(losses_at_4_bits, self.run, steps))
            table.spend(self._budget, losses, has_basis=self._has_basis)
        cache_peaks = []
        evened: list[str] = []
        with progress.step("store the weights"):
            table.encodings |= _store_embedding(QuantizedLayer.from_arrays(steps.embedding()), tables)
            table_peak = table.encodings[interface.stream(0)].span.high
            plan = functools.partial(leveling.plan_leveling, config, steps.token_peaks(), table_peak)
            thorough = plan(leveling.FAIRLY_LOUD)
            table.level(thorough if mends.levels_more or self._chip.has_coarse_products else plan(leveling.LOUD))
            # A loud token's stream is little but a row or two of these, and all later tokens attend to it. So their
            # rounding is repeated all through a text. Beside 4-bit matrices, that would not be worth the bytes.
            exact = [] if self._budget else table.leveling.writers
            table.raise_bits(mends.more_bits + Counter(exact))
            for index in range(config.layers + 1):
                layer = QuantizedLayer.from_arrays(steps.layer(index))
                layer.encodings |= table.leveling.encodings
                if self._chip.has_coarse_products:
                    evened += even_products(layer)
                self._fit_matrices(index, layer)
                table.add(layer)
                cache_peaks.append(layer.cache_peaks.ravel().tolist())
        record = DecoderRecord(
            encodings={name: encoding.numbers for name, encoding in table.encodings.items()},
            gains=table.leveling.gains,
            held_at=table.leveling.held_at,
            factors=cache_peaks[: config.layers],
        )
        notes = table.leveling.described()
        if exact:
            notes.append(
                f"Loud tokens enter the stream through {', '.join(exact)}, so 16 bits a weight are kept there."
            )
        if evened:
            notes.append(
                f"The products of Hexagon v{self._chip.htp_arch} are coarse, so loud neurons are scaled down in "
                f"{len(evened)} of them. Each adds an elementwise product to a step."
            )
        return StoredWeights(
            table.mask_depth,
            table.extra_bytes(),
            record,
            bits_per_weight=round(table.bits_per_weight, 3) if self._budget else None,
            could_be_leveled=table.finer_under(thorough),
            notes=notes,
        )

    def _fit_matrices(self, index: int, layer: QuantizedLayer) -> None:
        """Keep each matrix's scales safe for the encodings that leveling has left, and add any residual matrices."""
        floats: Mapping[str, Floats] = {}
        for name, (read, made) in layer.products.items():
            read = self._table.leveling.read_in_place_of(read, by=made)
            least = least_weight_scale(float(layer.encodings[read].scale), float(layer.encodings[made].scale))
            for matrices in (layer.wide, layer.narrow):
                if name in matrices:
                    matrices[name] = _with_scales_of_at_least(least, matrices[name])
            if name in self._table.doubled:
                floats = floats or self._floats(index, layer.cache_peaks)
                low, high = layer.encodings[made].span
                layer.encodings[residual_of(made)] = Encoding.centred_uint16(_RESIDUAL_RANGE * max(-low, high))
                exact = floats[name] / layer.vectors.get(output_factors(name), np.float32(1))
                layer.wide[residual_of(name)] = round_weight(exact - layer.wide[name].real(), 1, least)

    def _floats(self, index: int, cache_peaks: Floats) -> dict[str, Floats]:
        if index == self._config.layers:
            return self._weights.head()
        return self._weights.layer(index, cache_peaks).graph_weights(index)

    def quantize_graph(self, model: ir.Model, *, on_host: bool) -> None:
        # onnxruntime-genai reads integer logits as garbage, with no error.
        self._table.quantize_graph(model, keep_float=[interface.LOGITS])

    def _measure(
        self, index: int, weights: Mapping[str, Floats], watched: Sequence[str] = ()
    ) -> tuple[QuantizedLayer, MeasuredLayer]:
        quantized = QuantizedLayer()
        if self._budget:
            sequences = self.run.sequences()
            quantized.sample = np.concatenate([sequences[i][:n] for i, n in sampled_lengths(self.run.lengths).items()])
        return quantized, self.run.measure(index, weights, keep_inputs=True, watched=watched)

    def _round(
        self, quantized: QuantizedLayer, weights: Mapping[str, Floats], measured: MeasuredLayer
    ) -> dict[str, Array]:
        quantized.encodings = complete_at_16_bits(measured.nodes, measured.ranges, quantized.encodings)
        quantized.vectors = {name: weight for name, weight in weights.items() if weight.ndim == 1}
        quantized.products = measured.products
        quantized.token_peaks = measured.token_peaks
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


def _store_embedding(first: QuantizedLayer, tables: WeightStore) -> dict[str, Encoding]:
    """Returns the encodings of what the host gives the NPU."""
    embedding = first.wide[interface.EMBEDDING_TABLE]
    tables.add(interface.EMBEDDING_TABLE, embedding.integers)
    tables.add(f"{interface.EMBEDDING_TABLE}/scale", embedding.scale[:, None])
    for name, floats in first.vectors.items():
        tables.add(name, floats)
    return first.encodings


def _with_scales_of_at_least(least: float, matrix: QuantizedWeight) -> QuantizedWeight:
    """The outputs that this rounds again are those whose weights are next to nothing."""
    small = np.flatnonzero(matrix.scale < np.float32(least))
    if not small.size:
        return matrix
    integers = matrix.integers.copy()
    integers[:, small] = np.rint(integers[:, small] * (matrix.scale[small] / least))
    return QuantizedWeight.symmetric(integers, np.maximum(matrix.scale, np.float32(least)), 1)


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
