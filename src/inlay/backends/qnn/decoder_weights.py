"""A decoder's float weights, in the forms in which they are rounded for the NPU and for the GPU."""

import functools
import math
from dataclasses import replace

import numpy as np

from inlay.graph.arrays import Floats
from inlay.graph.blocks import Matrix, as_floats
from inlay.models import conditioning
from inlay.models.blocks.mlp import GatedMlp
from inlay.models.decoder import HEAD_NORM, HEAD_WEIGHT
from inlay.models.folding import FoldedWeights
from inlay.models.layer import Layer
from inlay.models.rotation import Rotation
from inlay.quantize.policy import ConditionedWeights
from inlay.quantize.qdq import LARGEST_HALF


class NpuWeights(ConditionedWeights):
    """The stream is rotated, the norms have no scales, and the cache's channels are balanced by their peaks."""

    def __init__(self, folded: FoldedWeights) -> None:
        super().__init__(folded)
        self._rotation = Rotation(self.config.hidden_size)

    def embedding(self) -> Floats:
        return self._rotation.in_place(as_floats(self.folded.embedding()))

    def positions(self, context_length: int) -> Floats | None:
        table = self.folded.positions(context_length)
        return None if table is None else self._rotation.in_place(table)

    def layer(self, index: int, factors: Floats | None) -> Layer:
        layer = self.folded.layer(index)
        for block in self.config.blocks:
            block.rotate(layer, self._rotation)
        conditioning.fold_attention_scale(layer, self.config)
        conditioning.rotate_values(layer, self.config.head_size)
        if any(isinstance(block, GatedMlp) for block in self.config.blocks):
            conditioning.even_neurons(layer)
        if factors is not None:
            conditioning.balance_cache(layer, self.config, factors)
        return layer

    def head(self) -> dict[str, Floats]:
        head = self._rotation.fold_into_reader(as_floats(self.folded.head()), self.folded.final_norm())
        return {HEAD_WEIGHT: np.ascontiguousarray(head.T), **self.folded.after_the_head()}


class GpuWeights(ConditionedWeights):
    """No matrix is rotated, nor any rescaled but by a power of two, so that an export's 4-bit codes stay as they are.

    A layer has one factor: the power of two by which its neurons are divided, to keep a loud token's within fp16.
    """

    def rope_tables(self, length: int) -> list[tuple[Floats, Floats]]:
        # Queries and keys both pass through these tables, which thus carry the attention scale between them.
        gain = self.config.query_scale**0.5
        return [(cos * gain, sin * gain) for cos, sin in super().rope_tables(length)]

    def embedding(self) -> Matrix:
        table = self.folded.embedding()
        if isinstance(table, np.ndarray):
            table *= self.stream_scale
        return table

    def layer(self, index: int, factors: Floats | None) -> Layer:
        layer = self.folded.layer(index)
        if self.config.rope_of_layer[index] is None:
            conditioning.fold_attention_scale(layer, self.config)
        for block in self.config.blocks:
            if block.post_norm_module:
                layer.norms[block.post] *= self.stream_scale
        if factors is not None:
            divide_neurons(layer, float(factors[0]))
        return layer

    def head(self) -> dict[str, Floats]:
        weights = {HEAD_WEIGHT: as_floats(self.folded.head()).T, HEAD_NORM: self.folded.final_norm()}
        return weights | self.folded.after_the_head()

    @functools.cached_property
    def stream_scale(self) -> float:
        """A power of two that keeps the stream within fp16, which the norms that read it undo.

        Where each block ends in a norm, that norm's scale bounds what it adds. Such models do go far beyond fp16.
        """
        config = self.config
        if not all(block.post_norm_module for block in config.blocks):
            return 1.0
        layers = map(self.folded.layer, range(config.layers))
        scales = sum(np.abs(layer.norms[block.post]) for layer in layers for block in config.blocks)
        bound = float(np.max(scales)) * config.hidden_size**0.5
        return 0.5 ** math.ceil(math.log2(max(2 * bound / LARGEST_HALF, 1)))


def divide_neurons(layer: Layer, divisor: float) -> None:
    """Divide the neurons of a gated MLP through its up projection. The down projection undoes it."""
    if divisor == 1:
        return
    for name, factor in (("up", 1 / divisor), ("down", divisor)):
        layer.matrices[name] = layer.matrices[name] * factor
        if blocks := layer.quantized.get(name):
            layer.quantized[name] = replace(blocks, scales=blocks.scales * factor)
    if "up" in layer.biases:
        layer.biases["up"] = layer.biases["up"] / divisor
