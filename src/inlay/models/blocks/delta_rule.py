"""The gated delta rule over a whole sequence, in NumPy, with its backward pass.

For each head and token, with the decay a = exp(-rate) and the strength b:

    delta = b * (value - a * state @ key)
    state = a * state + outer(delta, key)
    output = state @ query

A token's delta depends on the earlier ones linearly, so all of them are the solution of one triangular system.
"""

from typing import NamedTuple

import numpy as np

from inlay.graph.arrays import Floats

# Smaller decays would be denormal, which makes every later product many times slower.
_LEAST_LOG_DECAY = -30.0


class DeltaInputs(NamedTuple):
    """The first three are [heads, tokens, channels], and the others [heads, tokens, 1]."""

    queries: Floats
    keys: Floats
    values: Floats
    strengths: Floats
    rates: Floats


class DeltaRule:
    """Its matrices are [heads, later token, earlier token]."""

    def __init__(self, inputs: DeltaInputs) -> None:
        self._inputs = inputs
        queries, keys, values, strengths, rates = inputs
        faded = np.cumsum(rates, axis=1, dtype=np.float64)
        log_decays = np.clip(_transposed(faded) - faded, _LEAST_LOG_DECAY, 0)
        self._decays = np.tril(np.exp(log_decays.astype(values.dtype)))
        self._key_overlaps = np.tril(keys @ _transposed(keys) * self._decays, -1)
        self._query_overlaps = queries @ _transposed(keys) * self._decays
        self._system = strengths * self._key_overlaps
        self._deltas = _forward_substitution(self._system, strengths * values)
        self.outputs: Floats = self._query_overlaps @ self._deltas

    def backward(self, gradient: Floats) -> DeltaInputs:
        """From the gradient at the outputs, those at the inputs."""
        queries, keys, values, strengths, _ = self._inputs
        at_deltas = _transposed(self._query_overlaps) @ gradient
        # With the tokens in reverse, the transposed system is lower triangular again.
        reversed_system = _transposed(self._system)[:, ::-1, ::-1]
        at_written = _forward_substitution(np.ascontiguousarray(reversed_system), at_deltas[:, ::-1])[:, ::-1]
        at_query_overlaps = gradient @ _transposed(self._deltas)
        at_system = -np.tril(at_written @ _transposed(self._deltas), -1)

        at_strengths = (at_written * values).sum(axis=2, keepdims=True)
        at_strengths += (at_system * self._key_overlaps).sum(axis=2, keepdims=True)
        at_query_products = at_query_overlaps * self._decays
        at_key_products = at_system * strengths * self._decays
        at_keys = _transposed(at_query_products) @ queries + (at_key_products + _transposed(at_key_products)) @ keys

        at_log_decays = at_query_overlaps * self._query_overlaps + at_system * self._system
        at_faded = at_log_decays.sum(axis=1) - at_log_decays.sum(axis=2)
        at_rates = np.cumsum(at_faded[:, ::-1], axis=1)[:, ::-1, None]
        return DeltaInputs(at_query_products @ keys, at_keys, strengths * at_written, at_strengths, at_rates)


def _forward_substitution(below_the_diagonal: Floats, right_side: Floats) -> Floats:
    """Solve a system that has ones on its diagonal. NumPy's own solver would factor it first."""
    solution = right_side.copy()
    for token in range(1, solution.shape[1]):
        solution[:, token] -= (below_the_diagonal[:, token, None, :token] @ solution[:, :token])[:, 0]
    return solution


def _transposed(matrices: Floats) -> Floats:
    return matrices.swapaxes(-1, -2)
