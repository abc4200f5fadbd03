"""Feed a decoder to a back end's quantizer a layer at a time, so that memory follows the layer and not the model."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay import cache, progress
from inlay.bundle import layout
from inlay.bundle.pending import PendingBundle
from inlay.component import Component
from inlay.files import sha256_of_all
from inlay.graph.arrays import Array
from inlay.graph.tensors import Integers, TensorSpec
from inlay.graph.values import made_by, name_of, operand, weights
from inlay.load.models.llm import LlmSource
from inlay.models import interface
from inlay.models.folding import FoldedWeights
from inlay.models.predictions import NO_PREDICTIONS, Predictions, write_predictions
from inlay.models.spliced import SplicedRows
from inlay.quantize.decoder.host_tables import bind_tables, store_rope_tables
from inlay.quantize.decoder.layer_steps import LayerSteps
from inlay.quantize.decoder.mending import Mends
from inlay.quantize.decoder.policy import DecoderPolicy, StoredWeights
from inlay.quantize.decoder.requirements import require_disk, require_memory


class DecoderFeed:
    # This is what the last `quantize` stored.
    stored: StoredWeights

    def __init__(
        self,
        source: LlmSource,
        policy: DecoderPolicy,
        sequences: Sequence[Sequence[int]],
        context_length: int,
        *,
        text_for_drafts: Sequence[Sequence[int]],
    ) -> None:
        self._with_photos: Sequence[Sequence[int]] = ()
        self._spliced = SplicedRows(source.config.vocab_size)
        self._text_for_drafts = text_for_drafts
        self._source = source
        self._config = source.config
        self._policy = policy
        self._context_length = context_length
        # A repair changes these two, and the next `quantize` follows them.
        self.sequences = sequences
        self.mends = Mends()
        self.precision = policy.precision
        self.bits_per_weight: float | None = None
        self.source_sha256: str | None = None
        self.reused_steps = 0
        # The chip reads so many bytes of weights, after the last try and after the first.
        self.weight_bytes = 0
        self.first_weight_bytes = 0
        require_memory(self._config, policy, sum(len(sequence) for sequence in sequences))

    def calibrate_on_photos(self, sequences: Sequence[Sequence[int]], spliced: SplicedRows) -> None:
        """Add sequences in which some tokens stand for the `spliced` rows."""
        self._with_photos = sequences
        self._spliced = spliced

    def quantize(self, pending: PendingBundle) -> None:
        floats = FoldedWeights(self._source.weights())
        is_first_try = self.source_sha256 is None
        if is_first_try:
            with progress.step("hash the model"):
                self.source_sha256 = sha256_of_all(self._source.model_files())
        sequences = [*self.sequences, *self._with_photos]
        self._quantizer = self._policy.quantizer(floats, sequences, self._context_length)
        self._quantizer.run.spliced = self._spliced
        rows_sha256 = hashlib.sha256(np.array(self._spliced.rows).tobytes()).hexdigest()
        # The chip, the prefill length, the shorter contexts and the budget play no part until the steps are stored.
        ingredients = (self.source_sha256, type(self._quantizer), self.precision, self._context_length, sequences)
        with cache.entry(*ingredients, rows_sha256) as entry:
            require_disk(self._config, self._policy, pending, entry)
            steps = self._finish_steps(entry)
            self._tables = pending.store(layout.TABLES_DATA, "host")
            store_rope_tables(self._tables, self._policy.conditioned(floats), self._context_length)
            chip_weights = pending.store(layout.PORTABLE_DATA, "portable")
            self.stored = self._quantizer.store(steps, chip_weights, self._tables, self.mends)
            pending.add(layout.QUANTIZATION, "portable").write_bytes(self.stored.record.model_dump_json().encode())
            if self._text_for_drafts:
                self._store_predictions(pending, steps)
        self.bits_per_weight = self.stored.bits_per_weight
        self.weight_bytes = chip_weights.nbytes
        if is_first_try:
            self.reused_steps = steps.reused
            self.first_weight_bytes = chip_weights.nbytes

    def quantized(self, component: Component, *, on_host: bool) -> ir.Model:
        """A copy of the component's graph, with the stored weights and at the build's precision."""
        model = component.model.clone()
        if on_host:
            bind_tables(model.graph, self._tables, self.stored.mask_depth)
        self._quantizer.quantize_graph(model, on_host=on_host)
        read_by_the_host = [value for value in model.graph.outputs if value.name == interface.DRAFT_LOGITS]
        component.outputs = tuple(_with_its_encoding(value) for value in read_by_the_host)
        return model

    def _finish_steps(self, entry: cache.Entry) -> LayerSteps:
        quantizer = self._quantizer
        work: list[Callable[[], Mapping[str, Array]]] = [quantizer.embedding]
        for index in range(self._config.layers):
            work.append(functools.partial(quantizer.layer, index))
        work.append(quantizer.head)
        steps = LayerSteps(entry, self._config.layers)
        steps.finish(quantizer.run, work)
        return steps

    def _store_predictions(self, pending: PendingBundle, steps: LayerSteps) -> None:
        """Predictions give away the text that they were made on, and a user's own must not be shipped."""
        text = self._text_for_drafts
        predictions = NO_PREDICTIONS
        if text[: len(self.sequences)] == self.sequences:
            count = sum(len(sequence) for sequence in self.sequences)
            predictions = Predictions(*(array[:count] for array in steps.predictions()))
        write_predictions(pending.add(layout.PREDICTIONS, "host"), text, predictions)


def _with_its_encoding(output: ir.Value) -> TensorSpec:
    """The record of an output that the host reads as real numbers, and that the graph may give as integers."""
    form = None
    rounding = made_by(output, "QuantizeLinear")
    if rounding:
        scale = weights(operand(rounding, 1))
        zero_point = weights(operand(rounding, 2))
        form = Integers(zero_point.dtype.name, float(scale), int(zero_point))
    shape: list[int | None] = []
    for size in output.shape or ():
        if isinstance(size, int):
            shape.append(size)
        else:
            shape.append(None)
    return TensorSpec(name_of(output), "float32", tuple(shape), form)
