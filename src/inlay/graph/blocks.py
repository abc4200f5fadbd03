"""A matrix quantized in blocks along its rows, as MatMulNBits and GatherBlockQuantized hold one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from inlay.graph.arrays import Array, Floats


@dataclass(frozen=True)
class BlockMatrix:
    """real = scale * (code - zero point).

    The codes are unpacked, one to a byte, in the shape [rows, blocks, block size]. The last block may be padded.
    The scales and the zero points have the shape [rows, blocks].
    """

    codes: Array
    scales: Floats
    zero_points: Array
    bits: int
    columns: int

    @property
    def block_size(self) -> int:
        return int(self.codes.shape[2])

    def take_rows(self, rows: slice) -> BlockMatrix:
        return BlockMatrix(self.codes[rows], self.scales[rows], self.zero_points[rows], self.bits, self.columns)

    def dequantize(self) -> Floats:
        real = self.codes.astype(np.float32)
        real -= self.zero_points[..., None]
        real *= self.scales[..., None]
        return real.reshape(len(real), -1)[:, : self.columns]


Matrix = Floats | BlockMatrix


def as_floats(matrix: Matrix) -> Floats:
    if isinstance(matrix, BlockMatrix):
        return matrix.dequantize()
    return matrix


def pack_nibbles(codes: Array) -> Array:
    """Pack the last axis of an array of 4-bit codes, one a byte, into half as many bytes, lowest first."""
    nibbles = codes.view(np.uint8) & np.uint8(15)
    packed: Array = nibbles[..., 0::2].copy()
    packed[..., : nibbles.shape[-1] // 2] |= nibbles[..., 1::2] << 4
    return packed


def unpack(packed: Array, bits: int) -> Array:
    """Spread the last axis of a uint8 array into codes of `bits` bits, lowest first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes: Array = (packed[..., None] >> shifts) & np.uint8(2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)
