"""Round a matrix so that its products, and not its entries, stay close: the GPTQ method (Frantar and others).

Columns are rounded in turn, and each makes up for the errors of those before it, as far as the inputs go together.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from inlay.graph.arrays import Array, Floats

# These are the limits of a 4-bit code.
LOWEST = -8
HIGHEST = 7
# Calibration shows the inputs only roughly, and compensation that trusts it fully does worse on other text.
_DAMPING = 0.1
# A few tokens carry values a thousand times the others', and would be all that the rounding heeds.
_LOUDEST = 4.0
# Every later token attends to the first, so an error there is repeated all through the context.
_FIRST_TOKEN_WEIGHT = 30.0
_CLIPPING = np.linspace(0.3, 1, 8, dtype=np.float32)
# Compensation spreads the weights beyond what plain rounding sees, so it is tried around the best range for that.
_TRIALS = (1.0, 1.12)
_BLOCK_CLIPPING = np.linspace(0.75, 1.05, 5, dtype=np.float32)
_COLUMNS_AT_ONCE = 64
_FACTORED_AT_ONCE = 128
_ENTRIES_AT_ONCE = 2**21


class Gptq:
    """Rounds the matrices that read one input, by that input's statistics."""

    def __init__(self, moments: Floats, damping: float) -> None:
        """`moments` are the input's second moments, [inputs, inputs]. They are taken over, and changed."""
        energy = moments.diagonal().copy()
        # The columns that matter most go first, while others are left to make up for them.
        self.order = np.argsort(-energy, kind="stable")
        moments[np.diag_indices_from(moments)] += damping * (energy + energy.mean()) / 2 + 1e-20
        backwards = self.order[::-1]
        moments = moments.take(backwards, axis=0).take(backwards, axis=1)
        factor = _cholesky(moments)[::-1, ::-1]
        del moments
        pivots = factor.diagonal()
        # Entry [column, earlier column], both in `order`, is the share of that earlier error which the column takes up.
        self.feedback = np.ascontiguousarray((factor / pivots).T)
        # This is what each column's error costs once it has been compensated.
        self.importance = (pivots**2)[np.argsort(self.order)]

    @classmethod
    def of_tokens(cls, sequences: Sequence[Floats]) -> Self:
        """For a decoder's layer, from `sequences` of [tokens, inputs] each."""
        return cls(_second_moments(sequences), _DAMPING)

    def round(
        self, matrix: Floats, scales: Floats, lowest: int = LOWEST, highest: int = HIGHEST
    ) -> tuple[Array, Floats]:
        """The codes of `matrix` [outputs, inputs], and each output's loss. `scales` [outputs, blocks] are for equal
        blocks of inputs, and may list all the outputs several times over, for as many trials."""
        scale_rows = np.ascontiguousarray(scales.T)
        block_size = matrix.shape[1] // scales.shape[1]
        scale_of = [scale_rows[block] for block in self.order // block_size]
        trial_count = len(scales) // len(matrix)
        columns = np.tile(matrix.T[self.order], (1, trial_count))
        errors = np.empty(columns.shape, np.float32)
        codes = np.empty(columns.shape, np.int8)
        losses = np.zeros(len(scales), np.float32)
        importance = self.importance[self.order]
        for start in range(0, len(columns), _COLUMNS_AT_ONCE):
            end = start + _COLUMNS_AT_ONCE
            wanted = columns[start:end] + self.feedback[start:end, :start] @ errors[:start]
            for index, column in enumerate(wanted, start):
                column += self.feedback[index, start:index] @ errors[start:index]
                code = column / scale_of[index]
                np.rint(code, out=code)
                np.maximum(code, lowest, out=code)
                np.minimum(code, highest, out=code)
                codes[index] = code
                code *= scale_of[index]
                np.subtract(columns[index], code, out=errors[index])
                column -= code
            losses += importance[start:end] @ np.square(wanted, out=wanted)
        return codes[np.argsort(self.order)].T, losses


def round_rows(matrix: Floats, gptq: Gptq, least_scale: float = 1e-30) -> tuple[Array, Floats]:
    """Codes [outputs, inputs] and a scale for each output."""
    codes = np.empty(matrix.shape, np.int8)
    scales = np.empty(len(matrix), np.float32)
    for rows in _row_ranges(matrix):
        piece = np.ascontiguousarray(matrix[rows])[:, None]
        widest = np.maximum(np.abs(piece).max(axis=2) / HIGHEST, least_scale)
        clipped = _best_scales(piece, [widest * share for share in _CLIPPING], gptq)
        tried = np.concatenate([clipped * share for share in _TRIALS])
        tried = np.maximum(tried, np.float32(least_scale))
        rounded, losses = gptq.round(piece[:, 0], tried)
        # The trials lie one after another, each with all the rows.
        best_trials = losses.reshape(len(_TRIALS), -1).argmin(axis=0)
        best = best_trials * len(piece) + np.arange(len(piece))
        codes[rows] = rounded[best]
        scales[rows] = tried[best, 0]
    return codes, scales


def round_to_8_bits(matrix: Floats, gptq: Gptq, scales: Floats) -> Array:
    """Codes [outputs, inputs] for these scales, one for each output. Clipping would gain nothing at this width."""
    pieces = []
    for rows in _row_ranges(matrix):
        codes, _ = gptq.round(matrix[rows], scales[rows, None], -127, 127)
        pieces.append(codes)
    return np.concatenate(pieces)


def round_blocks(matrix: Floats, gptq: Gptq, block_size: int) -> tuple[Array, Floats]:
    """Codes [outputs, inputs] and scales [outputs, blocks] that fp16 holds exactly."""
    codes = np.empty(matrix.shape, np.int8)
    scales = np.empty((len(matrix), matrix.shape[1] // block_size), np.float32)
    for rows in _row_ranges(matrix):
        piece = np.ascontiguousarray(matrix[rows])
        blocks = piece.reshape(len(piece), -1, block_size)
        # The scale takes the sign that puts the block's largest weight on the codes' longer side.
        low = blocks.min(axis=2)
        high = blocks.max(axis=2)
        widest = np.where(high > -low, high, low) / LOWEST
        candidates = [_rounded_to_fp16(widest * share) for share in _BLOCK_CLIPPING]
        scales[rows] = _best_scales(blocks, candidates, gptq)
        codes[rows], _ = gptq.round(piece, scales[rows])
    return codes, scales


def _second_moments(sequences: Sequence[Floats]) -> Floats:
    """The inputs' second moments, with less weight on loud tokens, and more on each sequence's first."""
    energies = [np.einsum("ti,ti->t", rows, rows) + np.float32(1e-30) for rows in sequences]
    loudest = _LOUDEST * np.median(np.concatenate(energies))
    token_count = sum(len(rows) for rows in sequences)
    # However many sequences there are, their first tokens together count for no more than all the tokens do.
    first_token_weight = min(_FIRST_TOKEN_WEIGHT, token_count / len(sequences))

    weighted = np.empty((token_count, sequences[0].shape[1]), np.float32)
    start = 0
    for rows, energy in zip(sequences, energies, strict=True):
        token_weights = np.minimum(loudest / energy, 1)
        token_weights[0] *= first_token_weight
        end = start + len(rows)
        np.multiply(rows, np.sqrt(token_weights)[:, None], out=weighted[start:end])
        start = end
    return weighted.T @ weighted


def _cholesky(matrix: Floats) -> Floats:
    """The lower factor, in place. NumPy's own would compute it all in float64, in three times the time and memory."""
    for start in range(0, len(matrix), _FACTORED_AT_ONCE):
        end = start + _FACTORED_AT_ONCE
        panel = matrix[start:, start:end]
        panel -= matrix[start:, :start] @ matrix[start:end, :start].T
        corner = np.linalg.cholesky(panel[:_FACTORED_AT_ONCE])
        panel[_FACTORED_AT_ONCE:] = panel[_FACTORED_AT_ONCE:] @ np.linalg.inv(corner).T
        panel[:_FACTORED_AT_ONCE] = corner
        matrix[:start, start:end] = 0
    return matrix


def _best_scales(blocks: Floats, candidates: Sequence[Floats], gptq: Gptq) -> Floats:
    """The search for a clipping range: for each block, the candidate under which plain rounding costs least."""
    importance = gptq.importance.reshape(blocks.shape[1:])
    losses = []
    for scales in candidates:
        # One array holds the weights in steps, then their errors, and then the squares of those.
        steps = blocks / scales[..., None]
        steps -= np.rint(steps).clip(LOWEST, HIGHEST)
        np.square(steps, out=steps)
        loss_in_steps = np.einsum("rbi,bi->rb", steps, importance)
        losses.append(loss_in_steps * np.square(scales, dtype=float))
    best: Floats = np.choose(np.argmin(losses, axis=0), candidates)
    return best


def _rounded_to_fp16(scales: Floats) -> Floats:
    limits = np.finfo(np.float16)
    sizes = np.abs(scales).clip(float(limits.smallest_subnormal), float(limits.max))
    exact: Floats = np.copysign(sizes, scales).astype(np.float16).astype(np.float32)
    return exact


def _row_ranges(matrix: Floats) -> list[slice]:
    count = max(_ENTRIES_AT_ONCE // matrix.shape[1], 1024)
    return [slice(start, start + count) for start in range(0, len(matrix), count)]
