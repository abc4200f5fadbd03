"""The float model's backward pass in NumPy: how the loss moves with the output of each of a layer's matrices."""

from __future__ import annotations

import numpy as np

from inlay.graph.arrays import Floats
from inlay.llm.config import DecoderConfig
from inlay.llm.reference import project
from inlay.llm.weights import Layer


class Norm:
    def __init__(self, state: Floats, scale: Floats | None, config: DecoderConfig) -> None:
        self._gain = (np.mean(state * state, axis=-1, keepdims=True) + config.norm_epsilon) ** -0.5
        self._unit, self._scale = state * self._gain, scale
        self.output: Floats = self._unit if scale is None else self._unit * scale

    def backward(self, gradient: Floats) -> Floats:
        gradient = gradient if self._scale is None else gradient * self._scale
        along: Floats = np.mean(gradient * self._unit, axis=-1, keepdims=True)
        back: Floats = (gradient - along * self._unit) * self._gain
        return back


class LayerPass:
    """One sequence through one layer, as the graphs compute it: the attention scale is already in the weights."""

    def __init__(
        self, layer: Layer, config: DecoderConfig, stream: Floats, rotary: tuple[Floats, Floats], mask: Floats
    ) -> None:
        self._layer, self._config = layer, config
        self._cos, self._sin = (table[: len(stream)] for table in rotary)
        self._first = Norm(stream, layer.norms.get("attention"), config)
        heads = {name: self._split(project(layer, name, self._first.output)) for name in ("q", "k", "v")}
        self._head_norms = {name: Norm(heads[name], layer.norms[name], config) for name in heads if name in layer.norms}
        heads |= {name: norm.output for name, norm in self._head_norms.items()}
        self._q, self._k = (heads[name] * self._cos + self._swap(heads[name]) * self._sin for name in ("q", "k"))
        self._v = heads["v"]
        scores = self._q @ self._k.swapaxes(-1, -2) + mask
        self._shares = softmax(scores)
        mixed = self._merge(self._shares @ self._v)
        stream = stream + project(layer, "o", mixed)
        self._second = Norm(stream, layer.norms.get("mlp"), config)
        self._gate, self._up = (project(layer, name, self._second.output) for name in ("gate", "up"))
        self._sigmoid = 0.5 + 0.5 * np.tanh(0.5 * self._gate)
        gated = self._gate * self._sigmoid * self._up
        self.inputs = dict.fromkeys(("q", "k", "v"), self._first.output) | {"o": mixed, "down": gated}
        self.inputs |= dict.fromkeys(("gate", "up"), self._second.output)

    def backward(self, gradient: Floats) -> tuple[Floats, dict[str, Floats]]:
        """From the gradient at the layer's output, those at its input and at each matrix's output."""
        matrices, at = self._layer.matrices, {"down": gradient}
        gated = (gradient @ matrices["down"]) * self._sigmoid
        at["up"] = gated * self._gate
        at["gate"] = gated * self._up * (1 + self._gate * (1 - self._sigmoid))
        at["o"] = gradient + self._second.backward(at["gate"] @ matrices["gate"] + at["up"] @ matrices["up"])
        mixed = self._split(at["o"] @ matrices["o"])
        scores = mixed @ self._v.swapaxes(-1, -2)
        scores -= np.einsum("...k,...k->...", scores, self._shares)[..., None]
        scores *= self._shares
        turned = {"q": scores @ self._k, "k": (scores.swapaxes(-1, -2) @ self._q).sum(axis=1, keepdims=True)}
        heads = {name: each * self._cos + self._swap(each * self._sin) for name, each in turned.items()}
        heads |= {name: norm.backward(heads[name]) for name, norm in self._head_norms.items()}
        heads["v"] = (self._shares.swapaxes(-1, -2) @ mixed).sum(axis=1, keepdims=True)
        at |= {name: self._merge(each) for name, each in heads.items()}
        normed = at["q"] @ matrices["q"] + at["k"] @ matrices["k"] + at["v"] @ matrices["v"]
        return at["o"] + self._first.backward(normed), at

    def _split(self, rows: Floats) -> Floats:
        """[KV heads, heads to each, tokens, head size]"""
        heads = rows.reshape(len(rows), self._config.kv_heads, -1, self._config.head_size)
        return np.ascontiguousarray(heads.transpose(1, 2, 0, 3))

    def _merge(self, heads: Floats) -> Floats:
        return heads.transpose(2, 0, 1, 3).reshape(heads.shape[2], -1)

    def _swap(self, heads: Floats) -> Floats:
        size = self._config.rope.rotated_size
        return np.concatenate([heads[..., size // 2 : size], heads[..., : size // 2], heads[..., size:]], axis=-1)


def softmax(scores: Floats) -> Floats:
    """In place."""
    scores -= scores.max(axis=-1, keepdims=True)
    # Values that small would be denormal, which makes every later product many times slower.
    np.exp(np.maximum(scores, -50, out=scores), out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores
