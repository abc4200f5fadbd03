"""What a decoder's steps cost, from the compiler's estimate of each of its graphs."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from inlay.backends.toolchain import Estimates
from inlay.bundle.folder import Bundle
from inlay.graph.values import dims
from inlay.results import GraphEstimate
from inlay.task_results import DecoderBench, Estimate
from inlay.tasklib.generation.settings import DecoderSettings, settings_of


def decoder_bench(bundle: Bundle, estimates: Estimates) -> DecoderBench:
    settings = settings_of(bundle)
    by_length = {length: _estimate(bundle, settings, length, estimates) for length in sorted(settings.contexts)}
    longest = by_length.pop(settings.context_length)
    return DecoderBench(settings.context_length, settings.prefill_length, settings.draft_length, longest, by_length)


def _estimate(bundle: Bundle, settings: DecoderSettings, length: int, estimates: Estimates) -> Estimate:
    graphs = settings.contexts[length]
    prefill = _cost_of(graphs.prefill, estimates)
    decode = _cost_of(graphs.decode, estimates)
    draft = GraphEstimate(None, None, None, None)
    crossing = {
        "prefill": _bytes_in_and_out(bundle, graphs.prefill),
        "decode": _bytes_in_and_out(bundle, graphs.decode),
    }
    if graphs.draft:
        draft = _cost_of(graphs.draft, estimates)
        crossing["draft"] = _bytes_in_and_out(bundle, graphs.draft)
    return Estimate(
        stand_in=prefill.stand_in,
        prefill_cycles=prefill.cycles,
        decode_cycles=decode.cycles,
        prefill_ms=prefill.ms,
        decode_ms=decode.ms,
        prefill_bytes_read=prefill.bytes_read or 0,
        decode_bytes_read=decode.bytes_read or 0,
        draft_cycles=draft.cycles,
        draft_ms=draft.ms,
        draft_bytes_read=draft.bytes_read,
        bytes_crossing=crossing,
        cache_bytes=settings.cache_bytes(length),
    )


def _cost_of(parts: Sequence[str], estimates: Estimates) -> GraphEstimate:
    cost = estimates.components[parts[0]]
    for name in parts[1:]:
        cost += estimates.components[name]
    return cost


def _bytes_in_and_out(bundle: Bundle, parts: Sequence[str]) -> int:
    total = 0
    for name in parts:
        (stage,) = bundle.manifest.components[name].stages
        graph = ir.load(bundle.folder / stage.portable).graph
        for value in (*graph.inputs, *graph.outputs):
            if value.dtype:
                total += math.prod(dims(value)) * int(value.dtype.itemsize)
    return total
