"""What a decoder's steps cost: by the compiler's estimate of each of its graphs, and by their sizes."""

import math
from collections import deque
from collections.abc import Collection, Sequence

import onnx_ir as ir

from inlay.backends.speeds import DecoderWork
from inlay.backends.toolchain import Estimates
from inlay.bundle.folder import Bundle
from inlay.graph.values import dims, name_of, operand, operands
from inlay.models.blocks.attention import SelfAttention
from inlay.models.decoder import HEAD_WEIGHT
from inlay.models.states import StateSpec, cached_rows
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
    graphs = []
    for name in settings.contexts[settings.context_length].decode:
        (stage,) = bundle.manifest.components[name].stages
        graphs.append(ir.load(bundle.folder / stage.portable).graph)
    weights = _weights(graphs)
    attentions = _attentions(graphs, settings.states)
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
                scores=sum(heads * cached_rows(cache.window, length) for heads, cache in attentions),
            )
        )
    return works


def _weights(graphs: Sequence[ir.Graph]) -> dict[str, ir.ExternalTensor]:
    weights = {}
    for graph in graphs:
        for name, value in graph.initializers.items():
            if isinstance(value.const_value, ir.ExternalTensor):
                weights[name] = value.const_value
    return weights


def _attentions(graphs: Sequence[ir.Graph], states: Sequence[StateSpec]) -> list[tuple[int, StateSpec]]:
    """Each attention's count of query heads, and the cache of values that it reads, which may be another layer's."""
    value_caches = {state.input: state for state in states if state.is_cache and state.cache_names.kind == "v"}
    attentions = []
    for graph in graphs:
        for name, weight in graph.initializers.items():
            if not name.endswith(f".{SelfAttention.writer}.weight"):
                continue
            (dequantized,) = weight.consumers()
            (projection,) = dequantized.outputs[0].consumers()
            cache = value_caches[_nearest_source(operand(projection), value_caches)]
            head_size = cache.input_shape(1)[-1]
            attentions.append((dims(weight)[0] // head_size, cache))
    return attentions


def _nearest_source(value: ir.Value, names: Collection[str]) -> str:
    """The one of these tensors from which the fewest nodes lead to the value."""
    waiting = deque([value])
    seen = {value}
    while waiting[0].name not in names:
        producer = waiting.popleft().producer()
        if producer:
            sources = [source for source in operands(producer) if source not in seen]
            seen.update(sources)
            waiting.extend(sources)
    return name_of(waiting[0])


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
