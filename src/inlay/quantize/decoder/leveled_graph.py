"""Write the gains of a `Leveling` into one of a decoder's float graphs."""

import numpy as np
import onnx_ir as ir

from inlay.graph.builder import GraphBuilder
from inlay.graph.values import name_of, operand, operands
from inlay.quantize.decoder.leveling import ONES, Gain, Leveling


def apply_leveling(graph: ir.Graph, leveling: Leveling) -> None:
    """Change the graph in place. It gains an input for a gain that an earlier graph made, and an output for one that a
    later graph reads."""
    writer = _Writer(graph)
    gains = [gain for gain in leveling.gains if gain.probe in writer.made]
    scalings = [scaling for scaling in leveling.scalings if scaling.node in writer.made]
    if not gains and not scalings:
        return
    scaled_nodes = {scaling.node for scaling in scalings}
    for gain in gains:
        if gain.is_of_the_stream:
            writer.level_the_stream(gain)
        else:
            writer.measure_neurons(gain, will_be_scaled=gain.probe in scaled_nodes)
    for scaling in scalings:
        node = writer.made[scaling.node]
        if scaling.channels:
            factor = writer.spread(scaling.gain, scaling.channels)
        else:
            factor = writer.gain(scaling.gain)
        unscaled = operand(node, scaling.operand)
        name = scaling.name
        if name not in leveling.encodings:
            name = f"{unscaled.name}#scaled"
        scaled = writer.builder.op("Div" if scaling.divides else "Mul", name, unscaled, factor)
        node.replace_input_with(scaling.operand, scaled)

    read_later = set()
    for scaling in leveling.scalings:
        if scaling not in scalings:
            read_later.add(scaling.gain)
    for gain in leveling.gains:
        if gain.earlier and gain not in gains:
            read_later.add(gain.earlier)
    for gain in gains:
        if gain.name in read_later:
            writer.builder.output(writer.gain(gain.name), writer.gain_shape)
    graph.sort()


class _Writer:
    def __init__(self, graph: ir.Graph) -> None:
        self.builder = GraphBuilder(graph)
        self.made = {name_of(node.outputs[0]): node for node in graph}
        self._gains: dict[str, ir.Value] = {}

    @property
    def gain_shape(self) -> list[int | str]:
        """A graph's first input is [1, tokens, ...]: the stream, or on the host the ids."""
        shape = self.builder.graph.inputs[0].shape
        assert shape is not None
        tokens = shape[1]
        if isinstance(tokens, int):
            return [1, tokens, 1]
        return [1, str(tokens), 1]

    def gain(self, name: str) -> ir.Value:
        if name not in self._gains:
            self._gains[name] = self.builder.input(name, self.gain_shape)
        return self._gains[name]

    def spread(self, name: str, channels: int) -> ir.Value:
        """The gain, repeated for each channel. An NPU takes four times as long over a product that broadcasts along
        the channels, and its compiler turns a Tile back into such a broadcast."""
        if self.gain_shape[1] == 1:
            return self.gain(name)
        spread = f"{name}#spread"
        if spread not in self._gains:
            ones = self.builder.constant(ONES, np.ones((1, 1, channels), np.float32))
            self._gains[spread] = self.builder.op("Mul", spread, self.gain(name), ones)
        return self._gains[spread]

    def level_the_stream(self, gain: Gain) -> None:
        """Let all that read the stream from here on read it times the gain's step."""
        graph = self.builder.graph
        unscaled = self.made[gain.probe].outputs[0]
        readers = list(unscaled.uses())
        unscaled.name = f"{gain.probe}.unscaled"
        step = self._work_out(gain, self._peak(gain, unscaled))
        leveled = self.builder.op("Mul", gain.probe, unscaled, step)
        for reader, index in readers:
            reader.replace_input_with(index, leveled)
        if unscaled.is_graph_output():
            leveled.type = unscaled.type
            leveled.shape = unscaled.shape
            graph.outputs[graph.outputs.index(unscaled)] = leveled

    def measure_neurons(self, gain: Gain, *, will_be_scaled: bool) -> None:
        """Where the gain goes into the neurons' own node, a copy of that node, rounded coarsely, is measured."""
        node = self.made[gain.probe]
        unscaled = node.outputs[0]
        if will_be_scaled:
            unscaled = self.builder.op(node.op_type, f"{gain.probe}.unscaled", *operands(node))
        peak = self._peak(gain, unscaled)
        if gain.earlier:
            peak = self.builder.op("Mul", f"{gain.probe}.scaled_peak", peak, self.gain(gain.earlier))
        self._work_out(gain, peak)

    def _peak(self, gain: Gain, tensor: ir.Value) -> ir.Value:
        sizes = self.builder.op("Abs", f"{gain.probe}.sizes", tensor)
        return self.builder.op("ReduceMax", f"{gain.probe}.peak", sizes, self.builder.ints(2), keepdims=1)

    def _work_out(self, gain: Gain, peak: ir.Value) -> ir.Value:
        """Add the gain, and return its step. The step is never inverted, so a chip's division need not be exact."""
        builder = self.builder
        ceiling = builder.constant(f"{gain.probe}.ceiling", np.array([gain.ceiling], np.float32))
        divisor = builder.op("Max", f"{gain.probe}.divisor", peak, ceiling)
        step = builder.op("Div", gain.step, ceiling, divisor)
        self._gains[gain.step] = step
        if gain.earlier:
            self._gains[gain.name] = builder.op("Mul", gain.name, self.gain(gain.earlier), step)
        return step
