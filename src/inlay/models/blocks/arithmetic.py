"""The NumPy operators that several blocks' forward and backward passes need."""

import numpy as np

from inlay.graph.arrays import Floats

_GELU_SLOPE = (2 / np.pi) ** 0.5
_GELU_CUBE = 0.044715


class RmsNorm:
    def __init__(self, rows: Floats, scale: Floats | None, epsilon: float) -> None:
        self._gain = (np.mean(rows * rows, axis=-1, keepdims=True) + epsilon) ** -0.5
        self._unit = rows * self._gain
        self._scale = scale
        self.output: Floats = self._unit
        if scale is not None:
            self.output = self._unit * scale

    def backward(self, gradient: Floats) -> Floats:
        """From the gradient at the output, the one at the input."""
        if self._scale is not None:
            gradient = gradient * self._scale
        along: Floats = np.mean(gradient * self._unit, axis=-1, keepdims=True)
        at_input: Floats = (gradient - along * self._unit) * self._gain
        return at_input


def softmax(scores: Floats) -> Floats:
    """Turn the scores into probabilities, in place."""
    scores -= scores.max(axis=-1, keepdims=True)
    # Smaller values would be denormal, which makes every later product many times slower.
    np.maximum(scores, -50, out=scores)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores


def sigmoid(x: Floats) -> Floats:
    # This form cannot overflow.
    centred: Floats = np.tanh(0.5 * x)
    return 0.5 + 0.5 * centred


def silu(x: Floats) -> tuple[Floats, Floats]:
    """The value and the derivative."""
    return _times_a_sigmoid(x, x, 1.0)


def gelu(x: Floats) -> tuple[Floats, Floats]:
    """The value and the derivative, in the tanh form."""
    inner = 2 * _GELU_SLOPE * (x + _GELU_CUBE * x * x * x)
    inner_slope = 2 * _GELU_SLOPE * (1 + 3 * _GELU_CUBE * x * x)
    return _times_a_sigmoid(x, inner, inner_slope)


def _times_a_sigmoid(x: Floats, inner: Floats, inner_slope: Floats | float) -> tuple[Floats, Floats]:
    opened = sigmoid(inner)
    return x * opened, opened * (1 + x * (1 - opened) * inner_slope)
