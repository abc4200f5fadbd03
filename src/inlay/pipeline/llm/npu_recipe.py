"""For the NPU: W8A16 with an 8-bit cache. Each layer is conditioned, calibrated and rounded, and then leaves memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.blocks import as_floats
from inlay.graph.store import WeightStore
from inlay.graph.values import name_of, operand
from inlay.llm import conditioning, cpu_stages, decoder, interface
from inlay.llm.rotation import Rotation
from inlay.llm.weights import DecoderWeights
from inlay.pipeline.llm.layerwise import LayerwiseRun
from inlay.quantize.calibrate import Range
from inlay.quantize.encodings import Encoding, choose_encodings, with_headroom
from inlay.quantize.qdq import insert_qdq, quantize_outputs
from inlay.quantize.weights import least_weight_scale, round_per_channel, store_weight

# exp(-20) is far below one step of a 16-bit probability, even summed over a long context.
_MASK_MARGIN = 20.0


class NpuRecipe:
    def __init__(self, weights: DecoderWeights, store: WeightStore) -> None:
        self._weights, self._config, self._store = weights, weights.config, store
        self._rotation = Rotation(self._config.hidden_size)
        self._encodings: dict[str, Encoding] = {}
        self.form = decoder.DecoderForm(self._config, norms_have_scales=False)
        self.mask_value = 0.0

    def start(self, sequences: Sequence[Sequence[int]], context_length: int, tables: WeightStore) -> None:
        rotary = self._config.rope.tables(context_length)
        cpu_stages.store_rotary(tables, rotary)
        self._rotary_gain = gain = float(np.abs(rotary[0]).max())
        self._encodings[interface.COS] = self._encodings[interface.SIN] = Encoding.uint16(-gain, gain)
        self._store_weights(decoder.shared_weights(self.form), {})

        embedding = self._rotation(as_floats(self._weights.embedding()))
        self._run = LayerwiseRun(self.form, embedding, rotary, sequences)
        self._encodings[interface.stream(0)] = Encoding.uint16(float(embedding.min()), float(embedding.max()))
        integers, scales = round_per_channel(embedding, axis=0)
        tables.add(cpu_stages.EMBEDDING, integers)
        tables.add(cpu_stages.EMBEDDING_SCALE, scales[:, None])

    def add_layer(self, index: int) -> None:
        layer = self._weights.layer(index)
        conditioning.rotate_stream(layer, self._rotation)
        conditioning.fold_attention_scale(layer, self._config)
        conditioning.balance_cache(layer, self._config, self._run.stream)
        named = decoder.graph_weights(layer, index)
        ranges = self._run.run(index, named)
        self._encode_cache(index)
        self._encode_scores(index, ranges)
        self._finish(index, named, ranges)

    def add_head(self) -> None:
        weights, index = self._weights, self._config.layers
        head = conditioning.rotate_reader(as_floats(weights.head()), weights.final_norm(), self._rotation)
        named = {decoder.HEAD_WEIGHT: np.ascontiguousarray(head.T)}
        del head
        self._finish(index, named, self._run.run(index, named))

    def lower_prepare(self, model: ir.Model) -> None:
        quantize_outputs(model, self._encodings)

    def lower_decoder(self, model: ir.Model) -> None:
        # onnxruntime-genai reads integer logits as garbage, with no error.
        insert_qdq(model, self._encodings, self._store, float_outputs=[interface.LOGITS])

    def _encode_cache(self, index: int) -> None:
        for cache in interface.cache_tensors(range(index, index + 1)):
            # Every channel was balanced to peak at 1, and some RoPE scalings then enlarge the keys.
            peak = self._rotary_gain if cache.kind == "k" else 1.0
            self._encodings[cache.past] = self._encodings[cache.new] = Encoding.centred_uint8(peak)

    def _encode_scores(self, index: int, ranges: Mapping[str, Range]) -> None:
        """A masked score saturates just below the lowest open one, so the mask spends none of the 16 bits.

        The mask must carry the highest score that far: a fixed -100 would leak in a model whose scores span more.
        """
        scores, masked = decoder.score_tensors(index)
        low, high = with_headroom(ranges[scores])
        low, high = min(low, 0.0) - _MASK_MARGIN, max(high, 0.0)
        self._encodings[masked] = Encoding.uint16(low, high)
        self.mask_value = min(self.mask_value, low - high)
        self._encodings[interface.MASK] = Encoding.uint16(self.mask_value, 0.0)

    def _finish(self, index: int, named: Mapping[str, Floats], ranges: Mapping[str, Range]) -> None:
        graph = self._run.graph(index).graph
        self._encodings = choose_encodings(graph, ranges, self._encodings)
        least_scales = {}
        for node in graph:
            if node.op_type == "MatMul" and (weight := name_of(operand(node, 1))) in named:
                read, made = (float(self._encodings[name_of(each)].scale) for each in (operand(node), node.outputs[0]))
                least_scales[weight] = least_weight_scale(read, made)
        self._store_weights(named, least_scales)

    def _store_weights(self, named: Mapping[str, Floats], least_scales: Mapping[str, float]) -> None:
        for name, weight in named.items():
            if encoding := store_weight(self._store, name, weight, least_scales.get(name, 1e-30)):
                self._encodings[name] = encoding
