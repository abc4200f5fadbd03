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
from inlay.models.blocks.block import Block, Unnormed
from inlay.models.config import DecoderConfig
from inlay.models.layer import matrix_name
from inlay.models.layer_spec import LayerSpec
from inlay.quantize.encodings import HEADROOM

# A tensor is loud if its peak is this many times the median token's. That token then keeps under 9 of the 16 bits.
LOUD = 128.0
# This is the limit for a build that has fallen short, and wherever leveling costs the NPU little or nothing more.
FAIRLY_LOUD = 32.0
# A loud token is brought down to this share of what counts as loud.
_CEILING = 1 / 8
# A gain has 16 bits too, and this leaves it 32 steps.
_LEAST_GAIN = 2**-11
# A peak that is only measured needs few bits, so it has room for tokens far louder than calibration saw.
_PROBE_HEADROOM = 4.0
# This names a row of ones, by which a gain is spread.
ONES = "gain_ones"
_FROM_0_TO_1 = Encoding.uint16(0.0, 1.0)


@dataclass(frozen=True)
class Gain:
    """For each token, the `earlier` gain times the step that brings the peak of `probe` down to `ceiling`."""

    # The probe is the stream, or a block's neurons.
    probe: str
    is_of_the_stream: bool
    ceiling: float
    earlier: str | None

    @property
    def name(self) -> str:
        return f"{self.probe}.gain"

    @property
    def step(self) -> str:
        if self.earlier:
            return f"{self.probe}.gain_step"
        return self.name

    def values(self, peaks: Floats, earlier: Floats) -> Floats:
        """Each token's gain, from its peak in the float model and its earlier gain."""
        step = self.ceiling / np.maximum(peaks * earlier, self.ceiling)
        return np.asarray(earlier * step, np.float32)


@dataclass(frozen=True)
class Scaling:
    """An operand that is multiplied by a gain before its node reads it."""

    # A node goes by the name of its result.
    node: str
    operand: int
    gain: str
    # Where many operands of one width take the same gain, it is spread over them once.
    channels: int | None = None
    # If this is set, the operand is divided by the gain instead.
    divides: bool = False

    @property
    def name(self) -> str:
        """The result's. If the plan has no encoding for it, it keeps the operand's."""
        return f"{self.node}.scaled{self.operand}"


@dataclass
class Leveling:
    # The gains are in the graph's order.
    gains: list[Gain] = field(default_factory=list)
    scalings: list[Scaling] = field(default_factory=list)
    # This has the gain that each scaled tensor of the model carries.
    held_at: dict[str, str] = field(default_factory=dict)
    # These are the encodings of those tensors, of the stream, and of the added tensors.
    encodings: dict[str, Encoding] = field(default_factory=dict)
    # Loud neurons enter the stream through these matrices.
    writers: list[str] = field(default_factory=list)

    def read_in_place_of(self, tensor: str, *, by: str) -> str:
        """The first operand of the node that makes `by`, which is `tensor` unless a gain is applied to that."""
        scaled = Scaling(by, 0, "").name
        if scaled in self.encodings:
            return scaled
        return tensor

    def described(self) -> list[str]:
        """A sentence on what the gains cost, if there are any."""
        if not self.gains:
            return []
        count = len(self.scalings)
        products = "product" if count == 1 else "products"
        places = ", ".join(gain.probe for gain in self.gains)
        return [
            f"Loud tokens are scaled down at {places}, so that they take no bits from the others. That adds "
            f"{count} elementwise {products} to a step."
        ]


def watched_tensors(spec: LayerSpec) -> list[str]:
    """The tensors of a layer for which the plan needs each token's peak."""
    names = spec.stream_tensors()
    for block in spec.blocks:
        names.append(spec.branch_tensor(block))
        if block.neurons:
            names += [spec.tensor(block.neurons.name), spec.result(block.neurons.factor)]
            names += _writer_results(spec, block)
        if block.unnormed:
            names += [spec.tensor(name) for name in block.unnormed.proportional]
        if kept := spec.kept_stream(block):
            names.append(kept)
    return list(dict.fromkeys(names))


def plan_leveling(config: DecoderConfig, peaks: Mapping[str, Floats], table_peak: float, loud: float) -> Leveling:
    """`peaks` has each calibration token's largest magnitude in the first stream and in the `watched_tensors`.
    `table_peak` is the largest in the embedding of any token at all."""
    planner = _Planner(peaks, loud)
    planner.embedding(table_peak)
    before = interface.stream(0)
    for spec in config.specs:
        for block, after in zip(spec.blocks, spec.stream_tensors(), strict=True):
            planner.block(spec, block, before, after)
            before = after
    return planner.leveling


class _Planner:
    def __init__(self, peaks: Mapping[str, Floats], loud: float) -> None:
        self.leveling = Leveling()
        self._peaks = peaks
        self._loud = loud
        # This is the gain that the stream has so far.
        self._carried: str | None = None
        self._values: dict[str | None, Floats] = {None: np.ones_like(peaks[interface.stream(0)])}
        self._embedding_peak = 0.0

    def embedding(self, table_peak: float) -> None:
        """The host levels the embeddings in float, so none of its steps needs an encoding."""
        name = interface.stream(0)
        median = float(np.median(self._peaks[name]))
        self._embedding_peak = table_peak
        if median > 0 and table_peak > FAIRLY_LOUD * median:
            self._embedding_peak = max(_CEILING * LOUD * median, _LEAST_GAIN * table_peak)
            self._carried = self._add(Gain(name, True, self._embedding_peak, None))
            self._hold(name, self._carried, least_peak=self._embedding_peak)

    def block(self, spec: LayerSpec, block: Block, before: str, after: str) -> None:
        """Plan a block, which lies between these two tensors of the stream."""
        if kept := spec.kept_stream(block):
            self._hold(kept, self._carried, least_peak=self._embedding_peak)
            before = kept
        if self._carried and block.unnormed:
            self._follow_the_gain(spec, block.unnormed, self._carried)
        carries_the_gain = self._level_neurons(spec, block, before, after)
        if self._carried and not carries_the_gain:
            scaling = Scaling(after, 1, self._carried, spec.hidden_size)
            self._scale(scaling, spec.branch_tensor(block), self._carried)
            self.leveling.encodings[ONES] = _FROM_0_TO_1
        if self._is_loud(after, self._carried, self._loud):
            self._carried = self._measure(after, self._carried, is_stream=True).name
        # A token that calibration never saw brings its embedding into every layer.
        self._hold(after, self._carried, least_peak=self._embedding_peak)

    def _follow_the_gain(self, spec: LayerSpec, unnormed: Unnormed, gain: str) -> None:
        """Let a block with no input norm compute the gain times what it would. The norm after it undoes that."""
        for name in unnormed.proportional:
            self._hold(spec.tensor(name), gain)
        self.leveling.scalings.append(Scaling(spec.tensor(unnormed.bend), 0, gain, divides=True))
        self.leveling.scalings.append(Scaling(spec.tensor(unnormed.sum), 1, gain))

    def _level_neurons(self, spec: LayerSpec, block: Block, before: str, after: str) -> bool:
        """Scale the block's neurons if they are loud. Returns whether its result then carries the stream's gain."""
        if block.neurons is None:
            return False
        neurons = spec.tensor(block.neurons.name)
        if block.post_norm_module:
            # The norm after the block undoes this gain, so the stream does not have to carry it.
            if self._is_loud(neurons, None, self._loud):
                gain = self._measure(neurons, None, is_stream=False)
                self._scale_neurons(spec, block, gain.name)
            return False
        if self._is_loud(neurons, self._carried, self._loud):
            gain = self._measure(neurons, self._carried, is_stream=False)
            self._carried = gain.name
            self.leveling.writers.append(matrix_name(spec.index, block.writer))
            self._scale(Scaling(after, 0, gain.step), before, gain.name, least_peak=self._embedding_peak)
            self._scale_neurons(spec, block, gain.name)
            return True
        if self._carried and self._is_loud(neurons, None, FAIRLY_LOUD):
            self._scale_neurons(spec, block, self._carried)
            return True
        return False

    def _held_peaks(self, tensor: str, gain: str | None) -> Floats:
        return self._peaks[tensor] * self._values[gain]

    def _is_loud(self, tensor: str, gain: str | None, times_the_median: float) -> bool:
        peaks = self._held_peaks(tensor, gain)
        median = float(np.median(peaks))
        return median > 0 and float(peaks.max()) > times_the_median * median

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
        if is_stream:
            unscaled_peak = HEADROOM * loudest
        else:
            unscaled_peak = _PROBE_HEADROOM * float(self._peaks[probe].max())
        encodings = self.leveling.encodings
        encodings[f"{probe}.unscaled"] = Encoding.centred_uint16(unscaled_peak)
        of_the_peak = Encoding.uint16(0.0, unscaled_peak)
        encodings[f"{probe}.sizes"] = of_the_peak
        encodings[f"{probe}.peak"] = of_the_peak
        if earlier and not is_stream:
            of_the_peak = Encoding.uint16(0.0, _PROBE_HEADROOM * loudest)
            encodings[f"{probe}.scaled_peak"] = of_the_peak
        encodings[f"{probe}.ceiling"] = of_the_peak
        encodings[f"{probe}.divisor"] = of_the_peak
        return gain

    def _scale_neurons(self, spec: LayerSpec, block: Block, gain: str) -> None:
        """Apply the gain before the neurons are rounded, and so before the writer."""
        assert block.neurons
        node = spec.tensor(block.neurons.scaled_in)
        self._scale(Scaling(node, block.neurons.operand, gain), spec.result(block.neurons.factor), gain)
        results = _writer_results(spec, block)
        for name in (node, *results):
            self._hold(name, gain)
        if block.writer in spec.biased:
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


def _writer_results(spec: LayerSpec, block: Block) -> list[str]:
    """The writer's product, and then its sum with a bias if it has one."""
    results = [spec.tensor(block.writer)]
    if block.writer in spec.biased:
        results.append(spec.result(block.writer))
    return results
