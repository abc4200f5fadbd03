"""The gated delta rule of `delta_rule.py` as a static graph, in a form that 16-bit integers can compute.

The state is [1, heads, value size, key size]. All that is as wide in range as the values is on the left of a product,
where an NPU takes 16 bits. What is on the right is never above 1.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.encodings import Encoding
from inlay.graph.ranges import Range
from inlay.models.blocks.builder import BlockBuilder
from inlay.models.layer_settings import LayerSettings
from inlay.models.states import StateSpec

# The work in a chunk grows with the cube of its length.
_CHUNK_LENGTH = 64
# At this rate, less than one step of 16 bits is left of the state.
_FASTEST_RATE = 12.0
# This is log(1 + u) / u from 0 to 1, to within 0.00001. The lowest power comes first.
_LOG1P_RATIO = (
    np.polynomial.Chebyshev.interpolate(lambda u: np.log1p(u) / u, 5, domain=[0, 1])
    .convert(kind=np.polynomial.Polynomial)
    .coef
)
# A state may go on growing beyond the length of calibration's sequences.
_STATE_HEADROOM = 3.0
# Unit vectors and decays bound these by 1, but for their rounding.
_BOUNDED = ("overlaps", "fading_overlaps", "system", "below", "inverse", "inverse_left", "inverse_step", "fading_keys")
_MASKS = "delta_masks"
_SUMMING = "delta_summing"


def decay_rates(builder: BlockBuilder, steps: ir.Value, heads: int) -> ir.Value:
    """The layer's `speeds` times the softplus of `steps`, [1, tokens, heads].

    A head that remembers for long has a softplus of far less than one step of 16 bits, and may have a speed of 100.
    So the speed enters before the small part is rounded: softplus(x) = relu(x) + u * log(1 + u) / u, for u = exp(-|x|).
    """
    sizes = builder.op("Abs", "step_sizes", steps)
    small = builder.op("Exp", "small", builder.op("Neg", "log_small", sizes))
    *lower, highest = _LOG1P_RATIO.astype(np.float32).tolist()
    ratio = _number(builder, "log1p_highest", highest)
    for power in reversed(range(len(lower))):
        ratio = builder.op("Mul", f"ratio_times{power}", small, ratio)
        ratio = builder.op("Add", f"ratio{power}", ratio, _number(builder, f"log1p_term{power}", lower[power]))

    log_tail = builder.op("Sub", "log_tail", builder.parameter("log_speeds", [heads]), sizes)
    tail = builder.op("Mul", "tail_rates", builder.op("Exp", "tail", log_tail), ratio)
    ramp = builder.op("Mul", "ramp_rates", builder.op("Relu", "ramp", steps), builder.parameter("speeds", [heads]))
    rates = builder.op("Add", "rates#unbounded", ramp, tail)
    return builder.op("Min", "rates", rates, _number(builder, "fastest_rate", _FASTEST_RATE))


def delta_rule(
    builder: BlockBuilder,
    state: StateSpec,
    queries: ir.Value,
    keys: ir.Value,
    values: ir.Value,
    strengths: ir.Value,
    rates: ir.Value,
) -> ir.Value:
    """The first three and the result are [1, tokens, heads, channels]. The last two are [1, tokens, heads]."""
    if builder.tokens == 1:
        return _one_token(builder, state, queries, keys, values, strengths, rates)

    # With no strength and no decay, padding leaves the state as it is.
    strengths = builder.op("Mul", "strengths#real", strengths, builder.real_tokens())
    rates = builder.op("Mul", "rates#real", rates, builder.real_tokens())
    tokens = builder.fixed_tokens
    strengths = builder.reshape("strengths#column", strengths, 1, tokens, -1, 1)
    rates = builder.reshape("rates#column", rates, 1, tokens, -1, 1)

    starts = range(0, tokens, _CHUNK_LENGTH)
    held = builder.state_input(state)
    outputs = []
    for start in starts:
        chunk = _Chunk(builder, range(start, min(start + _CHUNK_LENGTH, tokens)))
        state_name = state.output
        if start != starts[-1]:
            state_name = f"{state.output}#{start}"
        output, held = chunk.graph(held, state_name, queries, keys, values, strengths, rates)
        outputs.append(output)
    builder.state_output(state, held)
    if len(outputs) == 1:
        return outputs[0]
    return builder.op("Concat", "read_out#all", *outputs, axis=1)


def delta_encodings(settings: LayerSettings, state: StateSpec, ranges: Mapping[str, Range]) -> dict[str, Encoding]:
    """The rates and their sums saturate, as a faster decay leaves nothing either."""
    of_rates = Encoding.uint16(0.0, _FASTEST_RATE)
    largest_tail = _FASTEST_RATE / math.log(2)
    within_the_layer = {
        **dict.fromkeys(_BOUNDED, Encoding.centred_uint16(1.1)),
        **dict.fromkeys(("small", "decays"), Encoding.uint16(0.0, 1.0)),
        **dict.fromkeys(("tail_rates", "ramp_rates", "rates"), of_rates),
        **dict.fromkeys(("log_small", "log_decays"), Encoding.uint16(-_FASTEST_RATE, 0.0)),
        "log_tail": Encoding.uint16(-_FASTEST_RATE, math.log(largest_tail)),
        "tail": Encoding.uint16(0.0, largest_tail),
    }
    encodings = {settings.tensor(name): encoding for name, encoding in within_the_layer.items()}
    for name in (state.output, settings.tensor("faded_state")):
        low, high = ranges[name]
        encodings[name] = Encoding.centred_uint16(_STATE_HEADROOM * max(-low, high))
    encodings[state.input] = encodings[state.output]
    encodings[_MASKS] = Encoding.uint16(0.0, 1.0)
    encodings[_SUMMING] = Encoding.centred_uint8(1.0)
    return encodings


def _one_token(
    builder: BlockBuilder,
    state: StateSpec,
    queries: ir.Value,
    keys: ir.Value,
    values: ir.Value,
    strengths: ir.Value,
    rates: ir.Value,
) -> ir.Value:
    _, heads, value_size, key_size = state.input_shape(0)
    op = builder.op
    held = builder.state_input(state)
    decays = op("Exp", "decays", op("Neg", "log_decays", builder.reshape("rates#column", rates, 1, 1, heads, 1)))
    strengths = builder.reshape("strengths#column", strengths, 1, 1, heads, 1)

    # One product reads the state for the key and for the query. The query's share of this token is added after it.
    probes = op("Concat", "directions#both", keys, queries, axis=1)
    probes = op("Transpose", "directions#columns", probes, perm=[0, 2, 3, 1])
    recalled = op("Transpose", "recalled#rows", op("MatMul", "recalled", held, probes), perm=[0, 3, 1, 2])
    by_key, by_query = _halves(builder, op("Mul", "faded", recalled, decays), axis=1)
    deltas = op("Mul", "deltas", op("Sub", "surprises", values, by_key), strengths)
    overlaps = op("ReduceSum", "overlaps", op("Mul", "overlap_terms", keys, queries), builder.graph.ints(3))

    delta_columns = builder.reshape("deltas#columns", deltas, 1, heads, value_size, 1)
    key_rows = builder.reshape("directions#rows", keys, 1, heads, 1, key_size)
    faded_state = op("Mul", "faded_state", held, builder.reshape("decays#heads", decays, 1, heads, 1, 1))
    update = op("Mul", "update", delta_columns, key_rows)
    builder.state_output(state, builder.graph.op("Add", state.output, faded_state, update))
    return op("Add", "read_out", by_query, op("Mul", "from_this_step", deltas, overlaps))


class _Chunk:
    """Some tokens of a window, all at once. Tokens are columns, and its matrices are [1, heads, earlier, later]."""

    def __init__(self, builder: BlockBuilder, tokens: range) -> None:
        self._builder = builder
        self._tokens = tokens
        self._earlier, self._later = np.indices((len(tokens), len(tokens)))
        self._made = 0

    def graph(
        self,
        held: ir.Value,
        state_name: str,
        queries: ir.Value,
        keys: ir.Value,
        values: ir.Value,
        strengths: ir.Value,
        rates: ir.Value,
    ) -> tuple[ir.Value, ir.Value]:
        """Returns its tokens' outputs, and the state after them."""
        op = self._op
        builder = self._builder
        count = len(self._tokens)
        keys = self._own(keys, "directions")
        key_rows = op("Transpose", "directions", keys, perm=[0, 2, 1, 3])
        probes = self._columns(op("Concat", "directions", keys, self._own(queries, "directions"), axis=1), "directions")
        values = self._columns(self._own(values, "values"), "values")
        strengths = self._columns(self._own(strengths, "strengths"), "strengths")
        since_the_start, decays = self._decays(self._columns(self._own(rates, "rates"), "rates"))

        key_overlaps, query_overlaps = _halves(builder, op("MatMul", "overlaps", key_rows, probes), axis=3)
        by_keys, by_queries = _halves(builder, op("MatMul", "recalled", held, probes), axis=3)
        system = op("Mul", "system", op("Mul", "fading_overlaps", key_overlaps, decays), strengths)
        surprises = op("Sub", "surprises", values, op("Mul", "faded", by_keys, since_the_start))
        deltas = op("MatMul", "deltas", op("Mul", "deltas", surprises, strengths), self._inverse(system))

        seen = op("Mul", "fading_overlaps", query_overlaps, self._mask("seen", self._earlier <= self._later))
        from_this_step = op("MatMul", "from_this_step", deltas, op("Mul", "fading_overlaps", seen, decays))
        outputs = op("Add", "read_out", op("Mul", "faded", by_queries, since_the_start), from_this_step)

        last = range(count - 1, count)
        fading_keys = op("Mul", "fading_keys", key_rows, self._slice(decays, "decays", last, axis=3))
        faded_state = op("Mul", "faded_state", held, self._slice(since_the_start, "decays", last, axis=3))
        update = op("MatMul", "update", deltas, fading_keys)
        state = builder.graph.op("Add", state_name, faded_state, update)
        return op("Transpose", "read_out", outputs, perm=[0, 3, 1, 2]), state

    def _decays(self, rates: ir.Value) -> tuple[ir.Value, ir.Value]:
        """What is left at each token of the state before the chunk, and of each earlier token.

        Each span of rates is summed by itself. The difference of two running sums would lose the small ones.
        """
        count = len(self._tokens)
        from_each_start = np.triu(np.ones((count + 1, count), bool))
        spans = self._op("Mul", "rates", rates, self._mask("starts", from_each_start))
        up_to_each_end = -np.triu(np.ones((count, count), np.float32))
        summing = self._builder.graph.constant(f"{_SUMMING}#{count}", up_to_each_end)
        decays = self._op("Exp", "decays", self._op("MatMul", "log_decays", spans, summing))
        since_the_start = self._slice(decays, "decays", range(1), axis=2)
        return since_the_start, self._slice(decays, "decays", range(1, count + 1), axis=2)

    def _inverse(self, system: ir.Value) -> ir.Value:
        """The inverse of the identity plus what the system has above its diagonal.

        Each round joins the inverses of neighbouring blocks of the diagonal. Every entry on the way is at most 1, where
        the powers of a Neumann series grow like binomials whenever a token repeats.
        """
        op = self._op
        identity = self._mask("identity", self._earlier == self._later)
        inverse = op("Sub", "inverse", identity, self._between_blocks(system, 1))
        size = 2
        while size < len(self._tokens):
            left = op("MatMul", "inverse_left", inverse, self._between_blocks(system, size))
            inverse = op("Sub", "inverse", inverse, op("MatMul", "inverse_step", left, inverse))
            size *= 2
        return inverse

    def _between_blocks(self, system: ir.Value, size: int) -> ir.Value:
        """The entries that lead from the first block of this size in each pair to the second."""
        first = self._earlier // size
        joins = (first % 2 == 0) & (self._later // size == first + 1)
        return self._op("Mul", "below", system, self._mask(f"joins{size}", joins))

    def _mask(self, name: str, is_open: Array) -> ir.Value:
        mask = is_open.astype(np.float32)[None, None]
        return self._builder.graph.constant(f"{_MASKS}#{name}_of_{len(self._tokens)}", mask)

    def _own(self, rows: ir.Value, name: str) -> ir.Value:
        """The chunk's tokens, of a whole window's."""
        if len(self._tokens) == self._builder.tokens:
            return rows
        return self._slice(rows, name, self._tokens, axis=1)

    def _columns(self, rows: ir.Value, name: str) -> ir.Value:
        return self._op("Transpose", name, rows, perm=[0, 2, 3, 1])

    def _slice(self, value: ir.Value, name: str, places: range, axis: int) -> ir.Value:
        ints = self._builder.graph.ints
        return self._op("Slice", name, value, ints(places.start), ints(places.stop), ints(axis))

    def _op(self, op_type: str, name: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        """Every result is a piece of the tensor that it names, so that any length of chunk finds its encodings."""
        self._made += 1
        return self._builder.op(op_type, f"{name}#{self._tokens.start}.{self._made}", *inputs, **attributes)


def _halves(builder: BlockBuilder, value: ir.Value, axis: int) -> Sequence[ir.Value]:
    names = [f"{value.name}#first", f"{value.name}#second"]
    return builder.graph.multi_op("Split", names, value, axis=axis, num_outputs=2)


def _number(builder: BlockBuilder, name: str, number: float) -> ir.Value:
    return builder.graph.constant(name, np.array([number], np.float32))
