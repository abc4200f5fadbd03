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
from job import Cells, Job

TEST_PHOTOS = "photos/test"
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


def loss(job: Job) -> Cells:
    manifest = Bundle.open(job.bundle).manifest
    if manifest.task.name == "semantic-segmentation":
        # The file is its own reference, as its preprocessing is in no library.
        result = inlay.verify(job.bundle, input=job.data / TEST_PHOTOS, on="cpu")
        return {"Against float": f"{result.task.value:.1%} of the mask"}

    photos = _photos(job)
    with inlay.Session(job.bundle, on="cpu") as session:
        answers = [session.predict(photo) for photo in photos]
    if manifest.task.name == "object-detection":
        return {"Against float": _boxes_found(answers, _saved(job, manifest.source.name, _librarys_boxes))}
    truth = [int(photo.name[:3]) for photo in photos]
    theirs = _saved(job, manifest.source.name, _librarys_classes)
    labels = manifest.task.labels
    right = sum(answer["label"] == labels[index] for answer, index in zip(answers, truth, strict=True))
    return {"Against float": f"{right} of {len(truth)} labels are true; float has {sum(np.equal(theirs, truth))}"}


def emulator(job: Job) -> Cells:
    with tempfile.TemporaryDirectory() as scratch:
        for photo in spread(_photos(job), EMULATED):
            shutil.copy(photo, scratch)
        emulated, on_cpu = [inlay.verify(job.bundle, input=scratch, on=place).task for place in ("emulator", "cpu")]
    return {"Emulator": f"{emulated.value:.0%} ({on_cpu.value:.0%})"}


def _photos(job: Job) -> list[Path]:
    return sorted((job.data / TEST_PHOTOS).iterdir())


def _boxes_found(answers: list[dict], expected: list[list[dict]]) -> str:
    found = []
    added = 0
    for answer, boxes in zip(answers, expected, strict=True):
        found += [is_among(box, answer["boxes"]) for box in boxes if box["score"] >= LEAST_SCORE]
        added += sum(not is_among(box, boxes) for box in answer["boxes"] if box["score"] >= LEAST_SCORE)
    return f"{sum(found)} of {len(found)} boxes, and {added} more"


def _saved(job: Job, model: str, work_out: Callable[[str, list[Path]], list]) -> list:
    """The library's answers, which the rows of one model share."""
    photos = _photos(job)
    digest = hashlib.sha256(b"".join(photo.read_bytes() for photo in photos)).hexdigest()
    path = job.work / "answers" / f"{Path(model).name}-{digest[:12]}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(work_out(model, photos)), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def _librarys_boxes(model: str, photos: list[Path]) -> list[list[dict]]:
    predict = predictor(Path(model))
    return [boxes_of(predict(photo)[0]) for photo in photos]


def _librarys_classes(model: str, photos: list[Path]) -> list[int]:
    import_torchvision()
    import timm
    import torch
    import transformers

    pictures = [Image.open(photo).convert("RGB") for photo in photos]
    with torch.no_grad():
        if find_pretrained(model, None).is_timm:
            network = timm.create_model(f"hf-hub:{model}", pretrained=True).eval()
            transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
            return [int(network(transform(picture)[None]).argmax()) for picture in pictures]
        network = transformers.AutoModelForImageClassification.from_pretrained(model)
        processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
        return [int(network(**processor(picture, return_tensors="pt")).logits.argmax()) for picture in pictures]


def boxes_of(result: object) -> list[dict]:
    """One of the predictor's results, in the form of Inlay's."""
    boxes = []
    for *corners, score, label in result.boxes.data.tolist():
        boxes.append({"label": result.names[int(label)], "score": score, "box": corners})
    return boxes


def is_among(wanted: dict, given: list[dict]) -> bool:
    alike = [other["box"] for other in given if other["label"] == wanted["label"]]
    return bool(alike) and bool(iou(np.array([wanted["box"]]), np.array(alike)).max() >= LEAST_IOU)
