"""Export a checkpoint of `transformers`, which is also what sentence-transformers keeps."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from inlay.errors import InputError
from inlay.files import read_json_object
from inlay.load.models.source import CONFIG
from inlay.load.pytorch.child.photos import example_photos, stated_images
from inlay.load.pytorch.child.sound import example_sounds
from inlay.load.pytorch.child.text import example_text, load_tokenizer, text_reply
from inlay.load.pytorch.child.to_onnx import Exportable, Tensors, write_onnx
from inlay.load.pytorch.messages import FEATURES, OWN_FILES_ONLY, SEQUENCE, ExportReply, Request

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_SOUND_INPUTS = ("input_values", "input_features")
_EXPORT_IT = "export it yourself: as ONNX or .pt2, or with inlay.build(module, example_inputs=...)"


def export_transformers(request: Request) -> ExportReply:
    wanted = request.wanted
    model, missing_weights = _load(request)
    has_pooler = not any("pooler." in name for name in missing_weights)
    tower = getattr(model, "get_image_features" if wanted.takes == "photos" else "get_text_features", None)
    run: Callable[..., Any] = (tower or model.base_model) if FEATURES in wanted.outputs else model

    def call(inputs: Tensors) -> Tensors:
        result = run(**inputs, return_dict=True)
        if FEATURES in wanted.outputs:
            is_pooled = tower is not None or (wanted.takes == "photos" and has_pooler)
            return {FEATURES: _features(result, is_pooled=is_pooled)}
        tensors = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
        if missing := set(wanted.outputs) - set(tensors):
            raise InputError(f'{request.name} gives no "{min(missing)}", which the task needs.', "name another --task")
        return {name: tensors[name] for name in wanted.outputs or tensors}

    export = functools.partial(Exportable, request.name, model, call, missing_weights=missing_weights)
    if wanted.takes == "photos":
        stated = stated_images(request) if wanted.reads_preprocessing else None
        size = wanted.image_size or (stated.size if stated else None)
        write_onnx(export(example_photos(request.name, getattr(model.config, "num_channels", 3), size)), Path.cwd())
        return ExportReply(images=stated)

    if model.main_input_name in _SOUND_INPUTS:
        if wanted.takes == "text":
            raise InputError(f"{request.name} takes sound, and not text.", "add --task tensors")
        write_onnx(export(*example_sounds(request, model.main_input_name)), Path.cwd())
        return ExportReply()

    tokenizer = load_tokenizer(request)
    taken = inspect.signature(model.forward).parameters
    names = [
        name for name in _TEXT_INPUTS if name in taken and name in (*_TEXT_INPUTS[:2], *tokenizer.model_input_names)
    ]
    if "input_ids" not in names:
        raise InputError(f"{request.name} takes no photos, no text and no sound.", _EXPORT_IT)
    examples = [example_text(tokenizer, names, words, padding) for words, padding in ((5, 3), (9, 0))]
    write_onnx(export(examples, {name: {1: SEQUENCE} for name in names}), Path.cwd())
    return text_reply(tokenizer)


def _load(request: Request) -> tuple[Any, list[str]]:
    """The model, and the names of those weights of its class that the checkpoint lacks."""
    settings = read_json_object(Path(request.path) / CONFIG)
    name = settings["architectures"][0]
    kind: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        if "auto_map" in settings:
            raise InputError(f"{request.name} needs code from its repository, and Inlay runs none.", _EXPORT_IT)
        raise InputError(f'transformers {transformers.__version__} has no "{name}".', "upgrade transformers")
    if "quantization_config" in settings:
        raise InputError(f"{request.name} is quantized already.", "name the float model that it was made from")
    # Eager attention adds its mask to the scores, which is the form that an NPU takes.
    model, report = kind.from_pretrained(
        request.path,
        use_safetensors=True,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **OWN_FILES_ONLY,
    )
    model.config.use_cache = False
    return model.eval(), sorted(report["missing_keys"])


def _features(result: Any, *, is_pooled: bool) -> torch.Tensor:
    """The model's own pooled vector, or else a vector for each token or position, for the task to pool."""
    for name in ("image_embeds", "text_embeds", *["pooler_output"] * is_pooled):
        if isinstance(found := result.get(name), torch.Tensor):
            return found.flatten(1)
    states: torch.Tensor = result["last_hidden_state"]
    return states
