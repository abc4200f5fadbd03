"""A block with recurrent state, and a family that has it in some layers and attention in the others.

    heard[t] = the last three tokens' sounds, weighted channel by channel
    echo[t] = echo[t - 1] + rate[t] * (heard[t] - echo[t - 1])

So it has both kinds of state of a fixed size: a window of sounds, and the echo. To plug it in, put `FAMILY` in
`FAMILIES`, and `reference` in `REFERENCE_BLOCKS` under the block's name.
"""

from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel, PositiveInt

from inlay.models.blocks.block import Block, Parameter, Traced
from inlay.models.blocks.mlp import GatedMlp
from inlay.models.families import Family

TAPS = 3
FASTEST_RATE = 0.5


class _Settings(BaseModel):
    echo_size: PositiveInt


@dataclass(frozen=True, kw_only=True)
class Echo(Block):
    name = "echo"
    readers = ("sound", "rate")
    writer = "out"

    norm_module: str = "input_layernorm"
    size: int = 32

    def configured(self, config_json):
        return replace(self, size=_Settings.model_validate(config_json).echo_size)

    def modules(self):
        return {"echo.sound_proj": ("sound",), "echo.rate_proj": ("rate",), "echo.out_proj": ("out",)}

    def projection_shapes(self, settings):
        hidden = settings.hidden_size
        return {"sound": (self.size, hidden), "rate": (self.size, hidden), "out": (hidden, self.size)}

    def parameters(self, settings):
        return {"echo.kernel": Parameter("kernel", (TAPS, self.size))}

    def states(self, settings, storage):
        return (
            storage.state("window", "sounds", settings.index, (1, TAPS - 1, self.size)),
            storage.state("recurrent", "echo", settings.index, (1, 1, self.size)),
        )

    def fold(self, layer, settings):
        for number, tap in enumerate(layer.parameters.pop("kernel")):
            layer.parameters[f"tap{number}"] = tap

    def graph(self, builder, normed):
        window, state = builder.states
        heard = self._convolution(builder, window, builder.project("sound", normed))
        opened = builder.op("Sigmoid", "opened", builder.project("rate", normed))
        fastest = builder.graph.constant("fastest_rate", np.array([FASTEST_RATE], np.float32))
        rates = builder.op("Mul", "rates", opened, fastest)
        echo = builder.state_input(state)
        if builder.tokens == 1:
            echo = _step(builder, "", echo, heard, rates)
            builder.state_output(state, echo)
            return builder.project("out", echo)

        # At a rate of zero, the padding leaves the echo as it is.
        rates = builder.op("Mul", "real_rates", rates, builder.real_tokens())
        echoes = []
        for token, row in enumerate(zip(_rows(builder, heard), _rows(builder, rates), strict=True)):
            echo = _step(builder, f"#{token}", echo, *row)
            echoes.append(echo)
        builder.state_output(state, echo)
        return builder.project("out", builder.op("Concat", "echo", *echoes, axis=1))

    def _convolution(self, builder, window, sounds):
        ints = builder.graph.ints
        joined = builder.op(
            "Concat", "sounds", builder.state_input(window), builder.state_output(window, sounds), axis=1
        )
        terms = []
        for tap in range(TAPS):
            delayed = builder.op("Slice", f"sounds#{tap}", joined, ints(tap), ints(tap + builder.tokens), ints(1))
            terms.append(builder.op("Mul", f"term{tap}", delayed, builder.parameter(f"tap{tap}", [self.size])))
        earlier = builder.op("Add", "earlier", terms[0], terms[1])
        return builder.op("Add", "heard", earlier, terms[2])

    def forward(self, layer, settings, normed, side):
        tokens = len(normed)
        taps = [layer.parameters[f"tap{tap}"] for tap in range(TAPS)]
        sound = layer.project("sound", normed)
        rate = layer.project("rate", normed)
        sounds = np.pad(sound, ((TAPS - 1, 0), (0, 0)))
        heard = sum(sounds[tap : tap + tokens] * taps[tap] for tap in range(TAPS))
        opened = 0.5 + 0.5 * np.tanh(0.5 * rate)
        rates = FASTEST_RATE * opened
        echoes = np.zeros((tokens + 1, self.size), sound.dtype)
        for token in range(tokens):
            echoes[token + 1] = echoes[token] + rates[token] * (heard[token] - echoes[token])

        def backward(gradient):
            at_echo = gradient.copy()
            for token in reversed(range(tokens - 1)):
                at_echo[token] += (1 - rates[token + 1]) * at_echo[token + 1]
            at_heard = np.pad(at_echo * rates, ((0, TAPS - 1), (0, 0)))
            at_sound = sum(at_heard[delay : delay + tokens] * taps[-1 - delay] for delay in range(TAPS))
            at_rate = at_echo * (heard - echoes[:-1]) * rates * (1 - opened)
            return {
                "sound": Traced(sound, at_sound),
                "rate": Traced(rate, at_rate),
                "echo": Traced(echoes[1:], at_echo),
            }

        return echoes[1:], backward


def _rows(builder, value):
    names = [f"{value.name}#{token}" for token in range(builder.tokens)]
    return builder.graph.multi_op("Split", names, value, axis=1, num_outputs=builder.tokens)


def _step(builder, suffix, echo, heard, rate):
    gap = builder.op("Sub", f"gap{suffix}", heard, echo)
    change = builder.op("Mul", f"change{suffix}", gap, rate)
    return builder.op("Add", f"echo{suffix}", echo, change)


def reference(layer, normed):
    """The same in closed form: each token's sound, times all that has faded since."""
    kernel = layer.weights.parameters["kernel"]
    sound = layer.linear("sound", normed)
    heard = np.empty_like(sound)
    for channel in range(sound.shape[1]):
        heard[:, channel] = np.convolve(sound[:, channel], kernel[::-1, channel])[: len(sound)]
    rates = FASTEST_RATE / (1 + np.exp(-layer.linear("rate", normed).astype(np.float64)))
    faded = np.cumprod(1 - rates, axis=0)
    echoes = faded * np.cumsum(rates * heard / faded, axis=0)
    return layer.linear("out", echoes.astype(sound.dtype))


FAMILY = Family(
    "echoing",
    "EchoingForCausalLM",
    other_layer_types={"echo": (Echo(), GatedMlp())},
    biased=("rate",),
    settings=("layer_types", "echo_size"),
)
