"""The backward pass of a layer in NumPy: how the loss moves with the output of each of its matrices."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.blocks.block import Positions
from inlay.models.layer import Layer

if TYPE_CHECKING:
    from inlay.models.config import DecoderConfig


class RmsNorm:
    def __init__(self, state: Floats, scale: Floats | None, config: DecoderConfig) -> None:
        self._gain = (np.mean(state * state, axis=-1, keepdims=True) + config.norm_epsilon) ** -0.5
        self._unit = state * self._gain
        self._scale = scale
        self.output: Floats = self._unit if scale is None else self._unit * scale

    def backward(self, gradient: Floats) -> Floats:
        gradient = gradient if self._scale is None else gradient * self._scale
        along: Floats = np.mean(gradient * self._unit, axis=-1, keepdims=True)
        back: Floats = (gradient - along * self._unit) * self._gain
        return back


class LayerPass:
    """One sequence through one layer's blocks, keeping what the backward pass needs."""

    def __init__(self, layer: Layer, config: DecoderConfig, stream: Floats, positions: Positions) -> None:
        self._layer = layer
        self._blocks = []
        self.inputs: dict[str, Floats] = {}  # of each matrix
        for number, block in enumerate(config.blocks, start=1):
            norm = RmsNorm(stream, layer.norms.get(block.name), config)
            written, backward = block.forward(layer, config, norm.output, positions)
            self.inputs |= dict.fromkeys(block.readers, norm.output) | {block.writer: written}
            post_norm = None
            if block.post_norm_module:
                post_norm = RmsNorm(layer.project(block.writer, written), layer.norms.get(block.post), config)
                branch = post_norm.output
                if block.post in layer.matrices:
                    self.inputs[block.post] = branch
                    branch = layer.project(block.post, branch)
                stream = stream + branch
            elif number < len(config.blocks):
                stream = stream + layer.project(block.writer, written)
            self._blocks.append((block, norm, backward, post_norm))

    def backward(self, gradient: Floats) -> tuple[Floats, dict[str, Floats]]:
        """From the gradient at the layer's output, those at its input and at each matrix's output."""
        matrices = self._layer.matrices
        at_outputs = {}
        for block, norm, backward, post_norm in reversed(self._blocks):
            at_branch = gradient
            if block.post in matrices:
                at_outputs[block.post] = at_branch
                at_branch = at_branch @ matrices[block.post]
            at_outputs[block.writer] = at_branch = post_norm.backward(at_branch) if post_norm else at_branch
            at_outputs |= backward(at_branch @ matrices[block.writer])
            at_normed = functools.reduce(np.add, (at_outputs[name] @ matrices[name] for name in block.readers))
            gradient = gradient + norm.backward(at_normed)
        return gradient, at_outputs


def softmax(scores: Floats) -> Floats:
    """Turn the scores into probabilities, in place."""
    scores -= scores.max(axis=-1, keepdims=True)
    # Values that small would be denormal, which makes every later product many times slower.
    np.exp(np.maximum(scores, -50, out=scores), out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores
