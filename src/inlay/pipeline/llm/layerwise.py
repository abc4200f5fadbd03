"""Carry the calibration text through the float model one layer at a time, measuring each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.llm import decoder, interface
from inlay.quantize.calibrate import Range, RangeObserver

_CLOSED = np.float32(-1e30)


class LayerwiseRun:
    def __init__(
        self,
        form: decoder.DecoderForm,
        embedding: Floats,
        rotary: tuple[Floats, Floats],
        sequences: Sequence[Sequence[int]],
    ) -> None:
        self._form, self._config = form, form.config
        self._cos, self._sin = rotary
        self._window = form.config.attention_window(len(self._cos))
        self._streams = [embedding[None, list(tokens)] for tokens in sequences]

    @property
    def stream(self) -> Floats:
        """[tokens, hidden]: what the next layer reads."""
        rows: Floats = np.concatenate(self._streams, axis=1)[0]
        return rows

    def graph(self, index: int) -> ir.Model:
        """Of a layer, or of the head after the last. Each sequence starts a context, so the cache is empty."""
        is_head = index == self._config.layers
        part = decoder.Part(range(index, index + (not is_head)), has_head=is_head)
        return decoder.build_decoder(self._form, part, tokens=None, context_length=0, name="calibration")

    def run(self, index: int, weights: Mapping[str, Floats]) -> dict[str, Range]:
        observer = RangeObserver(self.graph(index), {**weights, **decoder.shared_weights(self._form)})
        for number, stream in enumerate(self._streams):
            if index == self._config.layers:
                observer.run({interface.stream(index): stream})
            else:
                self._streams[number] = observer.run(self._feeds(index, stream))[interface.stream(index + 1)]
        return observer.ranges

    def _feeds(self, index: int, stream: Floats) -> dict[str, Array]:
        config, tokens = self._config, stream.shape[1]
        distance = np.arange(tokens)[:, None] - np.arange(tokens)
        mask = np.where((distance >= 0) & (distance < self._window), np.float32(0), _CLOSED)
        empty = np.zeros((1, config.kv_heads, 0, config.head_size), np.float32)
        return {
            interface.stream(index): stream,
            interface.COS: self._cos[None, None, :tokens],
            interface.SIN: self._sin[None, None, :tokens],
            interface.MASK: np.tile(mask, (1, 1, config.heads // config.kv_heads, 1)),
            **{cache.past: empty for cache in interface.cache_tensors(range(index, index + 1))},
        }
