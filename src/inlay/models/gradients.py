"""The backward pass of a layer in NumPy: how the loss moves with each of its tensors."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.blocks.block import Positions, Traced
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
        self._results: dict[str, Floats] = {}  # of the matrices that end a block
        self.inputs: dict[str, Floats] = {}  # of each matrix
        self.streams: list[Floats] = []  # after each block
        self.tensors: dict[str, Traced] = {}  # by their names within a layer, once `backward` has run
        for block in config.blocks:
            norm = RmsNorm(stream, layer.norms.get(block.name), config)
            written, backward = block.forward(layer, config, norm.output, positions)
            self.inputs |= dict.fromkeys(block.readers, norm.output) | {block.writer: written}
            branch = self._results[block.writer] = layer.project(block.writer, written)
            post_norm = None
            if block.post_norm_module:
                post_norm = RmsNorm(branch, layer.norms.get(block.post), config)
                branch = post_norm.output
                if block.post in layer.matrices:
                    self.inputs[block.post] = branch
                    branch = self._results[block.post] = layer.project(block.post, branch)
            stream = stream + branch
            self.streams.append(stream)
            self._blocks.append((block, norm, backward, post_norm, stream))

    def backward(self, gradient: Floats) -> tuple[Floats, dict[str, Floats]]:
        """From the gradient at the layer's output, those at its input and at each matrix's output."""
        matrices = self._layer.matrices
        tensors = self.tensors
        for block, norm, backward, post_norm, stream in reversed(self._blocks):
            tensors[f"after_{block.name}"] = Traced(stream, gradient)
            at_branch = gradient
            if block.post in matrices:
                tensors[block.post] = Traced(self._results[block.post], at_branch)
                at_branch = at_branch @ matrices[block.post]
            if post_norm:
                tensors[f"{block.post}.input"] = Traced(post_norm.output, at_branch)
                at_branch = post_norm.backward(at_branch)
            tensors[block.writer] = Traced(self._results[block.writer], at_branch)
            tensors |= backward(at_branch @ matrices[block.writer])
            at_normed = functools.reduce(np.add, (tensors[name].gradient @ matrices[name] for name in block.readers))
            tensors[f"{block.name}.input"] = Traced(norm.output, at_normed)
            gradient = gradient + norm.backward(at_normed)
        return gradient, {name: tensors[name].gradient for name in matrices}


def softmax(scores: Floats) -> Floats:
    """Turn the scores into probabilities, in place."""
    scores -= scores.max(axis=-1, keepdims=True)
    # Values that small would be denormal, which makes every later product many times slower.
    np.exp(np.maximum(scores, -50, out=scores), out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores
