"""A bundle's estimated speed on its own Snapdragon."""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from inlay import progress
from inlay.backends.qnn import provider
from inlay.backends.qnn.child import run_in_parallel
from inlay.backends.qnn.compiler_room import compilers_at_once
from inlay.backends.qnn.estimate import network_stages, reference_ms
from inlay.backends.qnn.spec import Hexagon
from inlay.backends.qnn.speed_fit import GraphWork, stored_fit
from inlay.backends.speeds import DecoderWork, Speeds
from inlay.bundle.folder import Bundle
from inlay.graph.tensors import TensorSpec
from inlay.results import OnChip, Ranged


class HtpSpeeds(Speeds):
    """It is only for a chip that has a fit."""

    def __init__(self, chip: Hexagon) -> None:
        self._chip = chip
        self._fit = stored_fit()

    def of_graphs(self, bundle: Bundle, *, may_compile: bool) -> list[OnChip]:
        manifest = bundle.manifest
        files = network_stages(manifest)
        estimated_ms: Mapping[str, float] = {}
        if manifest.compiled:
            estimated_ms = manifest.compiled.reference_ms
        if any(file not in estimated_ms for file in files):
            if not may_compile or not provider.has_cost_model():
                return []
            estimated_ms = self._estimate(bundle.folder, files)

        operators = manifest.changes.operators
        in_fp16 = 2 * operators.get("fp16", 0) > sum(operators.values())
        note = f"{self._source(is_of_a_decoder=False)} It leaves out the CPU's work."
        speeds = []
        for name, component in manifest.components.items():
            times = []
            crossing = edge_bytes([*component.input_specs, *component.output_specs])
            for stage in component.stages:
                if stage.portable in files:
                    work = GraphWork(estimated_ms[stage.portable], crossing)
                    times.append(self._fit.graph_milliseconds(self._chip, work, in_fp16=in_fp16))
                    # They cross to the NPU only once.
                    crossing = 0
            if times:
                speeds.append(OnChip(name, milliseconds=_total(times), note=note))
        return speeds

    def of_decoder(self, work: DecoderWork) -> OnChip:
        decoded, read = self._fit.decoder_rates(self._chip, work)
        note = f"{self._source(is_of_a_decoder=True)} It is without drafts."
        context = f"context {work.context_length:,}"
        return OnChip(context, tokens_per_second=decoded, prefill_tokens_per_second=read, note=note)

    def _estimate(self, folder: Path, files: Sequence[str]) -> dict[str, float]:
        with progress.step("compile for the time on the chip", len(files)) as advance:
            tasks = [functools.partial(reference_ms, folder / file, advance) for file in files]
            at_once = compilers_at_once([(folder / file, 1) for file in files])
            return dict(zip(files, run_in_parallel(tasks, at_once), strict=True))

    def _source(self, *, is_of_a_decoder: bool) -> str:
        nearest = self._fit.of_chip(self._chip)
        assert nearest is not None
        start = f"The speed on {self._chip.name} is an estimate, fitted to Qualcomm's measurements"
        if is_of_a_decoder and nearest.decoder is None:
            return f"{start} of language models on other chips, and of other models on {nearest.name}."
        if nearest.soc_model != self._chip.soc_model:
            return f"{start} of other models on a like chip, {nearest.name}."
        return f"{start} of other models."


def edge_bytes(specs: Sequence[TensorSpec]) -> int:
    """The size of these inputs and outputs, as they are passed. One whose size varies is the CPU's."""
    total = 0
    for spec in specs:
        if spec.shape is None or None in spec.shape:
            continue
        dtype = spec.integers.dtype if spec.integers else spec.dtype
        total += math.prod(size or 0 for size in spec.shape) * np.dtype(dtype).itemsize
    return total


def _total(times: Sequence[Ranged]) -> Ranged:
    value = sum(time.value for time in times)
    low = sum(time.low for time in times)
    high = sum(time.high for time in times)
    return Ranged(round(value, 4), round(low, 4), round(high, 4))
