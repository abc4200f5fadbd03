"""Fold a family's multipliers and LayerNorms into its weights, so that the graphs have neither.

If everything that is added to the stream has a mean of zero, a LayerNorm of it is an RMS norm and a bias. That bias
moves into the matrices that read the norm.
"""

from collections.abc import Sequence

import numpy as np

from inlay.graph.arrays import Floats
from inlay.graph.blocks import Matrix
from inlay.models.blocks.arithmetic import RmsNorm
from inlay.models.decoder import HEAD_BIAS, HEAD_CAP
from inlay.models.layer import STREAM_GAIN, Layer
from inlay.models.weights import CheckpointWeights, DecoderWeights


class FoldedWeights:
    def __init__(self, weights: DecoderWeights) -> None:
        self.config = weights.config
        self._weights = weights
        self._has_layer_norms = weights.config.family.has_layer_norms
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
        table = self._checkpoint.positions()[:context_length]
        self._centre(table, axis=1)
        return table

    def layer(self, index: int) -> Layer:
        layer = self._weights.layer(index)
        spec = self.config.specs[index]
        for block in spec.blocks:
            if block.name in layer.biases:
                norm_bias = layer.biases.pop(block.name)
                for reader in block.readers:
                    layer.biases[reader] = layer.project(reader, norm_bias)
            self._fold_into_writer(layer.matrices[block.writer])
            if block.writer in layer.biases:
                self._fold_into_writer(layer.biases[block.writer])
            if spec.kept_stream(block):
                # The graph scales the stream before the block's result is added, and so that must be scaled too.
                layer.norms[block.post] *= layer.gains[STREAM_GAIN]
            block.fold(layer, spec)
        return layer

    def token_table(self, index: int, tokens: Sequence[int] | None = None) -> Floats:
        """A layer's own embeddings, or these tokens' rows of them. They depend on nothing but the token."""
        config = self.config
        table, projection, norm_scale = self._checkpoint.token_table_parts(index)
        embedding = self._checkpoint.embedding()
        if tokens is not None:
            table = table[list(tokens)]
            embedding = embedding[list(tokens)]
        projected = embedding @ (projection.T * config.embedding_scale * config.hidden_size**-0.5)
        table *= table.shape[1] ** 0.5
        table += RmsNorm(projected, norm_scale, config.norm_epsilon).output
        table *= 0.5**0.5
        return table

    def norms(self, index: int) -> dict[str, Floats]:
        """The scales of a layer's norms, for which none of its matrices is read."""
        return self._checkpoint.norms(index)

    def final_norm(self) -> Floats:
        return self._weights.final_norm() * self._before_the_cap

    def head(self) -> Matrix:
        return self._weights.head()

    def after_the_head(self, head: Floats) -> dict[str, Floats]:
        """The vectors that the graph applies to the product with the `head`, which must be as it was read."""
        vectors: dict[str, Floats] = {}
        if self._has_layer_norms:
            vectors[HEAD_BIAS] = head @ self._checkpoint.final_bias() * self._before_the_cap
        if self.config.logit_cap:
            vectors[HEAD_CAP] = np.array([self.config.logit_cap], np.float32)
        return vectors

    @property
    def _checkpoint(self) -> CheckpointWeights:
        """An export has no learned positions, no LayerNorms and no norms after its blocks."""
        assert isinstance(self._weights, CheckpointWeights)
        return self._weights

    def _fold_into_writer(self, weight: Floats) -> None:
        if self.config.residual_scale != 1:
            weight *= self.config.residual_scale
        self._centre(weight, axis=0)

    def _centre(self, array: Floats, axis: int) -> None:
        if self._has_layer_norms:
            array -= array.mean(axis=axis, keepdims=True)
