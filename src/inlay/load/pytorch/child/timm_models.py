"""Export a checkpoint of `timm`."""

from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import timm.data

from inlay.errors import InputError
from inlay.files import read_json_object
from inlay.load.models.checkpoint import SINGLE_FILE
from inlay.load.models.source import CONFIG
from inlay.load.models.timm_config import from_timm, label_names
from inlay.load.pytorch.child.photos import check_preprocessing, example_photos
from inlay.load.pytorch.child.to_onnx import Exportable, Tensors, write_onnx
from inlay.load.pytorch.messages import FEATURES, PIXELS, ExportReply, Request


def export_timm(request: Request) -> ExportReply:
    folder = Path(request.path)
    config = read_json_object(folder / CONFIG)
    settings = config["pretrained_cfg"]
    architecture = config["architecture"]
    if architecture not in timm.list_models():  # `create_model` would also take the address of another model.
        raise InputError(f'timm {timm.__version__} has no architecture "{architecture}".', "upgrade timm")
    colours, *own_size = settings["input_size"]
    arguments: dict[str, Any] = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    arguments |= {"in_chans": colours, **config.get("model_args", {})}
    model: Any = timm.models.model_entrypoint(architecture)(pretrained=False, pretrained_cfg=settings, **arguments)
    model.load_state_dict(safetensors.torch.load_file(folder / SINGLE_FILE))

    stated = from_timm(settings, request.name) if request.wanted.reads_preprocessing else None
    if stated and colours == 3:
        transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=settings))
        check_preprocessing(request.name, stated, colours, transform)

    def call(inputs: Tensors) -> Tensors:
        if FEATURES in request.wanted.outputs:
            return {FEATURES: model.forward_head(model.forward_features(inputs[PIXELS]), pre_logits=True)}
        return {"logits": model(inputs[PIXELS])}

    examples = example_photos(request.name, colours, request.wanted.image_size or (own_size[0], own_size[1]))
    write_onnx(Exportable(request.name, model.eval(), call, examples), Path.cwd())
    return ExportReply(images=stated, labels=_labels(config))


def _labels(config: dict[str, Any]) -> dict[int, str]:
    """The config's own, or those of the part of ImageNet that has so many classes."""
    if names := label_names(config):
        return names
    subset = timm.data.infer_imagenet_subset({"num_classes": config.get("num_classes")})
    if subset is None:
        return {}
    classes = timm.data.ImageNetInfo(subset)
    return {index: classes.index_to_description(index) for index in range(classes.num_classes())}
