"""Carry the calibration text through the float model one layer at a time, measuring each."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay import resources
from inlay.graph.arrays import Array, Floats
from inlay.graph.encodings import Range
from inlay.graph.values import name_of, operand
from inlay.models import interface
from inlay.models.blocks.block import Positions
from inlay.models.config import DecoderConfig
from inlay.models.decoder import UNIT_SCALE, DecoderBuilder, Part
from inlay.models.predictions import Predictions, likeliest
from inlay.quantize.calibrate import RangeObserver
from inlay.quantize.gptq import Gptq

_SEQUENCES_AT_ONCE = 4
_MASKED = np.float32(-1e30)


@dataclass
class MeasuredLayer:
    nodes: list[ir.Node]
    ranges: dict[str, Range]
    products: dict[str, tuple[str, str]]  # the tensors that each matrix reads and makes
    inputs: dict[str, list[Floats]]  # the values of those that are read, if they were kept
    token_peaks: dict[str, Floats]  # each token's largest magnitude, in the tensors that were watched
    channel_peaks: dict[str, Floats]  # and each channel's

    def with_gptq(self) -> Iterator[tuple[str, Gptq]]:
        """Each matrix's name, with the statistics of its input. The input's values are let go as they are used."""
        while self.inputs:
            tensor = next(iter(self.inputs))
            gptq = Gptq.of_tokens(self.inputs.pop(tensor))
            yield from ((name, gptq) for name, (read, _) in self.products.items() if read == tensor)


def positions_of(
    config: DecoderConfig, rope_tables: Sequence[tuple[Floats, Floats]], layer: int, tokens: int
) -> Positions:
    """For a sequence that starts a context."""
    distance = np.arange(tokens)[:, None] - np.arange(tokens)
    window = config.attention_windows[layer] or tokens
    mask = np.where((distance >= 0) & (distance < window), np.float32(0), _MASKED)
    if (number := config.rope_of_layer[layer]) is None:
        return Positions(None, 0, mask)
    cos, sin = rope_tables[number]
    return Positions((cos[:tokens], sin[:tokens]), config.rotated_size(layer), mask)


class LayerwiseRun:
    def __init__(
        self,
        config: DecoderConfig,
        rope_tables: Sequence[tuple[Floats, Floats]],
        sequences: Sequence[Sequence[int]],
        *,
        norms_have_scales: bool,
    ) -> None:
        self.config = config
        self.rope_tables = rope_tables
        self.tokens = np.concatenate(sequences)
        self.lengths = [len(sequence) for sequence in sequences]
        self.stream: Floats = np.empty((0, config.hidden_size), np.float32)  # what the next layer reads
        self.predictions: Predictions | None = None  # after each token, once the head is measured
        self._norms_have_scales = norms_have_scales

    def sequences(self) -> list[Floats]:
        return np.split(self.stream, np.cumsum(self.lengths[:-1], dtype=int))

    def embed(self, table: Floats, positions: Floats | None) -> None:
        self.stream = table[self.tokens]
        if positions is not None:
            self.stream += np.concatenate([positions[:length] for length in self.lengths])

    def positions(self, layer: int, tokens: int) -> Positions:
        return positions_of(self.config, self.rope_tables, layer, tokens)

    def measure(
        self, index: int, weights: Mapping[str, Floats], *, keep_inputs: bool, watched: Sequence[str] = ()
    ) -> MeasuredLayer:
        """Run a layer, or the head after the last. Each sequence starts a context, so the cache is empty."""
        is_head = index == self.config.layers
        builder = DecoderBuilder(self.config, None, 0, "calibration", norms_have_scales=self._norms_have_scales)
        model = builder.build(Part(range(index, index + (not is_head)), has_head=is_head))
        nodes = list(model.graph)
        matmuls = [node for node in nodes if node.op_type == "MatMul" and operand(node, 1).name in weights]
        products = {name_of(operand(node, 1)): (name_of(operand(node)), name_of(node.outputs[0])) for node in matmuls}
        kept = list(dict.fromkeys(map(operand, matmuls))) if keep_inputs else []
        made = {name_of(node.outputs[0]): node.outputs[0] for node in nodes}
        for value in dict.fromkeys([*kept, *(made[name] for name in watched)]):
            if not value.is_graph_output():
                value.dtype = ir.DataType.FLOAT
                model.graph.outputs.append(value)
        wanted = [*map(name_of, kept), interface.LOGITS if is_head else interface.stream(index + 1)]

        # Short sequences keep the cores busier side by side than one at a time.
        at_once = min(resources.cores(), _SEQUENCES_AT_ONCE)
        unit_scale = {UNIT_SCALE: np.ones(self.config.hidden_size, np.float32)}
        observer = RangeObserver(model, {**weights, **unit_scale}, threads=resources.cores() // at_once)

        def observe(stream: Floats) -> tuple[dict[str, Any], dict[str, tuple[Floats, Floats]]]:
            results = observer.run(self._feeds(index, stream))
            whole: dict[str, Any] = {name: results[name][0] for name in wanted}
            if is_head:
                whole[interface.LOGITS] = likeliest(whole[interface.LOGITS])
            peaks = {}
            for name in watched:
                sizes = np.abs(results[name][0])
                peaks[name] = sizes.max(axis=1), sizes.max(axis=0)
            return whole, peaks

        with ThreadPoolExecutor(at_once) as pool:
            observed = list(pool.map(observe, self.sequences()))
        values = {name: [whole[name] for whole, _ in observed] for name in wanted}
        token_peaks = {name: np.concatenate([peaks[name][0] for _, peaks in observed]) for name in watched}
        channel_peaks = {name: np.max([peaks[name][1] for _, peaks in observed], axis=0) for name in watched}
        if is_head:
            self.predictions = Predictions(*map(np.concatenate, zip(*values.pop(interface.LOGITS), strict=True)))
        else:
            self.stream = np.concatenate(values.pop(interface.stream(index + 1)))
        return MeasuredLayer(nodes, observer.ranges, products, values, token_peaks, channel_peaks)

    def _feeds(self, index: int, stream: Floats) -> dict[str, Array]:
        config = self.config
        feeds = {interface.stream(index): stream[None]}
        if index == config.layers:
            return feeds
        at = self.positions(index, len(stream))
        for name, rows in zip((interface.COS, interface.SIN), at.rope or (), strict=False):
            feeds[interface.numbered(name, config.rope_of_layer[index] or 0)] = rows[None, None]
        mask = interface.numbered(interface.MASK, config.mask_of_layer(index))
        feeds[mask] = np.tile(at.mask, (1, 1, config.heads // config.kv_heads, 1))
        empty = np.zeros((1, config.kv_heads, 0, config.head_size), np.float32)
        return feeds | {cache.past: empty for cache in interface.cache_tensors(range(index, index + 1))}
