"""The float model in plain NumPy. It shares no arithmetic with the blocks and RoPE tables that it is used to judge."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from inlay import progress
from inlay.graph.arrays import Floats
from inlay.models.layer import STREAM_GAIN, Layer
from inlay.models.reference_blocks import REFERENCE_BLOCKS, ReferenceLayer, ReferenceText, capped, normalized
from inlay.models.spliced import SplicedRows
from inlay.models.weights import CheckpointWeights, TokenTableParts

_ROWS_AT_ONCE = 256


class FloatModel:
    def __init__(self, weights: CheckpointWeights, *, in_bfloat16: bool = False) -> None:
        """`in_bfloat16` rounds the result of each matrix in a layer, as the libraries do by default."""
        self._in_bfloat16 = in_bfloat16
        self._weights = weights
        self._config = weights.config

    def logits(self, sequences: Sequence[Sequence[int]], spliced: SplicedRows | None = None) -> Iterator[Floats]:
        """The logits after every token. The layers run before this returns, and the head as the rows are read."""
        weights = self._weights
        config = self._config
        spliced = spliced or SplicedRows(config.vocab_size)
        streams = self._embed(sequences, spliced)
        embedded = streams
        texts = [ReferenceText(reach=spliced.reach(tokens)) for tokens in sequences]
        with progress.step("run the float model", config.layers) as advance:
            for index in range(config.layers):
                layer = weights.layer(index)
                if config.specs[index].token_row_size:
                    parts = weights.token_table_parts(index)
                    for text, tokens, rows in zip(texts, sequences, embedded, strict=True):
                        text.token_rows = self._token_rows(parts, tokens, rows)
                streams = [self._layer(layer, index, *pair) for pair in zip(streams, texts, strict=True)]
                advance(1)
        final = normalized(np.concatenate(streams), config) * weights.final_norm()
        if config.family.has_layer_norms:
            final += weights.final_bias()
        return self._head(final, weights.head())

    def _embed(self, sequences: Sequence[Sequence[int]], spliced: SplicedRows) -> list[Floats]:
        embedding = self._weights.embedding()
        streams = [spliced.embedded(embedding, tokens, self._config.embedding_scale) for tokens in sequences]
        if self._config.family.names.positions:
            positions = self._weights.positions()
            streams = [stream + positions[: len(stream)] for stream in streams]
        return streams

    def _token_rows(self, parts: TokenTableParts, tokens: Sequence[int], embedded: Floats) -> Floats:
        looked_up = parts.table[list(tokens)] * math.sqrt(len(parts.norm))
        projected = embedded @ parts.projection.T / math.sqrt(self._config.hidden_size)
        return (looked_up + normalized(projected, self._config) * parts.norm) / math.sqrt(2)

    def _layer(self, weights: Layer, index: int, stream: Floats, text: ReferenceText | None = None) -> Floats:
        spec = self._config.specs[index]
        layer = ReferenceLayer(self._config, spec, weights, text or ReferenceText(), self._in_bfloat16)
        for block in spec.blocks:
            normed = layer.norm(block.name, stream) + layer.bias(block.name)
            branch = REFERENCE_BLOCKS[block.name](layer, normed)
            stream = stream + layer.norm(block.post, branch) * self._config.residual_scale
        return stream * weights.gains.get(STREAM_GAIN, np.float32(1))

    def _head(self, final: Floats, head: Floats) -> Iterator[Floats]:
        for start in range(0, len(final), _ROWS_AT_ONCE):
            rows = final[start : start + _ROWS_AT_ONCE] * self._config.logit_scale
            yield from capped(rows @ head.T, self._config.logit_cap)
