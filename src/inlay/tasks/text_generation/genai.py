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
from inlay.tasklib.generation.settings import PREPARE, WRITE, ContextGraphs, DecoderSettings

# What describes the graph that the pipeline replaces, or a way to run it that static graphs rule out.
_REPLACED_IN_DECODER = ("filename", "inputs", "outputs", "sliding_window", "pipeline", "session_options")
_REPLACED_IN_STAGE = ("run_on_prompt", "run_on_token_gen", "session_options")
_REPLACED_IN_SEARCH = ("chunk_size",)


def genai_config(
    folder: Path, manifest: Manifest, provider: Provider, earlier: Mapping[str, Any], *, for_cpu: bool
) -> dict[str, Any]:
    """The config of the bundle in `folder`. Whatever `earlier` holds beyond the pipeline, such as search settings or a
    power mode, is kept."""
    settings = DecoderSettings.of_manifest(manifest)
    graphs = settings.contexts[settings.context_length]  # genai knows one context length
    model = _section(earlier, "model")
    decoder = _section(model, "decoder")
    shared = _section(decoder, "session_options")
    listed = decoder.get("pipeline")
    earlier_stages = listed[0] if isinstance(listed, list) and listed and isinstance(listed[0], dict) else {}
    stages = {}
    used = [name for name in graphs.names if name not in graphs.draft]
    # A binary's graph that no session claims lingers in the provider, and could be taken for another bundle's.
    idle = [name for each in settings.contexts.values() for name in each.names if name not in used]
    for name in (PREPARE, *used, *(idle if manifest.backend == "npu" and not for_cpu else ()), WRITE):
        (stage,) = manifest.components[name].stages
        on_chip = not for_cpu and not stage.on_host
        own = _section(earlier_stages, name)
        stages[name] = _without(own, _REPLACED_IN_STAGE) | _stage(folder, manifest.device_file(stage), name, graphs)
        if name in idle:
            stages[name] |= {"run_on_prompt": False, "run_on_token_gen": False}
        stages[name]["session_options"] = _session_options(
            [shared, _section(own, "session_options")],
            provider.session_settings if on_chip else REFERENCE_SETTINGS,
            provider,
            on_chip=on_chip,
        )
    # An earlier section stands as it is, since removing a key from it is an edit too.
    search = _section(earlier, "search") if "search" in earlier else _default_search(settings)
    keys = interface.CacheTensor("k", "%d")
    values = interface.CacheTensor("v", "%d")
    return {
        **earlier,
        "model": {
            **({"eos_token_id": list(settings.end_tokens)} if settings.end_tokens else {}),
            **model,
            "type": GENAI_PIPELINE,
            "vocab_size": settings.vocab_size,
            "context_length": settings.context_length,
            "pad_token_id": interface.PAD_TOKEN,
            "decoder": {
                **_without(decoder, _REPLACED_IN_DECODER),
                "head_size": settings.head_size,
                "num_key_value_heads": settings.kv_heads,
                "num_hidden_layers": settings.layers,
                # No stage runs with these, but it is here that genai looks to tell the GPU from the NPU.
                "session_options": _session_options([shared], {}, provider, on_chip=not for_cpu),
                "sliding_window": {
                    "window_size": settings.prefill_length,
                    "alignment": "left",
                    "slide_key_value_cache": False,
                    # Naming no real layer keeps version 0.16.0 from shrinking the cache to the window.
                    "layers": [settings.layers],
                },
                "inputs": {"past_key_names": keys.past, "past_value_names": values.past},
                "outputs": {"present_key_names": keys.present, "present_value_names": values.present},
                "pipeline": [stages],
            },
        },
        "search": {
            **_without(search, _REPLACED_IN_SEARCH),
            "max_length": settings.context_length,
            "past_present_share_buffer": True,
        },
    }


def _default_search(settings: DecoderSettings) -> dict[str, Any]:
    """The model's sampling defaults, as far as genai has them. It refuses a file that names min_p."""
    defaults = settings.sampling
    search: dict[str, Any] = {}
    if defaults.do_sample:
        search["do_sample"] = True
        search["temperature"] = defaults.temperature
        search["top_k"] = min(defaults.top_k, settings.vocab_size)  # genai refuses a larger one.
        search["top_p"] = defaults.top_p
        if defaults.top_p == 0:  # That leaves only the likeliest token, but genai would take it for no limit.
            search["top_k"] = 1
    if defaults.repetition_penalty != 1:
        search["repetition_penalty"] = defaults.repetition_penalty
    return search


def _stage(folder: Path, file: str, name: str, graphs: ContextGraphs) -> dict[str, Any]:
    graph = ir.load(folder / file).graph
    outputs = list(map(name_of, graph.outputs))
    entry: dict[str, Any] = {"filename": file, "inputs": list(map(name_of, graph.inputs)), "outputs": outputs}
    if (name in graphs.prefill) != (name in graphs.decode):
        entry["run_on_token_gen" if name in graphs.prefill else "run_on_prompt"] = False
    if interface.NEXT_START in outputs:
        entry["output_names_forwarder"] = {interface.NEXT_START: interface.START}
    return entry


def _session_options(
    earlier: Sequence[Mapping[str, Any]], settings: Mapping[str, str], provider: Provider, *, on_chip: bool
) -> dict[str, Any]:
    """Inlay's settings, over those of the `earlier` ones that are the user's: any that Inlay never writes."""
    managed = (*REFERENCE_SETTINGS, *provider.session_settings, *provider.option_names)
    kept: dict[str, Any] = {}
    kept_options: dict[str, Any] = {}
    for options in earlier:
        kept |= _without(options, (*managed, "provider_options"))
        listed = options.get("provider_options")
        for entry in listed if isinstance(listed, list) else []:
            if isinstance(entry, dict):
                kept_options |= _without(
                    _section(entry, provider.name) or _section(entry, provider.name.upper()), managed
                )
    providers = [{provider.name: {**provider.default_options, **kept_options, **provider.options}}] if on_chip else []
    return {**kept, **settings, "provider_options": providers}


def _section(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = document.get(key)
    return section if isinstance(section, dict) else {}


def _without(section: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in keys}
