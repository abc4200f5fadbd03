"""For the NPU: 16-bit activations and an 8-bit cache. Each layer is conditioned, calibrated and rounded by itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import as_floats
from inlay.graph.values import name_of, operand
from inlay.llm import conditioning, cpu_stages, decoder, interface
from inlay.llm.rotation import Rotation
from inlay.llm.weights import DecoderWeights
from inlay.pipeline.llm.layerwise import LayerwiseRun, Measured
from inlay.pipeline.llm.npu_step import NpuStep, Rounded
from inlay.pipeline.llm.sensitivity import sample_of
from inlay.quantize.calibrate import Range
from inlay.quantize.compensated import round_rows
from inlay.quantize.encodings import HEADROOM, Encoding, choose_encodings, with_headroom
from inlay.quantize.weights import least_weight_scale, round_per_channel

# exp(-20) is far below one step of a 16-bit probability, even summed over a long context.
_MASK_MARGIN = 20.0


class NpuRecipe:
    def __init__(
        self, weights: DecoderWeights, sequences: Sequence[Sequence[int]], context_length: int, *, four_bit: bool
    ) -> None:
        self._weights, self._config, self._four_bit = weights, weights.config, four_bit
        self._rotation = Rotation(self._config.hidden_size)
        self.form = decoder.DecoderForm(self._config, norms_have_scales=False)
        self.run = LayerwiseRun(self.form, self._config.rope.tables(context_length), sequences)
        self._rotary_gain = float(np.abs(self.run.rotary[0]).max())

    def embedding(self) -> dict[str, Array]:
        table = self._rotation.in_place(as_floats(self._weights.embedding()))
        self.run.stream = table[self.run.tokens]
        rotary = Encoding.uint16(-self._rotary_gain, self._rotary_gain)
        first = Encoding.centred_uint16(float(max(table.max(), -table.min())))
        step = NpuStep({interface.COS: rotary, interface.SIN: rotary, interface.stream(0): first})
        step.wide[cpu_stages.EMBEDDING] = Rounded(*round_per_channel(table, axis=0))
        return step.arrays()

    def layer(self, index: int) -> dict[str, Array]:
        layer = self._weights.layer(index)
        conditioning.rotate_stream(layer, self._rotation)
        conditioning.fold_attention_scale(layer, self._config)
        conditioning.balance_cache(layer, self._config, self.run.stream)
        named, step = decoder.graph_weights(layer, index), self._new_step()
        measured = self.run.run(index, named, keep_inputs=self._four_bit)
        for cache in interface.cache_tensors(range(index, index + 1)):
            # Every channel was balanced to peak at 1, and some RoPE scalings then enlarge the keys.
            peak = self._rotary_gain if cache.kind == "k" else 1.0
            step.encodings[cache.past] = step.encodings[cache.new] = Encoding.centred_uint8(peak)
        for name in decoder.stream_tensors(index):  # Their negatives must fit too.
            low, high = measured.ranges[name]
            step.encodings[name] = Encoding.centred_uint16(HEADROOM * max(-low, high))
        _encode_scores(step, index, measured.ranges)
        return self._finish(step, named, measured)

    def head(self) -> dict[str, Array]:
        head, step = as_floats(self._weights.head()), self._new_step()
        head *= self._weights.final_norm()
        named = {decoder.HEAD_WEIGHT: np.ascontiguousarray(self._rotation.in_place(head).T)}
        del head
        return self._finish(step, named, self.run.run(self._config.layers, named, keep_inputs=self._four_bit))

    def _new_step(self) -> NpuStep:
        return NpuStep({}, sample=np.concatenate(sample_of(self.run.sequences()))) if self._four_bit else NpuStep({})

    def _finish(self, step: NpuStep, named: Mapping[str, Floats], measured: Measured) -> dict[str, Array]:
        step.encodings = choose_encodings(measured.graph, measured.ranges, step.encodings)
        step.vectors = {name: weight for name, weight in named.items() if weight.ndim == 1}
        least = {}
        for node in measured.graph:
            if node.op_type == "MatMul" and (name := name_of(operand(node, 1))) in named:
                read, made = (float(step.encodings[name_of(each)].scale) for each in (operand(node), node.outputs[0]))
                least[name] = least_weight_scale(read, made)
                step.wide[name] = Rounded(*round_per_channel(named[name], 1, least[name]))
        for tensor, names in measured.matrices_by_input.items() if self._four_bit else ():
            compensation = measured.compensation(tensor)
            for name in names:
                codes, scales = round_rows(named[name].T, compensation, least[name])
                step.narrow[name] = Rounded(codes.T, scales)
        return step.arrays()


def _encode_scores(step: NpuStep, index: int, ranges: Mapping[str, Range]) -> None:
    """A masked score saturates just below the lowest open one, so the mask spends none of the 16 bits.

    The mask must carry the highest score that far: a fixed -100 would leak in a model whose scores span more.
    """
    scores, masked = decoder.score_tensors(index)
    low, high = with_headroom(ranges[scores])
    low, high = min(low, 0.0) - _MASK_MARGIN, max(high, 0.0)
    step.encodings[masked], step.mask_value = Encoding.uint16(low, high), low - high
