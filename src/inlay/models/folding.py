"""Fold a family's multipliers and LayerNorms into its weights, so that the graphs have neither.

If everything that is added to the stream has a mean of zero, a LayerNorm of it is an RMS norm and a bias. That bias
moves into the matrices that read the norm.
"""

import numpy as np

from inlay.graph.arrays import Floats
from inlay.graph.blocks import Matrix, as_floats
from inlay.models.decoder import HEAD_BIAS, HEAD_CAP
from inlay.models.layer import Layer
from inlay.models.weights import CheckpointWeights, DecoderWeights


class FoldedWeights:
    def __init__(self, weights: DecoderWeights) -> None:
        self.config = weights.config
        self._weights = weights
        self._centres = weights.config.family.has_layer_norms
        self._before_the_cap = self.config.logit_scale / (self.config.logit_cap or 1)

    def embedding(self) -> Matrix:
        table = self._weights.embedding()
        if isinstance(table, np.ndarray):
            table *= self.config.embedding_scale
            self._centre(table, axis=1)
        return table

    def positions(self, context_length: int) -> Floats | None:
        if not self.config.family.names.positions:
            return None
        assert isinstance(self._weights, CheckpointWeights)
        table = self._weights.positions()[:context_length]
        self._centre(table, axis=1)
        return table

    def layer(self, index: int) -> Layer:
        layer = self._weights.layer(index)
        for block in self.config.blocks:
            if (shift := layer.biases.pop(block.name, None)) is not None:
                for name in block.readers:
                    layer.biases[name] = layer.project(name, shift)
            for written in (layer.matrices, layer.biases):
                if block.writer in written and self.config.residual_scale != 1:
                    written[block.writer] *= self.config.residual_scale
                if block.writer in written:
                    self._centre(written[block.writer], axis=0)
        if self.config.score_cap:
            layer.gains["scores"] = np.array([self.config.score_cap], np.float32)
        return layer

    def final_norm(self) -> Floats:
        return self._weights.final_norm() * self._before_the_cap

    def head(self) -> Matrix:
        return self._weights.head()

    def after_the_head(self) -> dict[str, Floats]:
        """The vectors that the graph applies to the head's product."""
        vectors: dict[str, Floats] = {}
        if self._centres:
            assert isinstance(self._weights, CheckpointWeights)
            vectors[HEAD_BIAS] = as_floats(self.head()) @ self._weights.final_bias() * self._before_the_cap
        if self.config.logit_cap:
            vectors[HEAD_CAP] = np.array([self.config.logit_cap], np.float32)
        return vectors

    def _centre(self, array: Floats, axis: int) -> None:
        if self._centres:
            array -= array.mean(axis=axis, keepdims=True)
