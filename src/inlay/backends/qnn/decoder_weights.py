"""A decoder's float weights, in the form in which they are rounded for the GPU."""

import functools
import math
from dataclasses import replace

import numpy as np

from inlay.graph.arrays import Floats
from inlay.graph.blocks import Matrix, as_floats
from inlay.models.blocks.block import Block
from inlay.models.decoder import HEAD_NORM, HEAD_WEIGHT
from inlay.models.layer import Layer
from inlay.models.layer_spec import LayerSpec
from inlay.quantize.decoder.conditioned import ConditionedWeights
from inlay.quantize.qdq import LARGEST_HALF


class GpuWeights(ConditionedWeights):
    """No matrix is rotated, nor any rescaled but by a power of two, so that an export's 4-bit codes stay as they are.

    A layer has one factor: the power of two by which its neurons are divided, to keep a loud token's within fp16.
    """

    def rope_tables(self, length: int) -> list[tuple[Floats, Floats]]:
        """Queries and keys both pass through these tables, which thus carry the attention scale between them."""
        tables = []
        for rope, query_scale in self.config.ropes:
            cos, sin = rope.tables(length)
            gain = query_scale**0.5
            tables.append((cos * gain, sin * gain))
        return tables

    def embedding(self) -> Matrix:
        table = self.folded.embedding()
        if isinstance(table, np.ndarray):
            table *= self.stream_scale
        return table

    def layer(self, index: int, factors: Floats | None) -> Layer:
        layer = self.folded.layer(index)
        spec = self.config.specs[index]
        for block in spec.blocks:
            if spec.rope is None:
                block.fold_query_scale(layer, spec)
            if block.post_norm_module:
                layer.norms[block.post] *= self.stream_scale
            if block.unnormed:
                for reader in block.readers:
                    _scale_matrix(layer, reader, 1 / self.stream_scale)
        if factors is not None:
            divide_neurons(layer, spec, float(factors[0]))
        return layer

    def head(self) -> dict[str, Floats]:
        return self.head_weights(self.folded.head())

    def head_weights(self, head: Matrix) -> dict[str, Floats]:
        """The same as `head`, for a caller that has read the matrix."""
        floats = as_floats(head)
        return {HEAD_WEIGHT: floats.T, HEAD_NORM: self.folded.final_norm(), **self.folded.after_the_head(floats)}

    @functools.cached_property
    def stream_scale(self) -> float:
        """A power of two that keeps the stream within fp16, which the norms that read it undo.

        Where each block ends in a norm, that norm's scale bounds what it adds. Such models do go far beyond fp16.
        """
        config = self.config
        for spec in config.specs:
            if not all(block.post_norm_module for block in spec.blocks):
                return 1.0
        summed_scales: Floats = np.zeros(config.hidden_size, np.float32)
        for spec in config.specs:
            norms = self.folded.norms(spec.index)
            for block in spec.blocks:
                summed_scales += np.abs(norms[block.post])
        bound = float(summed_scales.max()) * config.hidden_size**0.5
        excess = max(2 * bound / LARGEST_HALF, 1)
        return 0.5 ** math.ceil(math.log2(excess))


def divisible_neurons(spec: LayerSpec) -> dict[str, Block]:
    """The neurons that are in proportion to one of their block's projections, by their tensor, with that block."""
    blocks = {}
    for block in spec.blocks:
        if block.neurons and block.neurons.factor in block.readers:
            blocks[spec.tensor(block.neurons.name)] = block
    return blocks


def divide_neurons(layer: Layer, spec: LayerSpec, divisor: float) -> None:
    """Divide those neurons through that projection. The block's writer undoes it."""
    if divisor == 1:
        return
    for block in divisible_neurons(spec).values():
        assert block.neurons
        reader = block.neurons.factor
        _scale_matrix(layer, reader, 1 / divisor)
        _scale_matrix(layer, block.writer, divisor)
        if reader in layer.biases:
            layer.biases[reader] = layer.biases[reader] / divisor


def _scale_matrix(layer: Layer, name: str, factor: float) -> None:
    layer.matrices[name] = layer.matrices[name] * factor
    if name in layer.quantized:
        blocks = layer.quantized[name]
        layer.quantized[name] = replace(blocks, scales=blocks.scales * factor)
