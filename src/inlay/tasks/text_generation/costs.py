"""What a decoder's steps cost: by the compiler's estimate of each of its graphs, and by their sizes."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from inlay.backends.speeds import DecoderWork
from inlay.backends.toolchain import Estimates
from inlay.bundle.folder import Bundle
from inlay.graph.values import dims
from inlay.models import interface
from inlay.models.blocks.attention import SelfAttention
from inlay.models.decoder import HEAD_WEIGHT
from inlay.models.layer import matrix_name
from inlay.models.states import StateSpec
from inlay.results import GraphEstimate
from inlay.task_results import DecoderBench, Estimate
from inlay.tasklib.generation.settings import DecoderSettings, settings_of


def decoder_bench(bundle: Bundle, estimates: Estimates) -> DecoderBench:
    settings = settings_of(bundle)
    by_length = {length: _estimate(bundle, settings, length, estimates) for length in sorted(settings.contexts)}
    longest = by_length.pop(settings.context_length)
    return DecoderBench(settings.context_length, settings.prefill_length, settings.draft_length, longest, by_length)


def decoder_work(bundle: Bundle) -> list[DecoderWork]:
    settings = settings_of(bundle)
    weights = _weights(bundle, settings.contexts[settings.context_length].decode)
    weight_bytes = sum(tensor.nbytes for tensor in weights.values())
    layer_weights = 0
    for name, tensor in weights.items():
        if len(tensor.shape) == 2 and not name.startswith(HEAD_WEIGHT):
            layer_weights += tensor.size

    works = []
    for length in sorted(settings.contexts, reverse=True):
        works.append(
            DecoderWork(
                context_length=length,
                prefill_length=settings.prefill_length,
                weight_bytes=weight_bytes,
                cache_bytes=settings.cache_bytes(length),
                layer_weights=layer_weights,
                scores=_scores_of_a_token(settings.states, weights, length),
            )
        )
    return works


def _weights(bundle: Bundle, parts: Sequence[str]) -> dict[str, ir.ExternalTensor]:
    weights = {}
    for name in parts:
        (stage,) = bundle.manifest.components[name].stages
        for key, value in ir.load(bundle.folder / stage.portable).graph.initializers.items():
            if isinstance(value.const_value, ir.ExternalTensor):
                weights[key] = value.const_value
    return weights


def _scores_of_a_token(states: Sequence[StateSpec], weights: Mapping[str, ir.ExternalTensor], length: int) -> int:
    """A cache says how many key heads its layer has, and only the output projection how many query heads."""
    values_prefix = interface.CacheTensor("v", "").new
    scores = 0
    for state in states:
        if not state.is_cache or not state.output.startswith(values_prefix):
            continue
        _, heads, rows, head_size = state.input_shape(length)
        layer = int(state.output.removeprefix(values_prefix))
        projection = weights.get(matrix_name(layer, SelfAttention.writer))
        if projection is not None:
            heads = projection.shape.numpy()[0] // head_size
        scores += heads * rows
    return scores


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
