"""Feed a decoder to a back end's quantizer a layer at a time, so that memory follows the layer and not the model."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay import cache, progress, resources
from inlay.bundle import layout
from inlay.bundle.draft import Draft
from inlay.bundle.staging import require_space
from inlay.files import sha256_of_all
from inlay.graph.builder import GraphBuilder, bind_weight, unbound_weights
from inlay.graph.tensors import Integers, TensorSpec
from inlay.graph.values import dims, made_by, name_of, operand, weights
from inlay.load.llm import LlmSource
from inlay.models import interface
from inlay.models.folding import FoldedWeights
from inlay.models.predictions import NO_PREDICTIONS, write_predictions
from inlay.program import Component
from inlay.quantize.layer_steps import LayerSteps
from inlay.quantize.policy import DecoderPolicy

_FLOAT_BYTES = 4


class DecoderFeed:
    def __init__(
        self,
        source: LlmSource,
        policy: DecoderPolicy,
        sequences: Sequence[Sequence[int]],
        context_length: int,
        *,
        text_for_drafts: Sequence[Sequence[int]],
    ) -> None:
        self._text_for_drafts = text_for_drafts
        self._source = source
        self._config = source.config
        self._policy = policy
        self._sequences = sequences
        self._context_length = context_length
        self.precision = policy.precision
        self.bits_per_weight: float | None = None
        self.source_sha256: str | None = None
        self.reused_steps = 0
        resources.require_memory(self._memory(), "quantizing this model")

    def quantize(self, draft: Draft) -> None:
        floats = FoldedWeights(self._source.weights())
        with progress.step("hash the model"):
            self.source_sha256 = content = sha256_of_all(self._source.model_files())
        self._quantizer = quantizer = self._policy.quantizer(floats, self._sequences, self._context_length)
        # The chip, the prefill length, the shorter contexts and the budget play no part until the steps are stored.
        with cache.entry(content, type(quantizer), self.precision, self._context_length, self._sequences) as entry:
            self._require_disk(draft, entry)
            steps = LayerSteps(entry, self._config.layers)
            layers = (functools.partial(quantizer.layer, index) for index in range(self._config.layers))
            steps.finish(quantizer.run, [quantizer.embedding, *layers, quantizer.head])
            self._tables = draft.store(layout.TABLES_DATA, "host")
            for number, pair in enumerate(quantizer.run.rope_tables):
                for name, table in zip((interface.COS_TABLE, interface.SIN_TABLE), pair, strict=True):
                    self._tables.add(interface.numbered(name, number), table)
            self._mask_depth = quantizer.store(steps, draft.store(layout.PORTABLE_DATA, "portable"), self._tables)
            if text := self._text_for_drafts:
                # Predictions give away the text that they were made on, and a user's own must not be shipped.
                was_calibrated_on = text[: len(self._sequences)] == self._sequences
                predictions = steps.predictions() if was_calibrated_on else NO_PREDICTIONS
                write_predictions(draft.add(layout.PREDICTIONS, "host"), text, predictions)
        self.bits_per_weight = quantizer.bits_per_weight
        self.reused_steps = steps.reused

    def quantized(self, component: Component) -> ir.Model:
        model = component.model.clone()
        for weight in unbound_weights(model.graph) if component.placed == "host" else ():
            name = name_of(weight)
            bind_weight(
                weight,
                ir.tensor(np.array(self._mask_depth, np.float32))
                if name == interface.MASK_DEPTH
                else self._tables[name],
            )
            if name == interface.EMBEDDING_TABLE:
                self._restore_embeddings(GraphBuilder(model.graph), weight)
        self._quantizer.quantize_graph(model, on_host=component.placed == "host")
        component.outputs = tuple(
            _with_its_encoding(value) for value in model.graph.outputs if value.name == interface.DRAFT_LOGITS
        )
        return model

    def _restore_embeddings(self, graph: GraphBuilder, table: ir.Value) -> None:
        """Rewrite the lookup for the stored table: fp16, or int8 with a scale a row, or 4-bit blocks in uint8."""
        (lookup,) = table.consumers()
        ids = operand(lookup, 1)
        if table.dtype == ir.DataType.UINT8:
            scales = graph.constant(f"{table.name}/scale", self._tables[f"{table.name}/scale"])
            size = self._config.hidden_size // dims(scales)[1]
            rows = graph.contrib_op("GatherBlockQuantized", "embedded", table, ids, scales, bits=4, block_size=size)
        else:
            rows = graph.op("Cast", "embedded", graph.op("Gather", "looked_up", table, ids), to=ir.DataType.FLOAT)
        if table.dtype == ir.DataType.INT8:
            scales = graph.constant(f"{table.name}/scale", self._tables[f"{table.name}/scale"])
            rows = graph.op("Mul", "scaled", rows, graph.op("Gather", "row_scales", scales, ids))
        graph.replace(lookup.outputs[0], rows)

    def _memory(self) -> int:
        """The most bytes that a step holds. A layer's floats are there twice, as the graph reads them transposed."""
        hidden = self._config.hidden_size
        inner = self._config.intermediate_size
        tokens = sum(map(len, self._sequences))
        in_layer = 2.5 * self._config.weights_in_a_layer + 4 * tokens * hidden
        if self.precision != "fp16":
            in_layer += tokens * (3 * hidden + 2 * inner) + 5 * inner**2
        in_head = self._config.vocab_size * (2.3 * hidden + 1024)
        return int(_FLOAT_BYTES * max(in_layer, in_head))

    def _require_disk(self, draft: Draft, entry: cache.Entry) -> None:
        budget = self._policy.budget
        table = self._config.weights_in_the_head
        weights = self._config.layers * self._config.weights_in_a_layer + table
        in_graphs = weights * {"fp16": 2, "w8a16": 1, "w4a16": (budget or 4.5) / 8}[self.precision]
        embedding = table * (2 if self.precision == "fp16" else 1)
        compiled = in_graphs if self._policy.compiler_memory(weights, 1) else 0
        bundle = int(in_graphs + compiled + embedding)
        draft.require_space(bundle)

        steps = 1.5 * weights if budget else in_graphs
        needed = max(int(steps + embedding) - entry.bytes, 0) + int(compiled)
        needed += bundle if entry.folder.stat().st_dev == draft.folder.stat().st_dev else 0
        advice = (
            f"run `inlay cache --clear`, free some space, or set {cache.FOLDER_VARIABLE} to a folder on another disk"
        )
        require_space(entry.folder, needed, entry.folder.parent, advice)


def _with_its_encoding(output: ir.Value) -> TensorSpec:
    """The record of an output that the host reads as real numbers, and that the graph may give as integers."""
    form = None
    if rounding := made_by(output, "QuantizeLinear"):
        scale, zero_point = (weights(value) for value in rounding.inputs[1:])
        form = Integers(zero_point.dtype.name, float(scale), int(zero_point))
    return TensorSpec(name_of(output), "float32", dims(output), form)
