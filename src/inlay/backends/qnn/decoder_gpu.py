"""A decoder for the GPU: fp16 activations, with weights in fp16 or 4-bit blocks."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from inlay import progress
from inlay.backends.qnn import gpu_form
from inlay.errors import InputError
from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import BlockMatrix, Matrix, as_floats, pack_nibbles
from inlay.graph.store import WeightStore
from inlay.models import interface
from inlay.models.blocks.attention import score_tensors
from inlay.models.decoder import HEAD_NORM, HEAD_WEIGHT
from inlay.models.layer import matrix_name
from inlay.models.weights import DecoderWeights
from inlay.quantize.layer_steps import LayerSteps
from inlay.quantize.layerwise import LayerwiseRun
from inlay.quantize.policy import LayerQuantizer
from inlay.quantize.qdq import LARGEST_HALF
from inlay.quantize.rounding import round_weight

# Half of fp16's range, so that adding a score cannot make it infinite.
_MASK_DEPTH = -32768.0


class GpuQuantizer(LayerQuantizer):
    """No weight is rescaled or rotated, so that an export's 4-bit codes stay as they are."""

    def __init__(
        self,
        weights: DecoderWeights,
        sequences: Sequence[Sequence[int]],
        context_length: int,
        *,
        keeps_blocks: bool,
        uses_gptq: bool,
    ) -> None:
        self._weights = weights
        self._config = config = weights.config
        self._keeps_blocks = keeps_blocks
        self._uses_gptq = uses_gptq
        # Queries and keys both pass through these tables, which thus carry the attention scale between them.
        cos, sin = (table * config.head_size**-0.25 for table in config.rope.tables(context_length))
        self.run = LayerwiseRun(config, (cos, sin), sequences, norms_have_scales=True)

    def embedding(self) -> dict[str, Array]:
        name = interface.EMBEDDING_TABLE
        table = self._weights.embedding()
        self.run.stream = as_floats(table)[self.run.tokens]
        if isinstance(table, BlockMatrix) and not gpu_form.why_not_for_gpu(table):
            return {name: pack_nibbles(table.codes).reshape(self._config.vocab_size, -1), f"{name}/scale": table.scales}
        if self._uses_gptq:
            rounded = round_weight(as_floats(table), axis=0)
            return {name: rounded.integers, f"{name}/scale": rounded.scale[:, None]}
        return gpu_form.stored_arrays(name, as_floats(table))

    def layer(self, index: int) -> dict[str, Array]:
        layer = self._weights.layer(index)
        blocks = {matrix_name(index, name): matrix for name, matrix in layer.quantized.items()}
        return self._step(index, layer.graph_weights(index), blocks)

    def head(self) -> dict[str, Array]:
        head = self._weights.head()
        weights = {HEAD_WEIGHT: as_floats(head).T, HEAD_NORM: self._weights.final_norm()}
        return self._step(self._config.layers, weights, {HEAD_WEIGHT: head} if isinstance(head, BlockMatrix) else {})

    def store(self, steps: LayerSteps, weights: WeightStore, tables: WeightStore) -> float:
        self._store = weights
        with progress.step("store the weights"):
            for name, array in steps.embedding().items():
                tables.add(name, array)
            for index in range(self._config.layers + 1):
                for name, array in steps.layer(index).items():
                    weights.add(name, array)
        return _MASK_DEPTH

    def quantize_graph(self, model: ir.Model, *, on_host: bool) -> None:
        if on_host:
            gpu_form.cast_outputs_to_half(model)
        else:
            gpu_form.convert_to_half(model, self._store)

    def _step(self, index: int, weights: Mapping[str, Floats], blocks: Mapping[str, BlockMatrix]) -> dict[str, Array]:
        held = {name: self._checked(name, weight, blocks.get(name)) for name, weight in weights.items()}
        measured = self.run.measure(index, weights, keep_inputs=self._uses_gptq)
        measured.ranges.pop(score_tensors(index)[1], None)  # holds the mask
        for name, (low, high) in measured.ranges.items():
            if max(-low, high) > LARGEST_HALF:
                raise gpu_form.beyond_half(name, max(-low, high))
        held |= {name: gpu_form.round_in_blocks(weights[name].T, gptq) for name, gptq in measured.with_gptq()}
        return {key: array for name, each in held.items() for key, array in gpu_form.stored_arrays(name, each).items()}

    def _checked(self, name: str, weight: Floats, blocks: BlockMatrix | None) -> Matrix:
        if blocks is not None and self._keeps_blocks:
            if fault := gpu_form.why_not_for_gpu(blocks):
                raise InputError(
                    f'the export\'s "{name}" has {fault}; the GPU takes only symmetric 4-bit weights in blocks of 32.',
                    "export again with the builder's int4 defaults, or build with --precision fp16 or --backend npu",
                )
            return blocks
        if weight.ndim == 2 and self._uses_gptq and len(weight) % gpu_form.BLOCK_SIZE:
            raise InputError(
                f'"{name}" has {len(weight)} inputs, and the GPU\'s 4-bit weights come in whole blocks of 32.',
                "build with --precision fp16",
            )
        return weight
