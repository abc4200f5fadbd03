"""Put the NPU's finished steps together: spend the budget, store the weights, and make the quantized graphs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.store import WeightStore
from inlay.llm import cpu_stages, decoder, interface
from inlay.llm.htp_decoder import MIRRORED_SCALE, HtpDecoder
from inlay.pipeline.llm.npu_step import NpuStep, Rounded
from inlay.pipeline.llm.sensitivity import head_ranges
from inlay.quantize.budget import Candidate, bits_spent, widened
from inlay.quantize.encodings import Encoding
from inlay.quantize.qdq import insert_qdq, quantize_outputs


class NpuAssembly:
    builder = HtpDecoder

    def __init__(self, form: decoder.DecoderForm, store: WeightStore, tables: WeightStore) -> None:
        self.form, self._store, self.tables = form, store, tables
        self._encodings = {MIRRORED_SCALE: Encoding(np.float32(1 / 255), np.uint8(0))}
        self._narrow: set[str] = set()
        self.mask_value = 0.0
        store.add(MIRRORED_SCALE, np.full(2 * form.config.hidden_size, 255, np.uint8))  # The HTP refuses uint16 here.

    def spend(self, budget: float, losses: Mapping[str, float]) -> float:
        """Choose each matrix's width. Returns the bits a weight that they come to."""
        config = self.form.config
        shapes = {
            decoder.matrix_name(index, projection): shape
            for index in range(config.layers)
            for projection, shape in config.projection_shapes().items()
        }
        for index, outputs in enumerate(head_ranges(config.vocab_size)):
            shapes[decoder.head_piece(index)] = len(outputs), config.hidden_size
        candidates = {name: Candidate(rows, columns, losses[name]) for name, (rows, columns) in shapes.items()}
        wide = widened(candidates, budget)
        self._narrow = set(candidates) - wide
        return bits_spent(candidates, wide)

    def add_embedding(self, arrays: Mapping[str, Array]) -> None:
        step = NpuStep.of(arrays)
        self._encodings |= step.encodings
        codes, scales = step.wide[cpu_stages.EMBEDDING]
        self.tables.add(cpu_stages.EMBEDDING, codes)
        self.tables.add(cpu_stages.EMBEDDING_SCALE, scales[:, None])

    def add(self, arrays: Mapping[str, Array]) -> None:
        step = NpuStep.of(arrays)
        self.mask_value = min(self.mask_value, step.mask_value)
        self._encodings |= {**step.encodings, interface.MASK: Encoding.uint16(self.mask_value, 0.0)}
        for name, vector in step.vectors.items():  # They meet 16-bit activations.
            self._encodings[name] = Encoding.uint16(float(vector.min()), float(vector.max()))
            self._store.add(name, self._encodings[name].quantize(vector))
        for name in step.wide:
            if name == decoder.HEAD_WEIGHT:
                self._add_head(step)
            else:
                is_narrow = name in self._narrow
                self._add_matrix(name, (step.narrow if is_narrow else step.wide)[name], is_narrow)

    def lower_prepare(self, model: ir.Model) -> None:
        quantize_outputs(model, self._encodings)

    def lower_decoder(self, model: ir.Model) -> None:
        # onnxruntime-genai reads integer logits as garbage, with no error.
        insert_qdq(model, self._encodings, self._store, float_outputs=[interface.LOGITS])

    def _add_head(self, step: NpuStep) -> None:
        """Neighbouring ranges of one width are one matrix."""
        ranges, pieces = enumerate(head_ranges(self.form.config.vocab_size)), []
        for is_narrow, group in itertools.groupby(ranges, lambda each: decoder.head_piece(each[0]) in self._narrow):
            members = [outputs for _, outputs in group]
            pieces.append((range(members[0].start, members[-1].stop), is_narrow))
        self.form = dataclasses.replace(self.form, head_cuts=tuple(outputs.start for outputs, _ in pieces[1:]))
        for index, (outputs, is_narrow) in enumerate(pieces):
            whole = (step.narrow if is_narrow else step.wide)[decoder.HEAD_WEIGHT]
            name = decoder.head_piece(index) if len(pieces) > 1 else decoder.HEAD_WEIGHT
            self._add_matrix(name, whole.outputs(outputs), is_narrow)

    def _add_matrix(self, name: str, rounded: Rounded, is_narrow: bool) -> None:
        self._store.add(name, rounded.codes.astype(ml_dtypes.int4) if is_narrow else rounded.codes)
        self._store.add(f"{name}/scale", rounded.scales)
