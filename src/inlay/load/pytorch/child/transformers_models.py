"""Export a checkpoint of `transformers`, which is also what sentence-transformers keeps."""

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
from inlay.load.pytorch.child.to_onnx import Exportable, TorchTensors, write_onnx
from inlay.load.pytorch.messages import FEATURES, OWN_FILES_ONLY, SEQUENCE, ExportReply, Request, Wanted

_SOUND_INPUTS = ("input_values", "input_features")
_EXPORT_IT = "export it yourself: as ONNX or .pt2, or with inlay.build(module, example_inputs=...)"


def export_transformers(request: Request) -> ExportReply:
    wanted = request.wanted
    model, missing_weights = _load(request)
    if FEATURES in wanted.outputs:
        call = _call_for_features(model, wanted, missing_weights)
    else:
        call = _call_for_outputs(model, request)

    def export(examples: list[TorchTensors], dynamic: dict[str, dict[int, str]]) -> None:
        exportable = Exportable(request.name, model, call, examples, dynamic, missing_weights=missing_weights)
        write_onnx(exportable, Path.cwd())

    if wanted.takes == "photos":
        stated = None
        size = wanted.image_size
        if wanted.reads_preprocessing:
            stated = stated_images(request)
            size = size or stated.size
        channels = getattr(model.config, "num_channels", 3)
        export(example_photos(request.name, channels, size), {})
        return ExportReply(images=stated)

    if model.main_input_name in _SOUND_INPUTS:
        if wanted.takes == "text":
            raise InputError(f"{request.name} takes sound, and not text.", "add --task tensors")
        examples, dynamic = example_sounds(request, model.main_input_name)
        export(examples, dynamic)
        return ExportReply()

    tokenizer = load_tokenizer(request)
    names = _text_inputs(model, tokenizer)
    if "input_ids" not in names:
        raise InputError(f"{request.name} takes no photos, no text and no sound.", _EXPORT_IT)
    examples = [example_text(tokenizer, names, words=5, padding=3), example_text(tokenizer, names, words=9, padding=0)]
    export(examples, {name: {1: SEQUENCE} for name in names})
    return text_reply(tokenizer)


def _call_for_features(
    model: Any, wanted: Wanted, missing_weights: list[str]
) -> Callable[[TorchTensors], TorchTensors]:
    """Run the model without its head. One that has a tower for photos and one for text runs only the wanted one."""
    if wanted.takes == "photos":
        tower = getattr(model, "get_image_features", None)
        has_pooler = not any("pooler." in name for name in missing_weights)
        is_pooled = tower is not None or has_pooler
    else:
        tower = getattr(model, "get_text_features", None)
        is_pooled = tower is not None
    run = tower or model.base_model

    def call(inputs: TorchTensors) -> TorchTensors:
        result = run(**inputs, return_dict=True)
        return {FEATURES: _features(result, is_pooled=is_pooled)}

    return call


def _call_for_outputs(model: Any, request: Request) -> Callable[[TorchTensors], TorchTensors]:
    """Run the whole model, for the outputs that are wanted, or else for all."""
    wanted_names = request.wanted.outputs

    def call(inputs: TorchTensors) -> TorchTensors:
        result = model(**inputs, return_dict=True)
        tensors = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
        if not wanted_names:
            return tensors
        missing = set(wanted_names) - set(tensors)
        if missing:
            raise InputError(f'{request.name} gives no "{min(missing)}", which the task needs.', "name another --task")
        return {name: tensors[name] for name in wanted_names}

    return call


def _text_inputs(model: Any, tokenizer: Any) -> list[str]:
    names = ["input_ids", "attention_mask"]
    if "token_type_ids" in tokenizer.model_input_names:
        names.append("token_type_ids")
    parameters = inspect.signature(model.forward).parameters
    return [name for name in names if name in parameters]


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
    names = ["image_embeds", "text_embeds"]
    if is_pooled:
        names.append("pooler_output")
    for name in names:
        found = result.get(name)
        if isinstance(found, torch.Tensor):
            return found.flatten(1)
    states: torch.Tensor = result["last_hidden_state"]
    return states
