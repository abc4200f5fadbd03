"""Carry the calibration text through the float model one layer at a time, measuring each."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from inlay import resources
from inlay.graph.arrays import Array, Floats
from inlay.graph.ranges import Range
from inlay.models import interface
from inlay.models.blocks.block import LentCache, SideInputs
from inlay.models.config import DecoderConfig
from inlay.models.decoder import UNIT_SCALE, DecoderBuilder, Part
from inlay.models.layer_spec import LayerSpec
from inlay.models.predictions import Predictions, likeliest
from inlay.models.spliced import SplicedRows
from inlay.quantize.decoder.observed_graph import ObservedGraph, merge_forms, run_in_steps
from inlay.quantize.gptq import Gptq

_SEQUENCES_AT_ONCE = 4
_MASKED = np.float32(-1e30)
# A layer with a state of a fixed size is calibrated in steps of this many tokens, whatever the prefill length is.
_STEP_LENGTH = 64
# Its graph for one token may have tensors of its own, which are measured on this many tokens.
_DECODED_TOKENS = 512


@dataclass
class MeasuredLayer:
    nodes: list[ir.Node]
    ranges: dict[str, Range]
    # These are the tensors that each matrix reads and makes.
    products: dict[str, tuple[str, str]]
    # These are the values, for each sequence, of the tensors that are read, if they were kept.
    inputs: dict[str, list[Floats]] = field(default_factory=dict)
    # These are the largest magnitudes of each token and of each channel, in the tensors that were watched.
    token_peaks: dict[str, Floats] = field(default_factory=dict)
    channel_peaks: dict[str, Floats] = field(default_factory=dict)

    def with_gptq(self) -> Iterator[tuple[str, Gptq]]:
        """Each matrix's name, with the statistics of its input. The input's values are let go as they are used."""
        for tensor in list(self.inputs):
            gptq = Gptq.of_tokens(self.inputs.pop(tensor))
            for name, (read, _) in self.products.items():
                if read == tensor:
                    yield name, gptq


@dataclass
class _MeasuredSequence:
    inputs: dict[str, Floats] = field(default_factory=dict)
    token_peaks: dict[str, Floats] = field(default_factory=dict)
    channel_peaks: dict[str, Floats] = field(default_factory=dict)

    @classmethod
    def of(cls, results: Mapping[str, Floats], kept: Sequence[str], watched: Sequence[str]) -> "_MeasuredSequence":
        measured = cls()
        for name in kept:
            measured.inputs[name] = results[name][0]
        for name in watched:
            sizes = np.abs(results[name][0])
            measured.token_peaks[name] = sizes.max(axis=1)
            measured.channel_peaks[name] = sizes.max(axis=0)
        return measured


def side_inputs(
    config: DecoderConfig,
    rope_tables: Sequence[tuple[Floats, Floats]],
    layer: int,
    tokens: int,
    lent_caches: dict[int, LentCache] | None = None,
    token_rows: Floats | None = None,
    reach: Array | int = 0,
) -> SideInputs:
    """Those of a sequence that starts a context."""
    spec = config.specs[layer]
    distance = np.arange(tokens)[:, None] - np.arange(tokens)
    window = spec.window or tokens
    mask = np.where((distance >= -np.reshape(reach, (-1, 1))) & (distance < window), np.float32(0), _MASKED)
    number = config.rope_number(spec)
    rope = None
    if number is not None:
        cos, sin = rope_tables[number]
        rope = cos[:tokens], sin[:tokens]
    return SideInputs(rope, mask, {} if lent_caches is None else lent_caches, token_rows)


class LayerwiseRun:
    """Each sequence starts a context, so every state starts empty."""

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
        # Some of the tokens may stand for these.
        self.spliced = SplicedRows(config.vocab_size)
        # This is what the next layer reads.
        self.stream: Floats = np.empty((0, config.hidden_size), np.float32)
        # Later layers read these of earlier ones, by name. The rows of a lent cache are [1, heads, tokens, head size].
        self.lent: dict[str, Floats] = {}
        # Measuring the head sets these, for each token.
        self.predictions: Predictions | None = None
        self._norms_have_scales = norms_have_scales
        # Short sequences keep the cores busier side by side than one at a time.
        self._at_once = min(resources.cores(), _SEQUENCES_AT_ONCE)

    def sequences(self) -> list[Floats]:
        return [self.stream[span] for span in self.spans()]

    def spans(self) -> list[slice]:
        """Where each sequence lies among the tokens."""
        ends = np.cumsum(self.lengths).tolist()
        return [slice(end - length, end) for end, length in zip(ends, self.lengths, strict=True)]

    def embed(self, table: Floats, positions: Floats | None) -> None:
        self.stream = self.spliced.embedded(table, self.tokens)
        if positions is not None:
            self.stream += np.concatenate([positions[:length] for length in self.lengths])

    def measure_layer(
        self,
        index: int,
        weights: Mapping[str, Floats],
        token_table: Floats | None,
        *,
        keep_inputs: bool,
        watched: Sequence[str] = (),
    ) -> MeasuredLayer:
        """Run a layer, and move the stream past it."""
        spec = self.config.specs[index]
        part = Part(range(index, index + 1), has_head=False)
        output = interface.stream(index + 1)
        step_length = None
        if spec.has_fixed_size_states:
            step_length = _STEP_LENGTH
        graph = self._graph(part, step_length, weights, keep_inputs=keep_inputs, watched=watched)
        wanted = list(dict.fromkeys([output, *graph.kept_inputs, *watched]))

        passed_on = [output]
        if spec.lends_cache:
            passed_on += [state.output for state in spec.states()]

        def observe(span: slice) -> tuple[list[Floats], _MeasuredSequence]:
            if step_length:
                results = run_in_steps(graph, spec, self.stream[span], step_length, wanted)
            else:
                results = graph.observer.run(self._feeds(spec, span, token_table))
            return [results[name] for name in passed_on], _MeasuredSequence.of(results, graph.kept_inputs, watched)

        with ThreadPoolExecutor(self._at_once) as pool:
            observed = list(pool.map(observe, self.spans()))
        measured = _joined(graph, [sequence for _, sequence in observed])
        if step_length:
            decoding = self._graph(part, 1, weights)
            self._decode_some(decoding, spec)
            measured.nodes, measured.ranges = merge_forms([graph, decoding])
        for place, name in enumerate(passed_on):
            self.lent[name] = np.concatenate([tensors[place] for tensors, _ in observed], axis=-2)
        self.stream = self.lent.pop(output)[0]
        return measured

    def measure_head(self, weights: Mapping[str, Floats], *, keep_inputs: bool) -> MeasuredLayer:
        """Run the head, once the stream has passed every layer, and keep its predictions."""
        layers = self.config.layers
        graph = self._graph(Part(range(layers, layers), has_head=True), None, weights, keep_inputs=keep_inputs)

        def observe(stream: Floats) -> tuple[Predictions, _MeasuredSequence]:
            results = graph.observer.run({interface.stream(layers): stream[None]})
            return likeliest(results[interface.LOGITS][0]), _MeasuredSequence.of(results, graph.kept_inputs, ())

        with ThreadPoolExecutor(self._at_once) as pool:
            observed = list(pool.map(observe, self.sequences()))
        tokens = np.concatenate([predictions.tokens for predictions, _ in observed])
        probabilities = np.concatenate([predictions.probabilities for predictions, _ in observed])
        self.predictions = Predictions(tokens, probabilities)
        return _joined(graph, [sequence for _, sequence in observed])

    def _graph(
        self,
        part: Part,
        tokens: int | None,
        weights: Mapping[str, Floats],
        *,
        keep_inputs: bool = False,
        watched: Sequence[str] = (),
    ) -> ObservedGraph:
        builder = DecoderBuilder(self.config, tokens, 0, "calibration", norms_have_scales=self._norms_have_scales)
        weights = {**weights, UNIT_SCALE: np.ones(self.config.hidden_size, np.float32)}
        threads = resources.cores() // self._at_once
        return ObservedGraph(builder.build(part), weights, threads, keep_inputs=keep_inputs, watched=watched)

    def _decode_some(self, graph: ObservedGraph, spec: LayerSpec) -> None:
        room = _DECODED_TOKENS
        for stream in self.sequences():
            run_in_steps(graph, spec, stream[:room], 1, ())
            room -= len(stream)
            if room <= 0:
                break

    def _feeds(self, spec: LayerSpec, span: slice, token_table: Floats | None) -> dict[str, Array]:
        feeds: dict[str, Array] = {interface.stream(spec.index): self.stream[None, span]}
        if token_table is not None:
            feeds[interface.token_rows(spec.index)] = token_table[self.tokens[None, span]]
        reach = self.spliced.reach(self.tokens[span])
        side = side_inputs(self.config, self.rope_tables, spec.index, len(reach), reach=reach)
        rope_number = self.config.rope_number(spec)
        if side.rope and rope_number is not None:
            cos, sin = side.rope
            feeds[interface.numbered(interface.COS, rope_number)] = cos[None, None]
            feeds[interface.numbered(interface.SIN, rope_number)] = sin[None, None]
        mask_number = self.config.mask_number(spec)
        if mask_number is not None:
            feeds[interface.numbered(interface.MASK, mask_number)] = np.tile(side.mask, (1, 1, spec.group_size, 1))
        for state in self.config.specs[spec.cache_layer].states():
            feeds[state.input] = np.zeros(state.input_shape(0), np.float32)
            if spec.cache_of is not None:
                feeds[state.output] = np.ascontiguousarray(self.lent[state.output][:, :, span])
        return feeds


def _joined(graph: ObservedGraph, sequences: Sequence[_MeasuredSequence]) -> MeasuredLayer:
    measured = MeasuredLayer(graph.nodes, graph.observer.ranges, graph.products)
    for name in graph.kept_inputs:
        measured.inputs[name] = [sequence.inputs[name] for sequence in sequences]
    for name in sequences[0].token_peaks:
        measured.token_peaks[name] = np.concatenate([sequence.token_peaks[name] for sequence in sequences])
        measured.channel_peaks[name] = np.max([sequence.channel_peaks[name] for sequence in sequences], axis=0)
    return measured
