"""W8A16 with an 8-bit cache. Each layer is conditioned, calibrated and rounded, and then leaves memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.graph.arrays import Array, Floats
from inlay.graph.store import WeightStore
from inlay.llm import conditioning, cpu_stages, decoder, interface
from inlay.llm.rotation import Rotation
from inlay.llm.weights import DecoderWeights
from inlay.quantize.calibrate import Range, RangeObserver
from inlay.quantize.encodings import Encoding, choose_encodings, with_headroom
from inlay.quantize.weights import round_per_channel, store_weight

# exp(-20) is far below one step of a 16-bit probability, even summed over a long context.
_MASK_MARGIN = 20.0
_CLOSED_IN_CALIBRATION = np.float32(-1e30)


@dataclass(frozen=True)
class Quantized:
    encodings: dict[str, Encoding]
    mask_value: float


def quantize_llm(
    weights: DecoderWeights,
    sequences: Sequence[Sequence[int]],
    context_length: int,
    store: WeightStore,
    host_store: WeightStore,
) -> Quantized:
    """Fill `store` with the decoder's weights and `host_store` with the tables that the CPU looks up."""
    config = weights.config
    with progress.step("calibrate and quantize", config.layers + 2) as advance:
        quantizer = _Quantizer(weights, sequences, context_length, store, host_store)
        advance(1)
        for index in range(config.layers):
            quantizer.add_layer(index)
            advance(1)
        quantizer.add_head()
        advance(1)
    return Quantized(quantizer.encodings, quantizer.mask_value)


class _Quantizer:
    def __init__(
        self,
        weights: DecoderWeights,
        sequences: Sequence[Sequence[int]],
        context_length: int,
        store: WeightStore,
        host_store: WeightStore,
    ) -> None:
        self._weights, self._config, self._store = weights, weights.config, store
        self._rotation = Rotation(self._config.hidden_size)
        self._window = self._config.attention_window(context_length)
        self._cos, self._sin = self._config.rope.tables(context_length)
        host_store.add(cpu_stages.COS_TABLE, self._cos)
        host_store.add(cpu_stages.SIN_TABLE, self._sin)
        turn = float(np.abs(self._cos).max())
        self.encodings = dict.fromkeys((interface.COS, interface.SIN), Encoding.uint16(-turn, turn))
        self.mask_value = 0.0
        self._shared = decoder.shared_weights(self._config)
        self._store_weights(self._shared)

        embedding = self._rotation(weights.embedding())
        self._streams = [embedding[None, list(tokens)] for tokens in sequences]
        self.encodings[interface.stream(0)] = Encoding.uint16(float(embedding.min()), float(embedding.max()))
        integers, scales = round_per_channel(embedding, axis=0)
        host_store.add(cpu_stages.EMBEDDING, integers)
        host_store.add(cpu_stages.EMBEDDING_SCALE, scales[:, None])

    def add_layer(self, index: int) -> None:
        config, layer = self._config, self._weights.layer(index)
        conditioning.rotate_stream(layer, self._rotation)
        conditioning.fold_attention_scale(layer, config)
        conditioning.balance_cache(layer, config, np.concatenate(self._streams, axis=1)[0])
        named = decoder.graph_weights(layer, index)
        part = decoder.Part(range(index, index + 1), has_head=False)
        observer = RangeObserver(self._graph(part), {**named, **self._shared})
        self._streams = [observer.run(self._feeds(index, x))[interface.stream(index + 1)] for x in self._streams]
        ranges = observer.ranges
        self._encode_cache(index)
        self._encode_scores(index, ranges)
        self._finish(part, named, ranges)

    def add_head(self) -> None:
        weights, layers = self._weights, self._config.layers
        head = conditioning.rotate_reader(weights.head(), weights.final_norm(), self._rotation)
        named = {decoder.HEAD_WEIGHT: np.ascontiguousarray(head.T)}
        del head
        part = decoder.Part(range(layers, layers), has_head=True)
        observer = RangeObserver(self._graph(part), {**named, **self._shared})
        for stream in self._streams:
            observer.run({interface.stream(layers): stream})
        self._finish(part, named, observer.ranges)

    def _graph(self, part: decoder.Part) -> ir.Model:
        """Each calibration sequence starts a context, so the cache is empty."""
        return decoder.build_decoder(self._config, part, tokens=None, context_length=0, name="calibration")

    def _feeds(self, index: int, stream: Floats) -> dict[str, Array]:
        config, tokens = self._config, stream.shape[1]
        distance = np.arange(tokens)[:, None] - np.arange(tokens)
        mask = np.where((distance >= 0) & (distance < self._window), np.float32(0), _CLOSED_IN_CALIBRATION)
        empty = np.zeros((1, config.kv_heads, 0, config.head_size), np.float32)
        return {
            interface.stream(index): stream,
            interface.COS: self._cos[None, None, :tokens],
            interface.SIN: self._sin[None, None, :tokens],
            interface.MASK: np.tile(mask, (1, 1, config.heads // config.kv_heads, 1)),
            **{cache.past: empty for cache in interface.cache_tensors(range(index, index + 1))},
        }

    def _encode_cache(self, index: int) -> None:
        for cache in interface.cache_tensors(range(index, index + 1)):
            # Every channel was balanced to peak at 1, and some RoPE scalings then enlarge the keys.
            peak = float(np.abs(self._cos).max()) if cache.kind == "k" else 1.0
            self.encodings[cache.past] = self.encodings[cache.new] = Encoding.centred_uint8(peak)

    def _encode_scores(self, index: int, ranges: Mapping[str, Range]) -> None:
        """A masked score saturates just below the lowest open one, so the mask spends none of the 16 bits.

        The mask must carry the highest score that far: a fixed -100 would leak in a model whose scores span more.
        """
        scores, masked = decoder.score_tensors(index)
        low, high = with_headroom(ranges[scores])
        low, high = min(low, 0.0) - _MASK_MARGIN, max(high, 0.0)
        self.encodings[masked] = Encoding.uint16(low, high)
        self.mask_value = min(self.mask_value, low - high)
        self.encodings[interface.MASK] = Encoding.uint16(self.mask_value, 0.0)

    def _finish(self, part: decoder.Part, named: Mapping[str, Floats], ranges: Mapping[str, Range]) -> None:
        self._store_weights(named)
        self.encodings = choose_encodings(self._graph(part).graph, ranges, self.encodings)

    def _store_weights(self, named: Mapping[str, Floats]) -> None:
        for name, weight in named.items():
            if encoding := store_weight(self._store, name, weight):
                self.encodings[name] = encoding
