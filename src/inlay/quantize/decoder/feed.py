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
from inlay.load.models.llm import LlmSource
from inlay.models import interface
from inlay.models.decoder import HEAD_WEIGHT
from inlay.models.folding import FoldedWeights
from inlay.models.predictions import NO_PREDICTIONS, write_predictions
from inlay.program import Component
from inlay.quantize.decoder import mending
from inlay.quantize.decoder.layer_steps import LayerSteps
from inlay.quantize.policy import DecoderPolicy
from inlay.results import LayerLoss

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
        self.sequences = sequences
        self._context_length = context_length
        self.precision = policy.precision
        self.bits_per_weight: float | None = None
        self.source_sha256: str | None = None
        self.reused_steps = 0
        self.weight_bytes = 0  # that the chip reads
        self._first_weight_bytes = 0
        self._mends = mending.Mends()
        resources.require_memory(self._memory(), "quantizing this model")

    def quantize(self, draft: Draft) -> None:
        floats = FoldedWeights(self._source.weights())
        is_first_try = self.source_sha256 is None
        if is_first_try:
            with progress.step("hash the model"):
                self.source_sha256 = sha256_of_all(self._source.model_files())
        content = self.source_sha256
        self._quantizer = quantizer = self._policy.quantizer(floats, self.sequences, self._context_length)
        # The chip, the prefill length, the shorter contexts and the budget play no part until the steps are stored.
        with cache.entry(content, type(quantizer), self.precision, self._context_length, self.sequences) as entry:
            self._require_disk(draft, entry)
            steps = LayerSteps(entry, self._config.layers)
            layers = (functools.partial(quantizer.layer, index) for index in range(self._config.layers))
            steps.finish(quantizer.run, [quantizer.embedding, *layers, quantizer.head])
            self._tables = draft.store(layout.TABLES_DATA, "host")
            self._store_rope_tables(floats)
            weights = draft.store(layout.PORTABLE_DATA, "portable")
            self._stored = quantizer.store(steps, weights, self._tables, self._mends)
            draft.add(layout.QUANTIZATION, "portable").write_bytes(self._stored.record.model_dump_json().encode())
            if text := self._text_for_drafts:
                # Predictions give away the text that they were made on, and a user's own must not be shipped.
                was_calibrated_on = text[: len(self.sequences)] == self.sequences
                predictions = steps.predictions() if was_calibrated_on else NO_PREDICTIONS
                write_predictions(draft.add(layout.PREDICTIONS, "host"), text, predictions)
        self.bits_per_weight = self._stored.bits_per_weight
        self.weight_bytes = weights.nbytes
        if is_first_try:
            self.reused_steps = steps.reused
            self._first_weight_bytes = weights.nbytes

    @property
    def notes(self) -> Sequence[str]:
        return self._stored.notes

    @property
    def has_grown(self) -> bool:
        return bool(self._mends.more_bits)

    def is_clipped(self, layers: Sequence[LayerLoss], kl: float) -> bool:
        """Whether most of a measured KL comes from values that calibration did not foresee."""
        if not mending.is_explained(kl, layers):
            return False
        return sum(mending.losses_by_tensor(layers, "clipping", kl).values()) > kl / 2

    def calibrate_also_on(self, sequences: Sequence[Sequence[int]]) -> None:
        self.sequences = [*self.sequences, *sequences]

    def mend(self, layers: Sequence[LayerLoss], kl: float, goal: float, *, may_grow: bool) -> str | None:
        """Change what the next `quantize` stores, so as to bring a measured KL within the goal. Returns a sentence on
        the change, or None if none would be worth its cost."""
        if not mending.is_explained(kl, layers):
            return None
        wanted = kl - mending.AIM * goal
        rounding = mending.losses_by_tensor(layers, "rounding", kl)
        if sum(rounding.get(name, 0.0) for name in self._stored.could_be_leveled) > wanted / 4:
            self._mends.levels_more = True
            return "Fairly loud tokens are scaled down too."
        if not may_grow:
            return None

        losses = mending.losses_by_tensor(layers, "weights", kl)
        losses[HEAD_WEIGHT] = sum(loss for name, loss in losses.items() if name.startswith(HEAD_WEIGHT))
        room = (1 + mending.MOST_GROWTH) * self._first_weight_bytes - self.weight_bytes
        names, saved = mending.matrices_to_widen(losses, self._stored.extra_bytes, wanted, room)
        if saved < min(kl - goal, kl / 2):
            return None
        self._mends.more_bits.update(names)
        names.sort(key=lambda name: -losses[name])
        others = f" and {len(names) - 3} other matrices" if len(names) > 3 else ""
        return f"More bits went to {', '.join(names[:3])}{others}."

    def _store_rope_tables(self, floats: FoldedWeights) -> None:
        """Where LongRoPE's factors change within the context, the rows for short texts follow those for long ones."""
        weights = self._policy.conditioned(floats)
        context = self._context_length
        sets = [weights.rope_tables(context)]
        if short := self._config.factors_change_at(context):
            sets.append(weights.rope_tables(short))
        for number, pairs in enumerate(zip(*sets, strict=True)):
            for side, name in enumerate((interface.COS_TABLE, interface.SIN_TABLE)):
                # Only padding reads beyond the end of the short set.
                padded = [np.pad(pair[side], ((0, context - len(pair[side])), (0, 0))) for pair in pairs]
                self._tables.add(interface.numbered(name, number), np.concatenate(padded))

    def quantized(self, component: Component, *, on_host: bool) -> ir.Model:
        model = component.model.clone()
        for weight in unbound_weights(model.graph) if on_host else ():
            name = name_of(weight)
            bind_weight(
                weight,
                ir.tensor(np.array(self._stored.mask_depth, np.float32))
                if name == interface.MASK_DEPTH
                else self._tables[name],
            )
            if name == interface.EMBEDDING_TABLE:
                self._restore_embeddings(GraphBuilder(model.graph), weight)
        self._quantizer.quantize_graph(model, on_host=on_host)
        # The host reads a draft's logits, and may put other rows in the place of the embedding lookup's.
        recorded = (interface.DRAFT_LOGITS, interface.stream(0))
        component.outputs = tuple(_with_its_encoding(value) for value in model.graph.outputs if value.name in recorded)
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
        tokens = sum(map(len, self.sequences))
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
    shape = tuple(size if isinstance(size, int) else None for size in output.shape or ())
    return TensorSpec(name_of(output), "float32", shape, form)
