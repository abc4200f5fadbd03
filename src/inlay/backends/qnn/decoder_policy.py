"""Settle a decoder's precision on a Snapdragon's NPU or GPU."""

import math
from collections.abc import Sequence
from dataclasses import replace

from inlay import resources
from inlay.backends.qnn.compiler_room import compiler_memory, weights_that_compile_in
from inlay.backends.qnn.decoder_form import HtpDecoderBuilder
from inlay.backends.qnn.decoder_gpu import GpuQuantizer
from inlay.backends.qnn.decoder_npu import HtpQuantizer
from inlay.backends.qnn.decoder_weights import GpuWeights
from inlay.backends.qnn.spec import Hexagon
from inlay.errors import InputError
from inlay.load.recipe import Recipe
from inlay.models.blocks.storage import StateStorage
from inlay.models.config import DecoderConfig
from inlay.models.decoder import DecoderBuilder
from inlay.models.folding import FoldedWeights
from inlay.models.states import cached_rows, total_bytes
from inlay.quantize.decoder.conditioned import ConditionedWeights, NpuWeights
from inlay.quantize.decoder.layer_encodings import NPU_STATES
from inlay.quantize.decoder.policy import DecoderPolicy, LayerQuantizer

DEFAULT_BITS_PER_WEIGHT = 4.6
# A device has room for few binaries, and Qualcomm cuts a 3B model into at most 6. But the compiler's memory grows with
# the part, so a small machine makes smaller ones.
WEIGHTS_IN_A_PART = (256 * 2**20, 640 * 2**20)
_PREFILL_LENGTHS = (64, 128, 256)
_PRECISIONS = {"npu": ("w8a16", "w4a16"), "gpu": ("fp16", "w4a16")}


def decoder_policy(chip: Hexagon, recipe: Recipe, is_quantized: bool) -> DecoderPolicy:
    processor = recipe.backend
    precision = recipe.precision
    budget = recipe.bits_per_weight
    if processor not in _PRECISIONS:
        raise InputError(f'there is no processor "{processor}".', f"use {' or '.join(_PRECISIONS)}")
    if precision == "auto":
        precision = _PRECISIONS[processor][0]
        if budget is not None or (processor == "gpu" and is_quantized):
            precision = "w4a16"
    if precision not in _PRECISIONS[processor]:
        choices = []
        for name, precisions in _PRECISIONS.items():
            choices.append(f"{' or '.join(precisions)} with --backend {name}")
        raise InputError(
            f'Inlay cannot build for the {processor.upper()} at precision "{precision}".', f"use {'; '.join(choices)}"
        )
    if budget is not None and (processor, precision) != ("npu", "w4a16"):
        raise InputError("a budget of bits is for w4a16 on the NPU.", "leave out --bits-per-weight")
    if budget is not None and not 4 <= budget <= 8:
        raise InputError(f"the budget is {budget:g} bits a weight.", "choose one from 4 to 8")
    if processor == "gpu":
        return _ForGpu(precision, is_quantized)
    return _ForNpu(chip, precision, budget, is_quantized)


class _ForNpu(DecoderPolicy):
    state_storage = replace(NPU_STATES, key_layout="columns_declared_as_rows")
    draft_length = 32

    def __init__(self, chip: Hexagon, precision: str, budget: float | None, is_quantized: bool) -> None:
        self._chip = chip
        self.precision = precision
        self.uses_gptq = precision == "w4a16"
        if precision == "w4a16":
            self.budget = budget or DEFAULT_BITS_PER_WEIGHT
        if is_quantized:
            self.warnings = [
                "The NPU rounds the export's weights again; the float model gives a better bundle of that size."
            ]

    def builder(self, config: DecoderConfig, tokens: int, context_length: int, name: str) -> DecoderBuilder:
        return HtpDecoderBuilder(config, tokens, context_length, name, self._chip)

    def conditioned(self, weights: FoldedWeights) -> ConditionedWeights:
        return NpuWeights(weights)

    def quantizer(
        self, weights: FoldedWeights, sequences: Sequence[Sequence[int]], context_length: int
    ) -> LayerQuantizer:
        return HtpQuantizer(weights, sequences, context_length, self.budget, self._chip)

    def prefill_length(self, config: DecoderConfig, context_length: int) -> int:
        """The window past which a longer one saves little a token, and only delays the answer to a short prompt.

        The cycles of a layer are fitted to the compiler's estimates, which `benchmarks/llm_shapes.py` prints.
        """
        bytes_read: float = total_bytes(config.states(self.state_storage), context_length)
        cycles_a_token = 0.0
        for spec in config.specs:
            bytes_read += spec.weight_count * (self.budget or 8) / 8
            cycles_a_token += 7 * spec.hidden_size
            if spec.mixer.attends:
                cycles_a_token += 0.03 * spec.heads * cached_rows(spec.window, context_length)
        cycles_of_reading = 0.0328 * bytes_read
        best_length = 1.9 * cycles_of_reading / cycles_a_token
        return min(_PREFILL_LENGTHS, key=lambda length: abs(math.log(length / best_length)))

    def most_weights_in_a_part(self, graphs: int) -> int:
        # This goes by all of the machine's memory, and not by what is free, so that the bundle is always the same.
        least, most = WEIGHTS_IN_A_PART
        fitting = weights_that_compile_in(resources.total_memory() // 2, graphs)
        return min(max(fitting, least), most)

    def compiler_memory(self, weights: int, graphs: int) -> int:
        return compiler_memory(weights, graphs)


class _ForGpu(DecoderPolicy):
    state_storage = StateStorage(cache_dtype="float16", dtype="float16")

    def __init__(self, precision: str, is_quantized: bool) -> None:
        self.precision = precision
        # A matrix that a quantized export left in floats was left so on purpose.
        self.uses_gptq = precision == "w4a16" and not is_quantized

    def builder(self, config: DecoderConfig, tokens: int, context_length: int, name: str) -> DecoderBuilder:
        return DecoderBuilder(config, tokens, context_length, name, norms_have_scales=True)

    def conditioned(self, weights: FoldedWeights) -> ConditionedWeights:
        return GpuWeights(weights)

    def quantizer(
        self, weights: FoldedWeights, sequences: Sequence[Sequence[int]], context_length: int
    ) -> LayerQuantizer:
        keeps_blocks = self.precision == "w4a16"
        return GpuQuantizer(weights, sequences, context_length, keeps_blocks=keeps_blocks, uses_gptq=self.uses_gptq)
