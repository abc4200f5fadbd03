"""Bring the manifest of an earlier format up to today's, in memory. No file of the bundle changes."""

import copy
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

Document = dict[str, Any]
# No release built more. A damaged count must not keep the migration busy.
_MOST_LAYERS = 4096


def migrated(document: Document) -> Document:
    """The manifest in today's format. Fields that this release does not know move with their record.

    A damaged document raises KeyError, TypeError, AttributeError or ValueError.
    """
    if document["format"] == 1:
        document = from_format_1(document)
    if document["format"] == 2:
        document = from_format_2(document)
    return document


def from_format_2(document: Document) -> Document:
    """Format 2 held one model, and said of the whole bundle what is true of that model."""
    document = copy.deepcopy(document)
    shares_weights = document.pop("shares_weights", False)
    name = "decoder" if shares_weights else "model"
    model = {
        "components": list(document["components"]),
        "precision": document["precision"],
        "bits_per_weight": document.pop("bits_per_weight", None),
        "weights": "portable/weights.data",
        "shares_weights": shares_weights,
    }
    task = document["task"]
    if task["name"] == "text-generation":
        task["states"] = _language_model_states(task)
    elif task["name"] == "speech-to-text":
        task["states"] = _speech_states(task)
    return document | {"format": 3, "models": {name: model}}


def _language_model_states(task: Document) -> list[Document]:
    """Take the sizes of the cache out of the task's settings. Every layer had the same keys and values."""
    shape = [1, task.pop("kv_heads"), "context", task.pop("head_size")]
    dtype = task.pop("cache_dtype")
    key_layout = "rows"
    if task.pop("keys_are_columns", False):
        key_layout = "columns_declared_as_rows"
    states = []
    for layer in _layers(task):
        states.append(_state("full_cache", f"past_k{layer}", f"new_k{layer}", shape, dtype, key_layout))
        states.append(_state("full_cache", f"past_v{layer}", f"new_v{layer}", shape, dtype, "rows"))
    return states


def _speech_states(task: Document) -> list[Document]:
    """Likewise for Whisper. Its cached keys always lay as columns, but the first graphs declared them as rows."""
    heads = task.pop("heads")
    size = task.pop("head_size")
    dtype = task.pop("cache_dtype")
    positions = task["positions"]
    value_shape = [1, heads, "context", size]
    if task.pop("declares_key_columns", False):
        key_shape = [1, heads, size, "context"]
        key_layout = "columns"
    else:
        key_shape = value_shape
        key_layout = "columns_declared_as_rows"
    states = []
    for layer in _layers(task):
        cross_keys = f"cross_k{layer}"
        cross_values = f"cross_v{layer}"
        states += [
            _state("full_cache", f"past_k{layer}", f"new_k{layer}", key_shape, dtype, key_layout),
            _state("full_cache", f"past_v{layer}", f"new_v{layer}", value_shape, dtype, "rows"),
            _state("cross_attention", cross_keys, cross_keys, [1, heads, size, positions], dtype, "columns"),
            _state("cross_attention", cross_values, cross_values, [1, heads, positions, size], dtype, "rows"),
        ]
    return states


def _layers(task: Document) -> range:
    count = task.pop("layers")
    if count > _MOST_LAYERS:
        raise ValueError(f'"layers" is {count}')
    return range(count)


def _state(kind: str, input_name: str, output_name: str, shape: list[Any], dtype: str, layout: str) -> Document:
    return {
        "kind": kind,
        "input": input_name,
        "output": output_name,
        "shape": shape,
        "dtype": dtype,
        "layout": layout,
        "zero_point": 0,
    }


def from_format_1(document: Document) -> Document:
    """Turn format 1's "llm" or "network" into a task and components."""
    document = copy.deepcopy(document)
    llm = document.pop("llm", None)
    network = document.pop("network", None)
    if (llm is None) == (network is None):
        raise ValueError('"llm" is missing and so is "network", or both are there')
    document["format"] = 2
    if llm is None:
        return document | _from_network(network)
    return document | _from_llm(llm, document["source"])


def _from_llm(llm: Document, source: Document) -> Document:
    components: Document = {}

    def add(stage: Document, other_fields: Document) -> str:
        name = PureWindowsPath(stage["portable"]).stem
        components[name] = {**other_fields, "source": source, "stages": [stage]}
        return name

    def add_graphs(parts: Sequence[Document], kind: str) -> list[str]:
        names = []
        for part in parts:
            stage = {**part[kind], "binary": part["binary"]}
            names.append(add(stage, _without(part, "binary", "prefill", "decode")))
        return names

    add({"portable": llm.pop("prepare"), "on_host": True}, {})
    longest = (llm.pop("context_length"), llm.pop("parts"))
    shorter = sorted(llm.pop("shorter_contexts", {}).items(), key=lambda item: -int(item[0]))
    contexts = {}
    for length, parts in [longest, *shorter]:
        contexts[int(length)] = {"prefill": add_graphs(parts, "prefill"), "decode": add_graphs(parts, "decode")}
    add({"portable": llm.pop("write"), "on_host": True}, {})
    window_head = llm.pop("window_head", None)
    if window_head:
        add({"portable": window_head}, {})
    return {
        "bits_per_weight": llm.pop("bits_per_weight", None),
        "task": {"name": "text-generation", **llm, "contexts": contexts},
        "components": components,
        "shares_weights": True,
    }


def _from_network(network: Document) -> Document:
    binary = network.pop("binary")
    components = {}
    for graph in network.pop("graphs"):
        stages = []
        for stage in graph["stages"]:
            if isinstance(stage, str):
                stages.append({"portable": stage, "on_host": True})
            else:
                stages.append({**stage, "binary": binary or stage["compiled"]})
        graph["stages"] = stages
        tflite = graph.pop("tflite", None)
        if tflite:
            graph["placement"] = {
                "npu_nodes": tflite.pop("npu_operators"),
                "cpu_nodes": len(tflite["fallbacks"]),
                "partitions": tflite.pop("partitions"),
                "fallbacks": tflite.pop("fallbacks"),
            }
            graph["estimate"] = tflite.pop("estimate", None)
            graph["vendor"] = tflite
        components[graph["name"]] = _without(graph, "name")
    return {"task": {"name": "tensors"}, "components": components, "changes": network}


def _without(record: Document, *keys: str) -> Document:
    return {key: value for key, value in record.items() if key not in keys}
