"""Score the zoo's vision models on photos, against their own libraries.

The photos' names start with their ImageNet class. A YOLO's reference is Ultralytics' own predictor, which Inlay does
not depend on: `pip install ultralytics`.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

import inlay
from inlay.bundle.folder import Bundle
from inlay.load.models.pretrained import find_pretrained
from inlay.load.pytorch.child.torchvision_import import import_torchvision
from inlay.load.samples.dataset import spread
from inlay.tasks.object_detection.detections import LEAST_IOU, iou

# The bundle must find the boxes to which the library gives this score.
LEAST_SCORE = 0.6
EMULATED = 20


def predictor(model: Path) -> Callable:
    """Ultralytics' predictor, which is told neither to install anything nor to report its use."""
    os.environ |= {"YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true", "YOLO_VERBOSE": "false"}
    os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())
    import_torchvision()
    import torchvision
    import ultralytics
    from ultralytics.utils.nms import TorchNMS

    # Its own suppression stands in for torchvision's, which does not load beside a CPU build of PyTorch.
    torchvision.ops.nms = TorchNMS.nms
    return ultralytics.YOLO(model)


class PhotoScorer:
    def __init__(self, cache: Path, photos: Path | None) -> None:
        self.cache = cache
        self.folder = photos and photos / "test"

    @property
    def photos(self) -> list[Path]:
        return sorted(self.folder.iterdir())

    def data_digest(self) -> str | None:
        if self.folder is None:
            return None
        return hashlib.sha256(b"".join(photo.read_bytes() for photo in self.photos)).hexdigest()

    def download(self, model: str) -> None:
        if published := find_pretrained(model, None):
            published.weight_files()

    def loss(self, folder: Path) -> dict:
        manifest = Bundle.open(folder).manifest
        if manifest.task.name == "semantic-segmentation":
            # The file is its own reference, as its preprocessing is in no library.
            result = inlay.verify(folder, input=self.folder, on="cpu")
            return {"text": f"{result.task.metric} {result.task.value:.1%} with the file, `{result.verdict}`"}

        with inlay.Session(folder, on="cpu") as session:
            answers = [session.predict(photo) for photo in self.photos]
        if manifest.task.name == "object-detection":
            return self._boxes_found(answers, self._saved(manifest.source.name, self._librarys_boxes))
        truth = [int(photo.name[:3]) for photo in self.photos]
        theirs = self._saved(manifest.source.name, self._librarys_classes)
        labels = manifest.task.labels
        right = sum(answer["label"] == labels[index] for answer, index in zip(answers, truth, strict=True))
        same = sum(answer["label"] == labels[index] for answer, index in zip(answers, theirs, strict=True))
        right_in_float = sum(np.equal(theirs, truth))
        return {"text": f"{right} of {len(truth)} labels (float {right_in_float}); {same} are float's"}

    def _boxes_found(self, answers: list[dict], expected: list[list[dict]]) -> dict:
        found = []
        added = 0
        for answer, boxes in zip(answers, expected, strict=True):
            found += [is_among(box, answer["boxes"]) for box in boxes if box["score"] >= LEAST_SCORE]
            added += sum(not is_among(box, boxes) for box in answer["boxes"] if box["score"] >= LEAST_SCORE)
        return {"text": f"{sum(found)} of the predictor's {len(found)} boxes, and {added} others"}

    def _saved(self, model: str, work_out: Callable[[str], list]) -> list:
        path = self.cache / f"{Path(model).name}-{self.data_digest()[:12]}.json"
        if not path.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(work_out(model)), encoding="utf-8")
        return json.loads(path.read_text(encoding="utf-8"))

    def _librarys_boxes(self, model: str) -> list[list[dict]]:
        predict = predictor(Path(model))
        return [boxes_of(predict(photo)[0]) for photo in self.photos]

    def _librarys_classes(self, model: str) -> list[int]:
        import_torchvision()
        import timm
        import torch
        import transformers

        pictures = [Image.open(photo).convert("RGB") for photo in self.photos]
        with torch.no_grad():
            if find_pretrained(model, None).is_timm:
                network = timm.create_model(f"hf-hub:{model}", pretrained=True).eval()
                transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
                return [int(network(transform(picture)[None]).argmax()) for picture in pictures]
            network = transformers.AutoModelForImageClassification.from_pretrained(model)
            processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
            return [int(network(**processor(picture, return_tensors="pt")).logits.argmax()) for picture in pictures]

    def emulator(self, folder: Path) -> dict:
        with tempfile.TemporaryDirectory() as scratch:
            for photo in spread(self.photos, EMULATED):
                shutil.copy(photo, scratch)
            emulated, on_cpu = [inlay.verify(folder, input=scratch, on=place).task for place in ("emulator", "cpu")]
        return {"text": f"{emulated.metric} {emulated.value:.1%} (CPU {on_cpu.value:.1%}), {EMULATED} photos"}

    def describe_loss(self, loss: dict) -> str:
        return loss["text"]

    def describe_emulator(self, scores: dict) -> str:
        return scores["text"]

    def describe_cycles(self, bench: dict) -> str:
        return f"{bench['estimate']['cycles'] / 1e6:.3f} M"


def boxes_of(result: object) -> list[dict]:
    """One of the predictor's results, in the form of Inlay's."""
    boxes = []
    for *corners, score, label in result.boxes.data.tolist():
        boxes.append({"label": result.names[int(label)], "score": score, "box": corners})
    return boxes


def is_among(wanted: dict, given: list[dict]) -> bool:
    alike = [other["box"] for other in given if other["label"] == wanted["label"]]
    return bool(alike) and bool(iou(np.array([wanted["box"]]), np.array(alike)).max() >= LEAST_IOU)
