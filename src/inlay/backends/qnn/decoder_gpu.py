"""A decoder for the GPU: fp16 activations, with weights in fp16 or 4-bit blocks."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.backends.qnn import gpu_form
from inlay.backends.qnn.decoder_weights import GpuWeights, divide_neurons, divisible_neurons
from inlay.errors import InputError
from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import BlockMatrix, Matrix, as_floats, pack_nibbles
from inlay.graph.ranges import Range
from inlay.graph.store import WeightStore
from inlay.models import interface
from inlay.models.decoder import HEAD_WEIGHT
from inlay.models.folding import FoldedWeights
from inlay.models.layer import matrix_name
from inlay.quantize.decoder.host_tables import table_arrays
from inlay.quantize.decoder.layer_steps import LayerSteps
from inlay.quantize.decoder.layerwise import LayerwiseRun, MeasuredLayer
from inlay.quantize.decoder.mending import Mends
from inlay.quantize.decoder.policy import LayerQuantizer, StoredWeights
from inlay.quantize.decoder.record import DecoderRecord
from inlay.quantize.qdq import LARGEST_HALF
from inlay.quantize.rounding import round_weight

# This is half of fp16's range, so that adding a score cannot make it infinite.
_MASK_DEPTH = -32768.0
# This leaves room for tokens louder than calibration saw.
_LOUDEST_NEURON = LARGEST_HALF / 4
# A layer's factors have this name among its arrays in the build cache.
_FACTORS = "factors"


class GpuQuantizer(LayerQuantizer):
    def __init__(
        self,
        weights: FoldedWeights,
        sequences: Sequence[Sequence[int]],
        context_length: int,
        *,
        keeps_blocks: bool,
        uses_gptq: bool,
    ) -> None:
        self._weights = GpuWeights(weights)
        self._config = weights.config
        self._keeps_blocks = keeps_blocks
        self._uses_gptq = uses_gptq
        longest = max(len(sequence) for sequence in sequences)
        self.run = LayerwiseRun(self._config, self._weights.rope_tables(longest), sequences, norms_have_scales=True)
        self._context_length = context_length

    def embedding(self) -> dict[str, Array]:
        table = self._weights.embedding()
        positions = self._weights.positions(self._context_length)
        self.run.embed(as_floats(table), positions)
        arrays = self._stored_table(interface.EMBEDDING_TABLE, table)
        if positions is not None:
            arrays[interface.POSITION_TABLE] = positions
        return arrays

    def _stored_table(self, name: str, table: Matrix) -> dict[str, Array]:
        if isinstance(table, BlockMatrix) and not gpu_form.why_not_for_gpu(table):
            return {name: pack_nibbles(table.codes).reshape(self._config.vocab_size, -1), f"{name}/scale": table.scales}
        if self._uses_gptq:
            return table_arrays(name, round_weight(as_floats(table), axis=0))
        return gpu_form.stored_arrays(name, as_floats(table))

    def layer(self, index: int) -> dict[str, Array]:
        spec = self._config.specs[index]
        layer = self._weights.layer(index, None)
        token_table = None
        if spec.token_row_size:
            token_table = self._weights.folded.token_table(index)
        measured = self.run.measure_layer(index, layer.graph_weights(index), token_table, keep_inputs=self._uses_gptq)
        if spec.mixer.scores:
            # This range holds the float mask, whose depth is not the GPU's.
            del measured.ranges[spec.tensor(spec.mixer.scores.masked)]

        peak = _LOUDEST_NEURON
        for neurons in divisible_neurons(spec):
            low, high = measured.ranges[neurons]
            peak = max(peak, -low, high)
        divisor = 2.0 ** math.ceil(math.log2(peak / _LOUDEST_NEURON))
        # Rounding goes by how the inputs vary together and not by their size, so those need not be measured again.
        divide_neurons(layer, spec, divisor)
        for neurons in divisible_neurons(spec):
            low, high = measured.ranges[neurons]
            measured.ranges[neurons] = Range(low / divisor, high / divisor)

        blocks = {matrix_name(index, name): matrix for name, matrix in layer.quantized.items()}
        arrays = self._round(layer.graph_weights(index), blocks, measured)
        arrays[_FACTORS] = np.array([divisor])
        if token_table is not None:
            arrays |= self._stored_table(interface.token_table(index), token_table)
        return arrays

    def head(self) -> dict[str, Array]:
        head = self._weights.folded.head()
        weights = self._weights.head_weights(head)
        blocks = {}
        if self._keeps_blocks and not self._uses_gptq and isinstance(head, BlockMatrix):
            blocks[HEAD_WEIGHT] = head
        del head
        measured = self.run.measure_head(weights, keep_inputs=self._uses_gptq)
        return self._round(weights, blocks, measured)

    def store(self, steps: LayerSteps, weights: WeightStore, tables: WeightStore, mends: Mends) -> StoredWeights:
        self._store = weights
        extra_bytes = {}
        factors = []
        with progress.step("store the weights"):
            for name, array in steps.embedding().items():
                tables.add(name, array)
            for index in range(self._config.layers + 1):
                arrays = steps.layer(index)
                of_the_layer = arrays.pop(_FACTORS, None)
                if of_the_layer is not None:
                    factors.append(of_the_layer.tolist())
                self._give_more_bits(index, arrays, of_the_layer, mends)
                for name, array in arrays.items():
                    if name.startswith(interface.TOKEN_TABLE):
                        tables.add(name, array)
                        continue
                    weights.add(name, array)
                    # An export's own blocks have no float weights to go back to.
                    if array.dtype == np.uint8 and self._uses_gptq:
                        extra_bytes[name] = 3 * array.nbytes - arrays[f"{name}/scale"].nbytes
        return StoredWeights(_MASK_DEPTH, extra_bytes, DecoderRecord(factors=factors))

    def _give_more_bits(self, index: int, arrays: dict[str, Array], factors: Floats | None, mends: Mends) -> None:
        """Put fp16 in the place of those of a step's 4-bit matrices that are to be mended."""
        names = [name for name in arrays if mends.more_bits[name]]
        if not names:
            return
        if index == self._config.layers:
            floats = self._weights.head()
        else:
            floats = self._weights.layer(index, factors).graph_weights(index)
        for name in names:
            del arrays[f"{name}/scale"]
            arrays.update(gpu_form.stored_arrays(name, floats[name]))

    def quantize_graph(self, model: ir.Model, *, on_host: bool) -> None:
        if on_host:
            gpu_form.cast_outputs_to_half(model)
            return
        gpu_form.convert_to_half(model, self._store)
        # The stream is scaled, and the epsilon of each norm that reads it must follow.
        normed_streams = {"head.input"}
        for spec in self._config.specs:
            for block in spec.blocks:
                normed_streams.add(spec.tensor(f"{block.name}.input"))
        epsilon = self._config.norm_epsilon * self._weights.stream_scale**2
        for node in model.graph:
            if node.outputs[0].name in normed_streams:
                node.attributes.add(ir.AttrFloat32("epsilon", epsilon))

    def _round(
        self, weights: Mapping[str, Floats], blocks: Mapping[str, BlockMatrix], measured: MeasuredLayer
    ) -> dict[str, Array]:
        held: dict[str, Matrix] = dict(weights)
        for name in weights:
            if name in measured.products:
                held[name] = self._checked(name, weights[name], blocks.get(name))
        for name, (low, high) in measured.ranges.items():
            if max(-low, high) > LARGEST_HALF:
                raise gpu_form.beyond_half(name, max(-low, high))
        for name, gptq in measured.with_gptq():
            held[name] = gpu_form.round_in_blocks(weights[name].T, gptq)
        arrays = {}
        for name, weight in held.items():
            arrays.update(gpu_form.stored_arrays(name, weight))
        return arrays

    def _checked(self, name: str, matrix: Floats, blocks: BlockMatrix | None) -> Matrix:
        """The matrix, or an export's own blocks for it, if the GPU can take that."""
        if blocks is not None and self._keeps_blocks:
            fault = gpu_form.why_not_for_gpu(blocks)
            if fault:
                raise InputError(
                    f'the export\'s "{name}" has {fault}; the GPU takes only symmetric 4-bit weights in blocks of 32.',
                    "export again with the builder's int4 defaults, or build with --precision fp16 or --backend npu",
                )
            return blocks
        if self._uses_gptq and len(matrix) % gpu_form.BLOCK_SIZE:
            raise InputError(
                f'"{name}" has {len(matrix)} inputs, and the GPU\'s 4-bit weights come in whole blocks of 32.',
                "build with --precision fp16",
            )
        return matrix
