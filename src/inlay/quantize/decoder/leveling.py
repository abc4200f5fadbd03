"""Plan the gains that keep loud tokens from taking the bits of the others.

In most decoders a few tokens, such as the first or an early delimiter, carry values hundreds or thousands of times the
others' ("massive activations"). A tensor has one scale, so they would leave the rest only a few steps. But every reader
of the residual stream is a norm, which undoes any scale of a token. So where tokens become loud, the graph works out a
gain for each: 1 for most, and for a loud one what brings it down to a ceiling. From there on the stream is held times
that gain, and so is all that is added to it. No position is special, and only integers are needed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.models import interface
from inlay.models.blocks.block import Block
from inlay.models.config import DecoderConfig
from inlay.models.decoder import branch_tensor, stream_tensors
from inlay.models.layer import matrix_name
from inlay.quantize.encodings import HEADROOM

# A tensor is loud if its peak is this many times the median token's. That token then keeps under 9 of the 16 bits.
LOUD = 128.0
# The same, for a build that has fallen short, and for the places where leveling costs the NPU little or nothing more.
FAIRLY_LOUD = 32.0
_CEILING = 1 / 8  # of what counts as loud
_LEAST_GAIN = 2**-11  # A gain has 16 bits too, and this leaves it 32 steps.
# A peak that is only measured needs few bits, so it has room for tokens far louder than calibration saw.
_PROBE_HEADROOM = 4.0
ONES = "gain_ones"  # a row of ones, by which a gain is spread
_FROM_0_TO_1 = Encoding.uint16(0.0, 1.0)


@dataclass(frozen=True)
class Gain:
    """For each token, the `earlier` gain times the step that brings the peak of `probe` down to `ceiling`."""

    probe: str  # the stream, or an MLP's neurons
    is_of_the_stream: bool
    ceiling: float
    earlier: str | None

    @property
    def name(self) -> str:
        return f"{self.probe}.gain"

    @property
    def step(self) -> str:
        return f"{self.probe}.gain_step" if self.earlier else self.name

    def values(self, peaks: Floats, earlier: Floats) -> Floats:
        """From each token's peak in the float model, and its earlier gain."""
        step = self.ceiling / np.maximum(peaks * earlier, self.ceiling)
        return np.asarray(earlier * step, np.float32)


@dataclass(frozen=True)
class Scaling:
    """An operand that is multiplied by a gain before its node reads it."""

    node: str  # by the name of its result
    operand: int
    gain: str
    channels: int | None = None  # Where many operands of one width take the same gain, it is spread over them once.

    @property
    def name(self) -> str:
        return f"{self.node}.scaled{self.operand}"


@dataclass
class Leveling:
    gains: list[Gain] = field(default_factory=list)  # in the graph's order
    scalings: list[Scaling] = field(default_factory=list)
    held_at: dict[str, str] = field(default_factory=dict)  # the gain that each scaled tensor of the model carries
    encodings: dict[str, Encoding] = field(default_factory=dict)  # of those, of the stream, and of the added tensors
    writers: list[str] = field(default_factory=list)  # the matrices through which loud neurons enter the stream

    def read_in_place_of(self, tensor: str, *, by: str) -> str:
        """The first operand of the node that makes `by`, which is `tensor` unless a gain is applied to that."""
        scaled = Scaling(by, 0, "").name
        return scaled if scaled in self.encodings else tensor

    def described(self) -> list[str]:
        """A sentence on what the gains cost, if there are any."""
        if not self.gains:
            return []
        count = len(self.scalings)
        places = ", ".join(gain.probe for gain in self.gains)
        return [
            f"Loud tokens are scaled down at {places}, so that they take no bits from the others. That adds "
            f"{count} elementwise {'product' if count == 1 else 'products'} to a step."
        ]


def watched_tensors(config: DecoderConfig, layer: int) -> list[str]:
    """The tensors of a layer for which the plan needs each token's peak."""
    names = stream_tensors(config, layer)
    for block in config.blocks:
        names.append(branch_tensor(config, layer, block))
        if block.neurons:
            names += [f"layer{layer}.{block.neurons.name}", _scaled_factor(config, layer, block)]
            names += _writer_results(config, layer, block)
    return list(dict.fromkeys(names))


def plan_leveling(config: DecoderConfig, peaks: Mapping[str, Floats], table_peak: float, loud: float) -> Leveling:
    """`peaks` has each calibration token's largest magnitude in the first stream and in the `watched_tensors`.
    `table_peak` is the largest in the embedding of any token at all."""
    planner = _Planner(config, peaks, loud)
    planner.embedding(table_peak)
    before = interface.stream(0)
    for layer in range(config.layers):
        for block, after in zip(config.blocks, stream_tensors(config, layer), strict=True):
            planner.block(layer, block, before, after)
            before = after
    return planner.leveling


class _Planner:
    def __init__(self, config: DecoderConfig, peaks: Mapping[str, Floats], loud: float) -> None:
        self.leveling = Leveling()
        self._config = config
        self._peaks = peaks
        self._loud = loud
        self._carried: str | None = None  # the gain that the stream has so far
        self._values: dict[str | None, Floats] = {None: np.ones_like(peaks[interface.stream(0)])}
        self._embedding_peak = 0.0

    def embedding(self, table_peak: float) -> None:
        """The host levels the embeddings in float, so none of its steps needs an encoding."""
        name = interface.stream(0)
        median = float(np.median(self._peaks[name]))
        self._embedding_peak = table_peak
        if table_peak > FAIRLY_LOUD * median > 0:
            self._embedding_peak = max(_CEILING * LOUD * median, _LEAST_GAIN * table_peak)
            self._carried = self._add(Gain(name, True, self._embedding_peak, None))
            self._hold(name, self._carried, least_peak=self._embedding_peak)

    def block(self, layer: int, block: Block, before: str, after: str) -> None:
        is_scaled = False
        if block.neurons:
            neurons = f"layer{layer}.{block.neurons.name}"
            if block.post_norm_module:
                # The norm after the block undoes this gain, so the stream does not have to carry it.
                if self._is_loud(neurons, None, self._loud):
                    self._scale_neurons(layer, block, self._measure(neurons, None, is_stream=False).name)
            elif self._is_loud(neurons, self._carried, self._loud):
                gain = self._measure(neurons, self._carried, is_stream=False)
                self._carried = gain.name
                self.leveling.writers.append(matrix_name(layer, block.writer))
                self._scale(Scaling(after, 0, gain.step), before, gain.name, least_peak=self._embedding_peak)
                self._scale_neurons(layer, block, gain.name)
                is_scaled = True
            elif self._carried and self._is_loud(neurons, None, FAIRLY_LOUD):
                self._scale_neurons(layer, block, self._carried)
                is_scaled = True
        if self._carried and not is_scaled:
            scaling = Scaling(after, 1, self._carried, self._config.hidden_size)
            self._scale(scaling, branch_tensor(self._config, layer, block), self._carried)
            self.leveling.encodings[ONES] = _FROM_0_TO_1
        if self._is_loud(after, self._carried, self._loud):
            self._carried = self._measure(after, self._carried, is_stream=True).name
        # A token that calibration never saw brings its embedding into every layer.
        self._hold(after, self._carried, least_peak=self._embedding_peak)

    def _held_peaks(self, tensor: str, gain: str | None) -> Floats:
        return self._peaks[tensor] * self._values[gain]

    def _is_loud(self, tensor: str, gain: str | None, times_the_median: float) -> bool:
        peaks = self._held_peaks(tensor, gain)
        return float(peaks.max()) > times_the_median * float(np.median(peaks)) > 0

    def _add(self, gain: Gain) -> str:
        self.leveling.gains.append(gain)
        self.leveling.encodings[gain.name] = _FROM_0_TO_1
        self.leveling.encodings[gain.step] = _FROM_0_TO_1
        self._values[gain.name] = gain.values(self._peaks[gain.probe], self._values[gain.earlier])
        return gain.name

    def _measure(self, probe: str, earlier: str | None, *, is_stream: bool) -> Gain:
        """Add a gain, with the encodings of the steps that work it out."""
        peaks = self._held_peaks(probe, earlier)
        loudest = float(peaks.max())
        ceiling = max(_CEILING * self._loud * float(np.median(peaks)), _LEAST_GAIN * loudest)
        gain = Gain(probe, is_stream, ceiling, earlier)
        self._add(gain)

        # The stream has the earlier gain in it already. The neurons do not, so their peak is multiplied by it.
        unscaled = HEADROOM * loudest if is_stream else _PROBE_HEADROOM * float(self._peaks[probe].max())
        encodings = self.leveling.encodings
        encodings[f"{probe}.unscaled"] = Encoding.centred_uint16(unscaled)
        encodings[f"{probe}.sizes"] = encodings[f"{probe}.peak"] = Encoding.uint16(0.0, unscaled)
        compared = encodings[f"{probe}.peak"]
        if earlier and not is_stream:
            compared = encodings[f"{probe}.scaled_peak"] = Encoding.uint16(0.0, _PROBE_HEADROOM * loudest)
        encodings[f"{probe}.ceiling"] = encodings[f"{probe}.divisor"] = compared
        return gain

    def _scale_neurons(self, layer: int, block: Block, gain: str) -> None:
        """Apply the gain before the neurons are rounded, and so before the writer."""
        assert block.neurons
        node = f"layer{layer}.{block.neurons.scaled_in}"
        self._scale(Scaling(node, block.neurons.operand, gain), _scaled_factor(self._config, layer, block), gain)
        results = _writer_results(self._config, layer, block)
        for name in dict.fromkeys((node, *results)):
            self._hold(name, gain)
        if block.writer in self._config.biased:
            scaling = Scaling(results[-1], 1, gain)
            self.leveling.scalings.append(scaling)
            # The bias is the difference of the two results.
            largest = sum(self._held_peaks(name, gain).max() for name in results)
            self.leveling.encodings[scaling.name] = Encoding.centred_uint16(HEADROOM * float(largest))

    def _scale(self, scaling: Scaling, operand: str, total_gain: str, least_peak: float = 0.0) -> None:
        self.leveling.scalings.append(scaling)
        peak = max(float(self._held_peaks(operand, total_gain).max()), least_peak)
        self.leveling.encodings[scaling.name] = Encoding.centred_uint16(HEADROOM * peak)

    def _hold(self, tensor: str, gain: str | None, least_peak: float = 0.0) -> None:
        """The encoding is centred, as a norm may read the tensor's negative too."""
        peak = max(float(self._held_peaks(tensor, gain).max()), least_peak)
        self.leveling.encodings[tensor] = Encoding.centred_uint16(HEADROOM * peak)
        if gain:
            self.leveling.held_at[tensor] = gain


def _scaled_factor(config: DecoderConfig, layer: int, block: Block) -> str:
    assert block.neurons
    factor = block.neurons.factor
    return f"layer{layer}.{factor}.biased" if factor in config.biased else f"layer{layer}.{factor}"


def _writer_results(config: DecoderConfig, layer: int, block: Block) -> list[str]:
    product = f"layer{layer}.{block.writer}"
    return [product, f"{product}.biased"] if block.writer in config.biased else [product]
