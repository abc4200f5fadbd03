"""The backward pass of a layer and of the head, in NumPy: how the loss moves with each of their tensors."""

from typing import NamedTuple

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.blocks.arithmetic import RmsNorm, softmax
from inlay.models.blocks.block import Backward, Block, SideInputs, Traced
from inlay.models.layer import STREAM_GAIN, Layer
from inlay.models.layer_spec import LayerSpec


class _BlockPass(NamedTuple):
    block: Block
    norm: RmsNorm | None
    backward: Backward
    post_norm: RmsNorm | None
    stream_after: Floats
    # So much of the stream before the block is in that.
    kept: float


class LayerPass:
    """One sequence through one layer's blocks, keeping what the backward pass needs."""

    def __init__(self, layer: Layer, spec: LayerSpec, stream: Floats, side: SideInputs) -> None:
        self._layer = layer
        self._passes: list[_BlockPass] = []
        # These are the results of the matrices that end a block.
        self._results: dict[str, Floats] = {}
        # These are the input of each matrix, and the stream after each block.
        self.inputs: dict[str, Floats] = {}
        self.streams: list[Floats] = []
        # `backward` puts the tensors here, by their names within a layer.
        self.tensors: dict[str, Traced] = {}
        for block in spec.blocks:
            norm = None
            normed = stream
            if block.norm_module:
                norm = RmsNorm(stream, layer.norms.get(block.name), spec.norm_epsilon)
                normed = norm.output
            for reader in block.readers:
                self.inputs[reader] = normed
            written, backward = block.forward(layer, spec, normed, side)
            branch = self._project(block.writer, written)
            post_norm = None
            if block.post_norm_module:
                post_norm = RmsNorm(branch, layer.norms.get(block.post), spec.norm_epsilon)
                branch = post_norm.output
                if block.post in layer.matrices:
                    branch = self._project(block.post, branch)
            kept = 1.0
            if spec.kept_stream(block):
                kept = layer.gains[STREAM_GAIN].item()
            stream = kept * stream + branch
            self.streams.append(stream)
            self._passes.append(_BlockPass(block, norm, backward, post_norm, stream, kept))

    def _project(self, name: str, rows: Floats) -> Floats:
        self.inputs[name] = rows
        self._results[name] = self._layer.project(name, rows)
        return self._results[name]

    def backward(self, gradient: Floats) -> tuple[Floats, dict[str, Floats]]:
        """From the gradient at the layer's output, those at its input and at each matrix's output."""
        for block_pass in reversed(self._passes):
            gradient = block_pass.kept * gradient + self._through_block(block_pass, gradient)
        at_outputs = {name: self.tensors[name].gradient for name in self._layer.matrices}
        return gradient, at_outputs

    def _through_block(self, block_pass: _BlockPass, gradient: Floats) -> Floats:
        """From the gradient at the stream after a block, what the block adds to the one at the stream before it."""
        block, norm, backward, post_norm, stream_after, _ = block_pass
        matrices = self._layer.matrices
        tensors = self.tensors
        tensors[f"after_{block.name}"] = Traced(stream_after, gradient)
        if block.post in matrices:
            tensors[block.post] = Traced(self._results[block.post], gradient)
            gradient = gradient @ matrices[block.post]
        if post_norm:
            tensors[f"{block.post}.input"] = Traced(post_norm.output, gradient)
            gradient = post_norm.backward(gradient)
        tensors[block.writer] = Traced(self._results[block.writer], gradient)
        tensors.update(backward(gradient @ matrices[block.writer]))

        first_reader, *other_readers = block.readers
        at_normed = tensors[first_reader].gradient @ matrices[first_reader]
        for reader in other_readers:
            at_normed = at_normed + tensors[reader].gradient @ matrices[reader]
        if norm is None:
            return at_normed
        tensors[f"{block.name}.input"] = Traced(norm.output, at_normed)
        return norm.backward(at_normed)


class HeadPass:
    """What follows the head's product. The loss is that of one token a row, drawn from the model's own predictions."""

    def __init__(self, uncapped: Floats, cap: float | None, random: np.random.RandomState) -> None:
        """`uncapped` is the product with its bias, [rows, vocabulary]. It is large, so it becomes the probabilities."""
        # These are the slopes of each logit by the product.
        self.slopes: Floats = np.broadcast_to(np.float32(1), uncapped.shape)
        if cap:
            bounded = np.tanh(uncapped, out=uncapped)
            self.slopes = cap * (1 - bounded * bounded)
            bounded *= cap
        self.probabilities = softmax(uncapped)

        last_token = uncapped.shape[1] - 1
        drawn = []
        for row, draw in zip(self.probabilities, random.random_sample(len(uncapped)), strict=True):
            drawn.append(min(int(np.searchsorted(row.cumsum(), draw)), last_token))
        self._drawn = np.array(drawn)

    def backward(self, tokens: range) -> Floats:
        """The gradient at these columns of the product."""
        columns = slice(tokens.start, tokens.stop)
        at_logits = self.probabilities[:, columns].copy()
        rows = np.flatnonzero((self._drawn >= tokens.start) & (self._drawn < tokens.stop))
        at_logits[rows, self._drawn[rows] - tokens.start] -= 1
        at_logits *= self.slopes[:, columns]
        return at_logits
