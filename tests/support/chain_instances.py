"""Chains of three and four operators, at the sizes of real networks. The compiler fuses such chains, and has faults
there that no single operator shows."""

import numpy as np

from tests.support.instances import Sketch

CHANNELS = (16, 24, 32, 48, 64, 96, 128)
MAPS = ((7, 7), (8, 8), (10, 10), (12, 20), (13, 13), (14, 14), (16, 16), (19, 19), (20, 20), (28, 28), (40, 40))
TOKENS = (32, 50, 77, 128, 197)
WIDTHS = (64, 192, 384)


def _conv(s, x, kernel=None, depthwise=False):
    channels = x.shape[1]
    kernel = kernel or s.pick(1, 3)
    outputs, inputs = (channels, 1) if depthwise else (s.pick(*CHANNELS), channels)
    weight = s.weight(outputs, inputs, kernel, kernel, spread=1.4 / np.sqrt(inputs * kernel**2))
    options = {"pads": [kernel // 2] * 4, "strides": [s.pick(1, 1, 1, 2)] * 2, "group": channels // inputs}
    return s.op("Conv", x, weight, s.weight(outputs, spread=0.1), **options)


def _linear(s, x):
    return s.op("MatMul", x, s.weight(x.shape[-1], s.pick(*WIDTHS), spread=x.shape[-1] ** -0.5))


_ANYWHERE = (
    lambda s, x: s.op("Mul", x, s.op("Sigmoid", x)),
    lambda s, x: s.op("Mul", x, s.op("HardSigmoid", x)),
    lambda s, x: s.op(s.pick("Relu", "Gelu", "HardSwish", "LeakyRelu", "Tanh"), x),
    lambda s, x: s.op("Clip", x, 0.0, 6.0),
    lambda s, x: s.op("Add", x, s.input(x.shape)),
)
_ON_MAPS = (
    _conv,
    lambda s, x: _conv(s, x, s.pick(3, 5), depthwise=True),
    lambda s, x: s.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[s.pick(1, 2)] * 2),
    lambda s, x: s.op("Mul", x, s.op("GlobalAveragePool", x)),
    lambda s, x: s.op("Resize", x, None, [1.0, 1.0, 2.0, 2.0], mode=s.pick("nearest", "linear")),
    lambda s, x: s.op("Concat", x, s.input(x.shape), axis=1),
)
_ON_TOKENS = (
    _linear,
    lambda s, x: s.op("LayerNormalization", x, s.weight(x.shape[-1], mean=1, spread=0.1), s.weight(x.shape[-1])),
    lambda s, x: s.op("Softmax", x),
    lambda s, x: s.op("Add", x, s.weight(x.shape[-1])),
)


def chain(seed):
    """A sketch and its output: a layer, and two or three operators after it."""
    while True:
        s = Sketch(seed)
        is_map = s.pick(True, True, False)
        if is_map:
            y = _conv(s, s.input([1, s.pick(*CHANNELS), *s.pick(*MAPS)]))
        else:
            y = _linear(s, s.input([1, s.pick(*TOKENS), s.pick(*WIDTHS)]))
        length = s.pick(3, 4)
        while len(s.graph) < length:
            y = s.pick(*_ANYWHERE, *(_ON_MAPS if is_map else _ON_TOKENS))(s, y)
        if len(s.graph) <= 4:
            return s, y
        seed = int(s.rng.integers(2**32))
