"""The `genai_config.json` with which stock onnxruntime-genai drives the graphs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from inlay.backends.cpu.onnx_session import REFERENCE_SETTINGS
from inlay.backends.toolchain import Provider
from inlay.bundle.manifest import Manifest
from inlay.graph.values import name_of
from inlay.load.models.source import GENAI_PIPELINE
from inlay.models import interface
from inlay.models.states import StateSpec
from inlay.tasklib.generation.settings import PREPARE, ContextGraphs, DecoderSettings

# These keys describe the graph that the pipeline replaces, or a way to run it that static graphs rule out.
_REPLACED_IN_DECODER = ("filename", "inputs", "outputs", "sliding_window", "pipeline", "session_options")
_REPLACED_IN_STAGE = ("run_on_prompt", "run_on_token_gen", "session_options")
_REPLACED_IN_SEARCH = ("chunk_size",)


def genai_config(
    folder: Path, manifest: Manifest, provider: Provider, earlier: Mapping[str, Any], *, for_cpu: bool
) -> dict[str, Any]:
    """The config of the bundle in `folder`, which must be one that genai can drive.

    Whatever `earlier` holds beyond the pipeline, such as search settings or a power mode, is kept.
    """
    settings = DecoderSettings.of_manifest(manifest)
    earlier_model = _section(earlier, "model")
    earlier_decoder = _section(earlier_model, "decoder")
    # genai finds out from the graphs which layers have a cache, and whose shape differs from the first.
    caches = [state for state in settings.states if state.is_cache]
    layers = int(caches[-1].cache_names.layer) + 1
    _, kv_heads, _, head_size = caches[0].shape
    keys = interface.CacheTensor("k", "%d")
    values = interface.CacheTensor("v", "%d")
    shared_options = _section(earlier_decoder, "session_options")
    decoder = {
        **_without(earlier_decoder, _REPLACED_IN_DECODER),
        "head_size": head_size,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        # No stage runs with these, but it is here that genai looks to tell the GPU from the NPU.
        "session_options": _session_options([shared_options], {}, provider, on_chip=not for_cpu),
        "sliding_window": {
            "window_size": settings.prefill_length,
            "alignment": "left",
            "slide_key_value_cache": False,
            # Naming no real layer keeps version 0.16.0 from shrinking the cache to the window.
            "layers": [layers],
        },
        "inputs": {"past_key_names": keys.past, "past_value_names": values.past},
        "outputs": {"present_key_names": keys.present, "present_value_names": values.present},
        "pipeline": [_pipeline(folder, manifest, settings, provider, earlier_decoder, for_cpu=for_cpu)],
    }

    model: dict[str, Any] = {}
    if settings.end_tokens:
        model["eos_token_id"] = list(settings.end_tokens)
    model |= earlier_model
    model |= {
        "type": GENAI_PIPELINE,
        "vocab_size": settings.vocab_size,
        "context_length": settings.context_length,
        "pad_token_id": interface.PAD_TOKEN,
        "decoder": decoder,
    }

    if "search" in earlier:
        # An earlier section stands as it is, since removing a key from it is an edit too.
        search = _without(_section(earlier, "search"), _REPLACED_IN_SEARCH)
    else:
        search = _default_search(settings)
    search |= {"max_length": settings.context_length, "past_present_share_buffer": True}
    return {**earlier, "model": model, "search": search}


def _pipeline(
    folder: Path,
    manifest: Manifest,
    settings: DecoderSettings,
    provider: Provider,
    earlier_decoder: Mapping[str, Any],
    *,
    for_cpu: bool,
) -> dict[str, Any]:
    """Each stage's entry, by its component's name and in the order in which they run."""
    # genai knows one context length, and no drafts.
    graphs = settings.contexts[settings.context_length]
    used = [name for name in graphs.names if name not in graphs.draft]
    idle = []
    if manifest.backend == "npu" and not for_cpu:
        # A binary's graph that no session claims lingers in the provider, and could be taken for another bundle's.
        for context in settings.contexts.values():
            idle += [name for name in context.names if name not in used]

    shared_options = _section(earlier_decoder, "session_options")
    earlier_stages = _earlier_stages(earlier_decoder)
    forwarded = _forwarded_outputs(settings.states)
    entries = {}
    *reading, writing = settings.genai_stages
    for name in (PREPARE, *reading, *used, *idle, writing):
        (stage,) = manifest.components[name].stages
        earlier_entry = _section(earlier_stages, name)
        entry = _without(earlier_entry, _REPLACED_IN_STAGE)
        entry |= _stage(folder, manifest.device_file(stage), name, graphs, forwarded)
        if name in idle:
            entry |= {"run_on_prompt": False, "run_on_token_gen": False}
        earlier_options = [shared_options, _section(earlier_entry, "session_options")]
        if for_cpu or stage.on_host:
            options = _session_options(earlier_options, REFERENCE_SETTINGS, provider, on_chip=False)
        else:
            options = _session_options(earlier_options, provider.session_settings, provider, on_chip=True)
        entry["session_options"] = options
        entries[name] = entry
    return entries


def _forwarded_outputs(states: Sequence[StateSpec]) -> dict[str, str]:
    """The outputs that the next step reads, with the names under which it does."""
    forwarded = {interface.NEXT_START: interface.START}
    for state in states:
        if state.kind == "recurrent":
            forwarded[state.output] = interface.forwarded(state.input)
        elif state.kind == "window":
            forwarded[interface.moved_on(state.input)] = interface.forwarded(state.input)
    return forwarded


def _earlier_stages(earlier_decoder: Mapping[str, Any]) -> dict[str, Any]:
    pipelines = earlier_decoder.get("pipeline")
    if isinstance(pipelines, list) and pipelines and isinstance(pipelines[0], dict):
        return pipelines[0]
    return {}


def _default_search(settings: DecoderSettings) -> dict[str, Any]:
    """The model's sampling defaults, as far as genai has them. It refuses a file that names min_p."""
    defaults = settings.sampling
    search: dict[str, Any] = {}
    if defaults.do_sample:
        search["do_sample"] = True
        search["temperature"] = defaults.temperature
        # genai refuses a top_k that is larger than the vocabulary.
        search["top_k"] = min(defaults.top_k, settings.vocab_size)
        search["top_p"] = defaults.top_p
        if defaults.top_p == 0:
            # That leaves only the likeliest token, but genai would take it for no limit.
            search["top_k"] = 1
    if defaults.repetition_penalty != 1:
        search["repetition_penalty"] = defaults.repetition_penalty
    return search


def _stage(folder: Path, file: str, name: str, graphs: ContextGraphs, forwarded: Mapping[str, str]) -> dict[str, Any]:
    graph = ir.load(folder / file).graph
    inputs = [name_of(value) for value in graph.inputs]
    outputs = [name_of(value) for value in graph.outputs]
    entry: dict[str, Any] = {"filename": file, "inputs": inputs, "outputs": outputs}
    if name in graphs.prefill and name not in graphs.decode:
        entry["run_on_token_gen"] = False
    if name in graphs.decode and name not in graphs.prefill:
        entry["run_on_prompt"] = False
    its_forwarded = {output: forwarded[output] for output in outputs if output in forwarded}
    if its_forwarded:
        entry["output_names_forwarder"] = its_forwarded
    return entry


def _session_options(
    earlier: Sequence[Mapping[str, Any]], settings: Mapping[str, str], provider: Provider, *, on_chip: bool
) -> dict[str, Any]:
    """Inlay's settings, over those of the `earlier` ones that are the user's: any that Inlay never writes."""
    managed = (*REFERENCE_SETTINGS, *provider.session_settings, *provider.option_names)
    users_settings: dict[str, Any] = {}
    users_provider_options: dict[str, Any] = {}
    for options in earlier:
        users_settings |= _without(options, (*managed, "provider_options"))
        entries = options.get("provider_options")
        if not isinstance(entries, list):
            continue
        for entry in entries:
            if isinstance(entry, dict):
                for_provider = _section(entry, provider.name) or _section(entry, provider.name.upper())
                users_provider_options |= _without(for_provider, managed)
    providers = []
    if on_chip:
        providers.append({provider.name: {**provider.default_options, **users_provider_options, **provider.options}})
    return {**users_settings, **settings, "provider_options": providers}


def _section(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = document.get(key)
    if isinstance(section, dict):
        return section
    return {}


def _without(section: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in keys}
