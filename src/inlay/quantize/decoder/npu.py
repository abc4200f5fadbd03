"""A decoder for an NPU: 16-bit activations and an 8-bit cache. Each layer is conditioned, calibrated and rounded."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.graph.arrays import Array, Floats
from inlay.graph.encodings import Encoding
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.store import WeightStore
from inlay.models import interface
from inlay.models.folding import FoldedWeights
from inlay.models.layer import Layer
from inlay.models.layer_spec import LayerSpec
from inlay.quantize.decoder import head_basis, leveling
from inlay.quantize.decoder.coarse_products import equalize_products
from inlay.quantize.decoder.conditioned import NpuWeights
from inlay.quantize.decoder.host_tables import table_arrays
from inlay.quantize.decoder.layer_encodings import settle_encodings
from inlay.quantize.decoder.layer_steps import LayerSteps
from inlay.quantize.decoder.layerwise import LayerwiseRun, MeasuredLayer
from inlay.quantize.decoder.mending import Mends
from inlay.quantize.decoder.names import output_factors, residual_of
from inlay.quantize.decoder.policy import LayerQuantizer, StoredWeights
from inlay.quantize.decoder.quantized_layer import QuantizedLayer
from inlay.quantize.decoder.record import DecoderRecord
from inlay.quantize.decoder.sensitivity import losses_at_4_bits, sampled_lengths
from inlay.quantize.decoder.table import DecoderTable
from inlay.quantize.encodings import complete_at_16_bits
from inlay.quantize.gptq import round_rows, round_to_8_bits
from inlay.quantize.rounding import round_weight

# A residual's product is only the error of the first product, so it needs this share of that one's range.
_RESIDUAL_RANGE = 1 / 4
# Calibration sees every row of the embedding table, and those of only a few photos.
_ROW_HEADROOM = 2.0


class NpuQuantizer(LayerQuantizer):
    """A back end subclasses this for what its own chips ask. The build cache keeps each subclass's steps apart."""

    # A back end sets this to the name of a chip whose products have fewer good bits than its other operators.
    # It plays no part until the steps are stored.
    chip_with_coarse_products: str | None = None

    def __init__(
        self, weights: FoldedWeights, sequences: Sequence[Sequence[int]], context_length: int, budget: float | None
    ) -> None:
        """`budget` is in bits a weight, or None for 8 bits throughout."""
        self._weights = NpuWeights(weights)
        self._config = weights.config
        self._budget = budget
        self._has_basis = bool(budget) and head_basis.is_worth_its_bits(self._config)
        self._context_length = context_length
        longest = max(len(sequence) for sequence in sequences)
        self.run = LayerwiseRun(self._config, self._weights.rope_tables(longest), sequences, norms_have_scales=False)
        # A RoPE's gain is what the first position's cosines have. LongRoPE's two sets of factors may differ in it.
        self._rope_gains = []
        for rope, _ in self._config.ropes:
            short_cos, _ = rope.tables(1)
            long_cos, _ = rope.tables(context_length)
            self._rope_gains.append(float(max(np.abs(short_cos).max(), np.abs(long_cos).max())))

    def least_weight_scale(self, input_scale: float, output_scale: float) -> float:
        """The least scale of a matrix with which the chip can multiply, between tensors of these scales."""
        return 0.0

    def add_own_weights(self, table: DecoderTable) -> None:
        """Add any weights that only the back end's form of the graphs reads."""

    def embedding(self) -> dict[str, Array]:
        table = self._weights.embedding()
        quantized = QuantizedLayer(tables=table_arrays(interface.EMBEDDING_TABLE, round_weight(table, axis=0)))
        peak = float(max(table.max(), -table.min()))
        positions = self._weights.positions(self._context_length)
        if positions is not None:
            quantized.tables[interface.POSITION_TABLE] = positions
            peak += float(np.abs(positions).max())
        self.run.embed(table, positions)
        if self.run.spliced.rows:
            peak = max(peak, _ROW_HEADROOM * float(np.abs(self.run.spliced.rows).max()))
        quantized.token_peaks[interface.stream(0)] = np.abs(self.run.stream).max(axis=1)
        for number, gain in enumerate(self._rope_gains):
            for name in (interface.COS, interface.SIN):
                quantized.encodings[interface.numbered(name, number)] = Encoding.uint16(-gain, gain)
        if self._config.has_recurrent_states:
            quantized.encodings[interface.REAL_TOKENS] = Encoding.uint16(0.0, 1.0)
        quantized.encodings[interface.stream(0)] = Encoding.centred_uint16(peak)
        return quantized.to_arrays()

    def layer(self, index: int) -> dict[str, Array]:
        spec = self._config.specs[index]
        quantized = self._with_a_sample()
        layer = self._weights.layer(index, None)
        quantized.state_peaks = self._state_peaks(layer, spec)
        spec.mixer.balance_states(layer, spec, quantized.state_peaks)
        weights = layer.graph_weights(index)

        neuron_products = []
        for block in spec.blocks:
            if block.neurons:
                neuron_products += [spec.tensor(reader) for reader in block.readers]
        watched = list(dict.fromkeys([*leveling.watched_tensors(spec), *neuron_products]))
        token_table = self._token_table(quantized, spec)
        measured = self.run.measure_layer(index, weights, token_table, keep_inputs=True, watched=watched)
        quantized.channel_peaks = {name: measured.channel_peaks[name] for name in neuron_products}

        rope_gain = 1.0
        rope_number = self._config.rope_number(spec)
        if rope_number is not None:
            rope_gain = self._rope_gains[rope_number]
        settle_encodings(quantized, spec, measured, rope_gain)
        return self._round(quantized, weights, measured)

    def _state_peaks(self, layer: Layer, spec: LayerSpec) -> Floats:
        """A layer that borrows a cache must undo what balanced it."""
        name = f"peaks{spec.cache_layer}"
        if spec.cache_of is not None:
            return self.run.lent[name]
        peaks = spec.mixer.state_peaks(layer, spec, self.run.stream)
        if spec.lends_cache:
            self.run.lent[name] = peaks
        return peaks

    def _token_table(self, quantized: QuantizedLayer, spec: LayerSpec) -> Floats | None:
        """Round the layer's own embeddings, if it has any, and return them in floats."""
        if not spec.token_row_size:
            return None
        table = self._weights.folded.token_table(spec.index)
        quantized.tables = table_arrays(interface.token_table(spec.index), round_weight(table, axis=0))
        peak = float(max(table.max(), -table.min()))
        quantized.encodings[interface.token_rows(spec.index)] = Encoding.centred_uint16(peak)
        return table

    def head(self) -> dict[str, Array]:
        quantized = self._with_a_sample()
        weights = self._weights.head()
        measured = self.run.measure_head(weights, keep_inputs=True)
        if self._has_basis:
            head_basis.add_basis(quantized, weights, measured)
        return self._round(quantized, weights, measured)

    def _with_a_sample(self) -> QuantizedLayer:
        """Start a step's result. A budget is spent by a backward pass, which needs some of the stream before it."""
        quantized = QuantizedLayer()
        if self._budget:
            sequences = self.run.sequences()
            starts = []
            for number, length in sampled_lengths(self.run.lengths).items():
                starts.append(sequences[number][:length])
            quantized.sample = np.concatenate(starts)
        return quantized

    def _round(
        self, quantized: QuantizedLayer, weights: Mapping[str, Floats], measured: MeasuredLayer
    ) -> dict[str, Array]:
        quantized.encodings = complete_at_16_bits(measured.nodes, measured.ranges, quantized.encodings)
        quantized.vectors = {name: weight for name, weight in weights.items() if name not in measured.products}
        quantized.products = measured.products
        quantized.token_peaks = measured.token_peaks
        least_scales = {}
        for name, (read, made) in measured.products.items():
            least_scales[name] = self._least_scale_between(quantized, read, made)
            quantized.wide[name] = round_weight(weights[name], 1, least_scales[name])
        for name, gptq in measured.with_gptq():
            if self._budget:
                # Beside 4-bit matrices, the error of the 8-bit ones would not be worth the time of GPTQ.
                codes, scales = round_rows(weights[name].T, gptq, least_scales[name])
                quantized.narrow[name] = QuantizedWeight.symmetric(codes.T, scales, 1)
            else:
                wide = quantized.wide[name]
                wide.integers[...] = round_to_8_bits(weights[name].T, gptq, wide.scale).T
        return quantized.to_arrays()

    def _least_scale_between(self, layer: QuantizedLayer, read: str, made: str) -> float:
        return self.least_weight_scale(float(layer.encodings[read].scale), float(layer.encodings[made].scale))

    def store(self, steps: LayerSteps, weights: WeightStore, tables: WeightStore, mends: Mends) -> StoredWeights:
        config = self._config
        table = DecoderTable(config, weights)
        self._table = table
        self.add_own_weights(table)
        if self._budget:
            losses = steps.derived("losses", functools.partial(losses_at_4_bits, self.run, steps))
            table.spend(self._budget, losses, has_basis=self._has_basis)
        factors = []
        equalized: list[str] = []
        with progress.step("store the weights"):
            table.encodings |= _store_tables(QuantizedLayer.from_arrays(steps.embedding()), tables).encodings
            thorough = self._level(steps, mends)
            # A loud token's stream is little but a row or two of these, and all later tokens attend to it. So their
            # rounding is repeated all through a text. Beside 4-bit matrices, that would not be worth the bytes.
            exact = []
            if not self._budget:
                exact = table.leveling.writers
            table.raise_bits(mends.more_bits + Counter(exact))
            for index in range(config.layers + 1):
                layer = _store_tables(QuantizedLayer.from_arrays(steps.layer(index)), tables)
                layer.encodings |= table.leveling.encodings
                if self.chip_with_coarse_products:
                    equalized += equalize_products(layer)
                self._fit_matrices(index, layer)
                table.add(layer)
                factors.append(layer.state_peaks.ravel().tolist())
        record = DecoderRecord(
            encodings={name: encoding.numbers for name, encoding in table.encodings.items()},
            gains=table.leveling.gains,
            held_at=table.leveling.held_at,
            factors=factors[: config.layers],
        )
        bits_per_weight = None
        if self._budget:
            bits_per_weight = round(table.bits_per_weight, 3)
        return StoredWeights(
            table.mask_depth,
            table.extra_bytes(),
            record,
            bits_per_weight=bits_per_weight,
            could_be_leveled=table.finer_under(thorough),
            notes=self._notes(exact, equalized),
        )

    def _level(self, steps: LayerSteps, mends: Mends) -> leveling.Leveling:
        """Give the table its gains. Returns the plan for fairly loud tokens, whether or not that is the one."""
        table_peak = self._table.encodings[interface.stream(0)].span.high
        token_peaks = steps.token_peaks()
        thorough = leveling.plan_leveling(self._config, token_peaks, table_peak, leveling.FAIRLY_LOUD)
        if mends.levels_more or self.chip_with_coarse_products:
            self._table.level(thorough)
        else:
            self._table.level(leveling.plan_leveling(self._config, token_peaks, table_peak, leveling.LOUD))
        return thorough

    def _notes(self, exact: Sequence[str], equalized: Sequence[str]) -> list[str]:
        notes = self._table.leveling.described()
        if exact:
            notes.append(
                f"Loud tokens enter the stream through {', '.join(exact)}, so 16 bits a weight are kept there."
            )
        if equalized:
            notes.append(
                f"The products of {self.chip_with_coarse_products} are coarse, so loud neurons are scaled down in "
                f"{len(equalized)} of them. Each adds an elementwise product to a step."
            )
        return notes

    def _fit_matrices(self, index: int, layer: QuantizedLayer) -> None:
        """Keep each matrix's scales safe for the encodings that leveling has left, and add any residual matrices."""
        floats: Mapping[str, Floats] = {}
        for name, (unleveled, made) in layer.products.items():
            read = self._table.leveling.read_in_place_of(unleveled, by=made)
            least_scale = self._least_scale_between(layer, read, made)
            for matrices in (layer.wide, layer.narrow):
                if name in matrices:
                    matrices[name] = _with_scales_of_at_least(least_scale, matrices[name])
            if name not in self._table.doubled:
                continue
            if not floats:
                floats = self._floats(index, layer.state_peaks)
            low, high = layer.encodings[made].span
            layer.encodings[residual_of(made)] = Encoding.centred_uint16(_RESIDUAL_RANGE * max(-low, high))
            exact = floats[name] / layer.vectors.get(output_factors(name), np.float32(1))
            layer.wide[residual_of(name)] = round_weight(exact - layer.wide[name].real(), 1, least_scale)

    def _floats(self, index: int, state_peaks: Floats) -> dict[str, Floats]:
        if index == self._config.layers:
            return self._weights.head()
        return self._weights.layer(index, state_peaks).graph_weights(index)

    def quantize_graph(self, model: ir.Model, *, on_host: bool) -> None:
        # onnxruntime-genai reads integer logits as garbage, with no error.
        self._table.quantize_graph(model, keep_float=[interface.LOGITS])


def _store_tables(step: QuantizedLayer, tables: WeightStore) -> QuantizedLayer:
    """Move the step's tables to the host's store, and return the rest of it."""
    for name, array in step.tables.items():
        tables.add(name, array)
    return replace(step, tables={})


def _with_scales_of_at_least(least: float, matrix: QuantizedWeight) -> QuantizedWeight:
    """The outputs that this rounds again are those whose weights are next to nothing."""
    small = np.flatnonzero(matrix.scale < np.float32(least))
    if not small.size:
        return matrix
    integers = matrix.integers.copy()
    integers[:, small] = np.rint(integers[:, small] * (matrix.scale[small] / least))
    return QuantizedWeight.symmetric(integers, np.maximum(matrix.scale, np.float32(least)), 1)
