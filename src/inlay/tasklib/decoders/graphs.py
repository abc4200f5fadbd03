"""A decoder's graphs: prefill, decode and draft for each part and context, and the small ones for the host."""

from collections.abc import Sequence

from inlay import resources
from inlay.models import interface
from inlay.models.config import DecoderConfig
from inlay.models.decoder import Part, split_into_parts
from inlay.quantize.decoder.policy import DecoderPolicy
from inlay.tasklib.decoders.genai_graphs import build_read, build_write
from inlay.tasklib.decoders.host_graphs import build_prepare
from inlay.tasklib.decoders.model import DecoderGraph
from inlay.tasklib.generation.settings import PREPARE, READ, WINDOW_HEAD, WRITE, ContextGraphs, DecoderSettings


def name_graphs(
    config: DecoderConfig, policy: DecoderPolicy, lengths: Sequence[int], prefill_length: int, draft_length: int
) -> dict[int, ContextGraphs]:
    """The graphs of each context length, from the longest. A model that this machine cannot compile is refused."""
    graphs_in_a_part = _graphs_in_a_part(len(lengths), prefill_length, draft_length)
    parts = split_into_parts(config, policy.most_weights_in_a_part(graphs_in_a_part))
    largest = max(part.weights(config) for part in parts)
    resources.require_memory(policy.compiler_memory(largest, graphs_in_a_part), "compiling this model")

    contexts = {}
    for length in sorted(lengths, reverse=True):
        suffix = ""
        if length != max(lengths):
            suffix = f"_{length}"
        decode = _names(len(parts), "decode", suffix)
        prefill = decode
        if prefill_length > 1:
            prefill = _names(len(parts), interface.PREFILL, suffix)
        draft: tuple[str, ...] = ()
        if draft_length:
            draft = _names(len(parts), "draft", suffix)
        contexts[length] = ContextGraphs(prefill=prefill, decode=decode, draft=draft)
    return contexts


def lay_out_graphs(config: DecoderConfig, policy: DecoderPolicy, settings: DecoderSettings) -> list[DecoderGraph]:
    """The graphs that the settings name. They name their weights, and hold none."""
    window = settings.prefill_length
    graphs_in_a_part = _graphs_in_a_part(len(settings.contexts), window, settings.draft_length)
    parts = split_into_parts(config, policy.most_weights_in_a_part(graphs_in_a_part))
    config = config.within(settings.context_length)

    repeats_masks = policy.builder(config, window, settings.context_length, PREPARE).repeats_masks
    prepare = build_prepare(config, settings.context_length, settings.states, repeats_masks=repeats_masks)
    graphs = [DecoderGraph(PREPARE, prepare, on_host=True)]
    for length, names in settings.contexts.items():
        for index, part in enumerate(parts):
            models = {}
            if window > 1:
                name = names.prefill[index]
                models[name] = policy.builder(config, window, length, name).build(part, last_only=True)
            name = names.decode[index]
            models[name] = policy.builder(config, 1, length, name).build(part)
            if names.draft:
                name = names.draft[index]
                builder = policy.builder(config, settings.draft_length, length, name)
                models[name] = builder.build(part, logits_name=interface.DRAFT_LOGITS)
            for name, model in models.items():
                graphs.append(DecoderGraph(name, model, part=f"part{index}"))

    for name in settings.genai_stages:
        build_graph = {READ: build_read, WRITE: build_write}[name]
        graphs.append(DecoderGraph(name, build_graph(settings.states, settings.context_length), on_host=True))
    if window > 1:
        head = Part(range(config.layers, config.layers), has_head=True)
        graphs.append(DecoderGraph(WINDOW_HEAD, policy.builder(config, window, 0, WINDOW_HEAD).build(head)))
    return graphs


def _graphs_in_a_part(contexts: int, prefill_length: int, draft_length: int) -> int:
    kinds = 1
    if prefill_length > 1:
        kinds += 1
    if draft_length:
        kinds += 1
    return contexts * kinds


def _names(parts: int, kind: str, suffix: str) -> tuple[str, ...]:
    return tuple(f"part{index}_{kind}{suffix}" for index in range(parts))
