"""For the GPU: fp16 activations, with weights in fp16 or 4-bit blocks. Calibration only checks that fp16 is enough."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.blocks import BlockMatrix, Matrix, as_floats
from inlay.graph.store import WeightStore
from inlay.llm import cpu_stages, decoder
from inlay.llm.weights import DecoderWeights
from inlay.pipeline.llm.layerwise import LayerwiseRun
from inlay.quantize import half
from inlay.quantize.weights import round_per_channel


class GpuRecipe:
    """No weight is rescaled or rotated, so that an export's 4-bit codes stay as they are."""

    # Half of fp16's range, so that adding a score cannot make it infinite.
    mask_value = -32768.0

    def __init__(
        self, weights: DecoderWeights, store: WeightStore, *, four_bit: bool, source_is_quantized: bool
    ) -> None:
        self._weights, self._config, self._store = weights, weights.config, store
        self._keeps_blocks = four_bit
        # A matrix that a quantized export left in floats was left so on purpose.
        self._rounds_floats = four_bit and not source_is_quantized
        self.form = decoder.DecoderForm(self._config, norms_have_scales=True)

    def start(self, sequences: Sequence[Sequence[int]], context_length: int, tables: WeightStore) -> None:
        # Queries and keys both pass through these tables, which thus carry the attention scale between them.
        cos, sin = (table * self._config.head_size**-0.25 for table in self._config.rope.tables(context_length))
        cpu_stages.store_rotary(tables, (cos, sin))
        embedding = self._weights.embedding()
        self._run = LayerwiseRun(self.form, as_floats(embedding), (cos, sin), sequences)
        if isinstance(embedding, BlockMatrix) and not half.why_not_for_gpu(embedding):
            tables.add(cpu_stages.EMBEDDING, embedding.packed_nibbles().reshape(self._config.vocab_size, -1))
            tables.add(cpu_stages.EMBEDDING_SCALE, embedding.scales)
        elif self._rounds_floats:
            integers, scales = round_per_channel(as_floats(embedding), axis=0)
            tables.add(cpu_stages.EMBEDDING, integers)
            tables.add(cpu_stages.EMBEDDING_SCALE, scales[:, None])
        else:
            half.store_half(tables, cpu_stages.EMBEDDING, as_floats(embedding))

    def add_layer(self, index: int) -> None:
        layer = self._weights.layer(index)
        blocks = {decoder.matrix_name(index, name): matrix for name, matrix in layer.blocks.items()}
        self._add(index, decoder.graph_weights(layer, index), blocks)

    def add_head(self) -> None:
        head = self._weights.head()
        named = {decoder.HEAD_WEIGHT: as_floats(head).T, decoder.HEAD_NORM: self._weights.final_norm()}
        self._add(self._config.layers, named, {decoder.HEAD_WEIGHT: head} if isinstance(head, BlockMatrix) else {})

    def lower_prepare(self, model: ir.Model) -> None:
        half.cast_outputs_to_half(model)

    def lower_decoder(self, model: ir.Model) -> None:
        half.convert_to_half(model, self._store)

    def _add(self, index: int, named: Mapping[str, Floats], blocks: Mapping[str, BlockMatrix]) -> None:
        for name, weight in named.items():
            half.store_half(self._store, name, self._stored_form(name, weight, blocks.get(name)))
        ranges = self._run.run(index, named)
        ranges.pop(decoder.score_tensors(index)[1], None)  # holds the mask
        for name, (low, high) in ranges.items():
            if max(-low, high) > half.LARGEST:
                raise half.beyond_half(name, max(-low, high))

    def _stored_form(self, name: str, weight: Floats, blocks: BlockMatrix | None) -> Matrix:
        if blocks is not None and self._keeps_blocks:
            if fault := half.why_not_for_gpu(blocks):
                raise InputError(
                    f'the export\'s "{name}" has {fault}; the GPU takes only symmetric 4-bit weights in blocks of 32.',
                    "export again with the builder's int4 defaults, or build with --precision fp16 or --backend npu",
                )
            return blocks
        if weight.ndim != 2 or not self._rounds_floats:
            return weight
        if len(weight) % half.BLOCK_SIZE:
            raise InputError(
                f'"{name}" has {len(weight)} inputs, and the GPU\'s 4-bit weights come in whole blocks of 32.',
                "build with --precision fp16",
            )
        return half.round_in_blocks(weight.T)
