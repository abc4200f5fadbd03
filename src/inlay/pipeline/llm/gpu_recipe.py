"""For the GPU: fp16 activations, with weights in fp16 or 4-bit blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import BlockMatrix, Matrix, as_floats
from inlay.graph.store import WeightStore
from inlay.llm import cpu_stages, decoder
from inlay.llm.weights import DecoderWeights
from inlay.pipeline.llm.layerwise import LayerwiseRun
from inlay.quantize import half
from inlay.quantize.weights import round_per_channel


class GpuRecipe:
    """No weight is rescaled or rotated, so that an export's 4-bit codes stay as they are."""

    def __init__(
        self,
        weights: DecoderWeights,
        sequences: Sequence[Sequence[int]],
        context_length: int,
        *,
        four_bit: bool,
        rounds_floats: bool,
    ) -> None:
        self._weights, self._config = weights, weights.config
        self._keeps_blocks, self._rounds_floats = four_bit, rounds_floats
        self.form = decoder.DecoderForm(self._config, norms_have_scales=True)
        # Queries and keys both pass through these tables, which thus carry the attention scale between them.
        cos, sin = (table * self._config.head_size**-0.25 for table in self._config.rope.tables(context_length))
        self.run = LayerwiseRun(self.form, (cos, sin), sequences)

    def embedding(self) -> dict[str, Array]:
        table = self._weights.embedding()
        self.run.stream = as_floats(table)[self.run.tokens]
        if isinstance(table, BlockMatrix) and not half.why_not_for_gpu(table):
            codes = table.packed_nibbles().reshape(self._config.vocab_size, -1)
            return {cpu_stages.EMBEDDING: codes, cpu_stages.EMBEDDING_SCALE: table.scales}
        if self._rounds_floats:
            codes, scales = round_per_channel(as_floats(table), axis=0)
            return {cpu_stages.EMBEDDING: codes, cpu_stages.EMBEDDING_SCALE: scales[:, None]}
        return half.stored_arrays(cpu_stages.EMBEDDING, as_floats(table))

    def layer(self, index: int) -> dict[str, Array]:
        layer = self._weights.layer(index)
        blocks = {decoder.matrix_name(index, name): matrix for name, matrix in layer.blocks.items()}
        return self._step(index, decoder.graph_weights(layer, index), blocks)

    def head(self) -> dict[str, Array]:
        head = self._weights.head()
        named = {decoder.HEAD_WEIGHT: as_floats(head).T, decoder.HEAD_NORM: self._weights.final_norm()}
        blocks = {decoder.HEAD_WEIGHT: head} if isinstance(head, BlockMatrix) else {}
        return self._step(self._config.layers, named, blocks)

    def _step(self, index: int, named: Mapping[str, Floats], blocks: Mapping[str, BlockMatrix]) -> dict[str, Array]:
        held: dict[str, Matrix] = {
            name: self._checked(name, weight, blocks.get(name)) for name, weight in named.items()
        }
        measured = self.run.run(index, named, keep_inputs=self._rounds_floats)
        measured.ranges.pop(decoder.score_tensors(index)[1], None)  # holds the mask
        for name, (low, high) in measured.ranges.items():
            if max(-low, high) > half.LARGEST:
                raise half.beyond_half(name, max(-low, high))
        for tensor, names in measured.matrices_by_input.items() if self._rounds_floats else ():
            compensation = measured.compensation(tensor)
            held |= {name: half.round_in_blocks(named[name].T, compensation) for name in names}
        return {key: array for name, each in held.items() for key, array in half.stored_arrays(name, each).items()}

    def _checked(self, name: str, weight: Floats, blocks: BlockMatrix | None) -> Matrix:
        if blocks is not None and self._keeps_blocks:
            if fault := half.why_not_for_gpu(blocks):
                raise InputError(
                    f'the export\'s "{name}" has {fault}; the GPU takes only symmetric 4-bit weights in blocks of 32.',
                    "export again with the builder's int4 defaults, or build with --precision fp16 or --backend npu",
                )
            return blocks
        if weight.ndim == 2 and self._rounds_floats and len(weight) % half.BLOCK_SIZE:
            raise InputError(
                f'"{name}" has {len(weight)} inputs, and the GPU\'s 4-bit weights come in whole blocks of 32.',
                "build with --precision fp16",
            )
        return weight


class GpuAssembly:
    builder = decoder.Decoder
    # Half of fp16's range, so that adding a score cannot make it infinite.
    mask_value = -32768.0

    def __init__(self, recipe: GpuRecipe, store: WeightStore, tables: WeightStore) -> None:
        self.form, self._store, self.tables = recipe.form, store, tables

    def add_embedding(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self.tables.add(name, array)

    def add(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self._store.add(name, array)

    def lower_prepare(self, model: ir.Model) -> None:
        half.cast_outputs_to_half(model)

    def lower_decoder(self, model: ir.Model) -> None:
        half.convert_to_half(model, self._store)
