"""What `transformers` or `timm` makes of photo files, from their bytes to the answer."""

import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from inlay.load.pytorch.messages import OWN_FILES_ONLY
from inlay.load.pytorch.questions import LibraryQuestion, LibraryReply, described

Inputs = dict[str, torch.Tensor]
_LOWEST_BOX_SCORE = 0.15


def answer(question: LibraryQuestion) -> LibraryReply:
    """For each photo: its input's `shape`, a grid of its pixels, and its `answer` or else an `error`.

    The last item is the answer to the pixels that the question gives, which leaves the preprocessing out.
    """
    details = question.details
    if importlib.util.find_spec("pillow_heif"):  # Whoever gives the libraries HEIC photos has to do this too.
        importlib.import_module("pillow_heif").register_heif_opener()
    library: _Timm | _Transformers
    if question.packages[0] == "timm":
        library = _Timm(question)
    else:
        library = _Transformers(question)
    items: list[dict[str, Any]] = []
    arrays = {}

    def attempt(step: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
        try:
            with torch.no_grad():
                return step(*arguments)
        except Exception as error:  # The libraries' errors have no common base.
            return {"error": described(error, question.path, *details["photos"])}

    def predict(inputs: Inputs, size: tuple[int, int]) -> dict[str, Any]:
        return {"answer": library.predict(inputs, size)}

    def from_file(file: str) -> dict[str, Any]:
        photo = library.open_photo(file)
        inputs = library.preprocess(photo)
        pixels = inputs["pixel_values"].numpy()
        stride = details["stride"]
        arrays[str(len(items))] = pixels[..., ::stride, ::stride].copy()
        if details["task"] == "semantic-segmentation":  # The library lays the mask of a crop over the whole photo.
            return {"shape": pixels.shape}
        return {"shape": pixels.shape, **attempt(predict, inputs, photo.size)}

    for file in details["photos"]:
        items.append(attempt(from_file, file))
    given = torch.from_numpy(np.load(details["pixels"]))
    height, width = given.shape[-2:]
    items.append(attempt(predict, {"pixel_values": given}, (width, height)))
    return LibraryReply({"items": items}, arrays)


class _Transformers:
    def __init__(self, question: LibraryQuestion) -> None:
        import transformers  # A model of timm's does not need it.

        from inlay.load.pytorch.child.published import load_published, number_the_labels

        self._question = question
        self._task = question.details["task"]
        needed = "logits"
        if self._task == "image-features":
            needed = "last_hidden_state"
        self._model, missing_weights = load_published(question, needed)
        self._has_pooler = not any("pooler." in name for name in missing_weights)
        self._labels = number_the_labels(self._model)
        self._processor: Any = None
        self._auto_processor: Any = transformers.AutoImageProcessor

    @property
    def processor(self) -> Any:
        """It is loaded late, as the model can still answer for given pixels where this fails."""
        if self._processor is None:
            # The other backend resizes in floating point, and so rounds a pixel otherwise now and then.
            self._processor = self._auto_processor.from_pretrained(self._question.path, backend="pil", **OWN_FILES_ONLY)
        return self._processor

    def open_photo(self, file: str) -> Image.Image:
        from transformers.image_utils import load_image

        if getattr(self.processor, "do_convert_rgb", False):  # It lays a transparent photo on white by itself.
            return ImageOps.exif_transpose(Image.open(file))
        photo: Image.Image = load_image(str(Path(file).absolute()))
        return photo

    def preprocess(self, photo: Image.Image) -> Inputs:
        return dict(self.processor(images=photo, return_tensors="pt"))

    def predict(self, inputs: Inputs, size: tuple[int, int]) -> dict[str, Any]:
        if self._task == "image-classification":
            return self._classify(inputs)
        if self._task == "object-detection":
            return self._detect(inputs, size)
        if self._task == "semantic-segmentation":
            return self._segment(inputs, size)
        return self._embed(inputs)

    def _classify(self, inputs: Inputs) -> dict[str, Any]:
        from transformers.pipelines.image_classification import ImageClassificationPipeline

        from inlay.load.pytorch.child.published import label_scores

        pipeline: Any = ImageClassificationPipeline(model=self._model, device="cpu")
        ranked = pipeline.postprocess(self._model(**inputs), top_k=len(self._labels))
        return label_scores(ranked, self._labels)

    def _detect(self, inputs: Inputs, size: tuple[int, int]) -> dict[str, Any]:
        width, height = size
        outputs = self._model(**inputs)
        (found,) = self.processor.post_process_object_detection(outputs, _LOWEST_BOX_SCORE, [(height, width)])
        boxes = []
        for label, score, box in zip(found["labels"], found["scores"], found["boxes"], strict=True):
            boxes.append({"label": self._labels[label], "score": score.item(), "box": box.tolist()})
        return {"boxes": boxes}

    def _segment(self, inputs: Inputs, size: tuple[int, int]) -> dict[str, Any]:
        width, height = size
        (labels,) = self.processor.post_process_semantic_segmentation(self._model(**inputs), [(height, width)])
        shares: dict[str, float] = {}
        for index, area in enumerate(labels.flatten().bincount().tolist()):
            shares[self._labels[index]] = shares.get(self._labels[index], 0) + area / labels.numel()
        return {"shares": shares}

    def _embed(self, inputs: Inputs) -> dict[str, Any]:
        run = getattr(self._model, "get_image_features", self._model.base_model)
        outputs = dict(run(pixel_values=inputs["pixel_values"]))
        if not self._has_pooler:  # The library has made one up, with random weights.
            outputs.pop("pooler_output")
        return _photo_vector(outputs)


class _Timm:
    def __init__(self, question: LibraryQuestion) -> None:
        import timm
        import timm.data

        self._is_classifier = question.details["task"] == "image-classification"
        self._onnx: Any = None
        onnx_file = question.details["onnx"]
        if onnx_file:
            from inlay.load.pytorch.child.published import OnnxRun

            self._onnx = OnnxRun(f"{question.path}/{onnx_file}")
            settings = json.loads(Path(question.path, "config.json").read_bytes())["pretrained_cfg"]
        else:
            self._model: Any = timm.create_model(f"local-dir:{question.path}", pretrained=True).eval()
            settings = self._model.pretrained_cfg
        data_config = timm.data.resolve_data_config(pretrained_cfg=settings)
        self._mode = "RGB"
        if data_config["input_size"][0] == 1:
            self._mode = "L"
        self._transform = timm.data.create_transform(**data_config)

    def open_photo(self, file: str) -> Image.Image:
        """timm leaves it to its users to open a photo, and to turn it upright."""
        return ImageOps.exif_transpose(Image.open(file)).convert(self._mode)

    def preprocess(self, photo: Image.Image) -> Inputs:
        return {"pixel_values": self._transform(photo).unsqueeze(0)}

    def predict(self, inputs: Inputs, size: tuple[int, int]) -> dict[str, Any]:
        pixels = inputs["pixel_values"]
        if self._onnx:
            outputs = self._onnx(inputs)
        elif self._is_classifier:
            outputs = {"logits": self._model(pixels)}
        else:
            features = self._model.forward_features(pixels)
            outputs = {"pooler_output": self._model.forward_head(features, pre_logits=True)}
        if not self._is_classifier:
            return _photo_vector(outputs)
        logits = _preferred_output(outputs, "logits")[0]
        if len(logits) == 1:
            scores = logits.sigmoid()
        else:
            scores = logits.softmax(-1)
        return {"scores": scores.tolist(), "labels": None}  # A model of timm's gives no names with its scores.


def _preferred_output(outputs: dict[str, torch.Tensor], *names: str) -> torch.Tensor:
    """The first of these outputs that the model has, or else its first of all."""
    for name in names:
        if name in outputs:
            return outputs[name]
    return next(iter(outputs.values()))


def _photo_vector(outputs: dict[str, torch.Tensor]) -> dict[str, Any]:
    """The vector that the model pools itself, or else its class token, or the mean of its feature map."""
    features = _preferred_output(outputs, "image_embeds", "pooler_output", "last_hidden_state")[0]
    if features.ndim == 3:
        features = features.mean((1, 2))
    elif features.ndim == 2:
        features = features[0]
    return {"embedding": features.tolist()}
