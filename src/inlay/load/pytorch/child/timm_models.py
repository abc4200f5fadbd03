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
from inlay.load.pytorch.child.to_onnx import Exportable, TorchTensors, write_onnx
from inlay.load.pytorch.messages import FEATURES, PIXELS, ExportReply, Request


def export_timm(request: Request) -> ExportReply:
    folder = Path(request.path)
    config = read_json_object(folder / CONFIG)
    settings = config["pretrained_cfg"]
    architecture = config["architecture"]
    if architecture not in timm.list_models():  # `create_model` would also take the address of another model.
        raise InputError(f'timm {timm.__version__} has no architecture "{architecture}".', "upgrade timm")
    channels, *own_size = settings["input_size"]
    arguments: dict[str, Any] = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    arguments |= {"in_chans": channels, **config.get("model_args", {})}
    make_model = timm.models.model_entrypoint(architecture)
    model: Any = make_model(pretrained=False, pretrained_cfg=settings, **arguments)
    model.load_state_dict(safetensors.torch.load_file(folder / SINGLE_FILE))

    stated = None
    if request.wanted.reads_preprocessing:
        stated = from_timm(settings, request.name)
    if stated and channels == 3:
        data_config = timm.data.resolve_data_config(pretrained_cfg=settings)
        transform = timm.data.create_transform(**data_config)
        check_preprocessing(request.name, stated, channels, transform)

    def call(inputs: TorchTensors) -> TorchTensors:
        if FEATURES in request.wanted.outputs:
            features = model.forward_features(inputs[PIXELS])
            return {FEATURES: model.forward_head(features, pre_logits=True)}
        return {"logits": model(inputs[PIXELS])}

    size = request.wanted.image_size or (own_size[0], own_size[1])
    examples = example_photos(request.name, channels, size)
    write_onnx(Exportable(request.name, model.eval(), call, examples), Path.cwd())
    return ExportReply(images=stated, labels=_labels(config))


def _labels(config: dict[str, Any]) -> dict[int, str]:
    """The config's own, or those of the part of ImageNet that has so many classes."""
    names = label_names(config)
    if names:
        return names
    subset = timm.data.infer_imagenet_subset({"num_classes": config.get("num_classes")})
    if subset is None:
        return {}
    classes = timm.data.ImageNetInfo(subset)
    return {index: classes.index_to_description(index) for index in range(classes.num_classes())}
