"""What Qualcomm's HTP adds to the quantizer of a decoder for any NPU."""

from collections.abc import Sequence

import numpy as np

from inlay.backends.qnn.constants import least_weight_scale
from inlay.backends.qnn.decoder_form import MIRRORED_SCALE
from inlay.backends.qnn.spec import Hexagon
from inlay.graph.encodings import Encoding
from inlay.models.folding import FoldedWeights
from inlay.quantize.decoder.npu import NpuQuantizer
from inlay.quantize.decoder.table import DecoderTable


class HtpQuantizer(NpuQuantizer):
    def __init__(
        self,
        weights: FoldedWeights,
        sequences: Sequence[Sequence[int]],
        context_length: int,
        budget: float | None,
        chip: Hexagon,
    ) -> None:
        super().__init__(weights, sequences, context_length, budget)
        # Before Hexagon v73, a product with 16-bit activations comes out about 7 steps off, so it has fewer than 12
        # good bits.
        if chip.has_coarse_products:
            self.chip_with_coarse_products = f"Hexagon v{chip.htp_arch}"

    def least_weight_scale(self, input_scale: float, output_scale: float) -> float:
        return least_weight_scale(input_scale, output_scale)

    def add_own_weights(self, table: DecoderTable) -> None:
        ones = np.ones(2 * self._config.hidden_size, np.float32)
        # The HTP refuses uint16 here.
        table.add_vector(MIRRORED_SCALE, ones, Encoding.unsigned(8, 0, 1))
