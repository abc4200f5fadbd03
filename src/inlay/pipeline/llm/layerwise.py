"""Carry the calibration text through the float model one layer at a time, measuring each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay import resources
from inlay.graph.arrays import Array, Floats
from inlay.graph.values import name_of, operand
from inlay.llm import decoder, interface
from inlay.quantize.calibrate import Range, RangeObserver
from inlay.quantize.compensated import Compensation

SEQUENCES_AT_ONCE = 4
_CLOSED = np.float32(-1e30)


@dataclass
class Measured:
    graph: ir.Graph
    ranges: dict[str, Range]
    matrices_by_input: dict[str, list[str]]
    _inputs: dict[str, list[Floats]]

    def compensation(self, tensor: str) -> Compensation:
        """For the matrices that read `tensor`. It can be asked for once, as the tensor's values are then let go."""
        return Compensation(self._inputs.pop(tensor))


class LayerwiseRun:
    def __init__(
        self, form: decoder.DecoderForm, rotary: tuple[Floats, Floats], sequences: Sequence[Sequence[int]]
    ) -> None:
        self._form, self._config, self.rotary = form, form.config, rotary
        self._window = form.config.attention_window(len(rotary[0]))
        self.tokens = np.concatenate(sequences)
        self.lengths = [len(sequence) for sequence in sequences]
        self.stream: Floats = np.empty((0, form.config.hidden_size), np.float32)  # what the next layer reads

    def sequences(self) -> list[Floats]:
        return np.split(self.stream, np.cumsum(self.lengths[:-1], dtype=int))

    def mask(self, tokens: int) -> Floats:
        distance = np.arange(tokens)[:, None] - np.arange(tokens)
        return np.where((distance >= 0) & (distance < self._window), np.float32(0), _CLOSED)

    def run(self, index: int, weights: Mapping[str, Floats], *, keep_inputs: bool) -> Measured:
        """Run a layer, or the head after the last."""
        model, readers = self._graph(index), dict[str, list[str]]()
        for node in model.graph:
            if node.op_type == "MatMul" and (weight := name_of(operand(node, 1))) in weights:
                readers.setdefault(name_of(operand(node)), []).append(weight)
                if keep_inputs and not operand(node).is_graph_output():
                    operand(node).dtype = ir.DataType.FLOAT
                    model.graph.outputs.append(operand(node))
        is_head = index == self._config.layers
        wanted = [*(readers if keep_inputs else ()), *([] if is_head else [interface.stream(index + 1)])]
        # Short sequences keep the cores busier side by side than one at a time.
        at_once = min(resources.cores(), SEQUENCES_AT_ONCE)
        named = {**weights, **decoder.shared_weights(self._form)}
        observer = RangeObserver(model, named, threads=resources.cores() // at_once)

        def observe(stream: Floats) -> list[Floats]:
            results = observer.run(self._feeds(index, stream))
            return [results[name][0] for name in wanted]

        with ThreadPoolExecutor(at_once) as pool:
            kept = dict(zip(wanted, map(list, zip(*pool.map(observe, self.sequences()), strict=True)), strict=True))
        if not is_head:
            self.stream = np.concatenate(kept.pop(interface.stream(index + 1)))
        return Measured(self._graph(index).graph, observer.ranges, readers, kept)

    def _graph(self, index: int) -> ir.Model:
        """Each sequence starts a context, so the cache is empty."""
        is_head = index == self._config.layers
        part = decoder.Part(range(index, index + (not is_head)), has_head=is_head)
        return decoder.Decoder(self._form, tokens=None, context_length=0, name="calibration").build(part)

    def _feeds(self, index: int, stream: Floats) -> dict[str, Array]:
        config, tokens = self._config, len(stream)
        empty = np.zeros((1, config.kv_heads, 0, config.head_size), np.float32)
        return {
            interface.stream(index): stream[None],
            interface.COS: self.rotary[0][None, None, :tokens],
            interface.SIN: self.rotary[1][None, None, :tokens],
            interface.MASK: np.tile(self.mask(tokens), (1, 1, config.heads // config.kv_heads, 1)),
            **{cache.past: empty for cache in interface.cache_tensors(range(index, index + 1))},
        }
