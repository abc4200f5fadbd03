"""Hold each kind of YOLO export to Ultralytics' own predictor, from the photo's file to the answer.

    python benchmarks/yolo_heads.py WORK PHOTOS [NAME...]

It needs `pip install ultralytics`. The weights are random, as no trained ones of these kinds are at hand, so this
proves the letterbox, the decoding and the suppression, and nothing about accuracy. The bundles are fp16.
"""

import argparse
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import inlay
from inlay.report.terminal import table
from inlay.tasks.object_detection.detections import iou
from zoo_photos import boxes_of, predictor

SIZE = [192, 256]
PHOTOS = 8
# Boxes from this score up must be found. Those near the predictor's limit of 0.25 may fall on either side of it.
LEAST_SCORE = 0.3
EXPORTS = {
    "yolov8n": {},
    "yolo11n-dynamic": {"dynamic": True},
    "yolov10n": {},
    "yolo26n": {"nms": False},
    "yolo11n-pose": {},
    "yolo26n-pose": {"nms": False},
    "yolo11n-seg": {},
    "yolo26n-seg": {"nms": False},
    "yolo11n-cls": {},
}


def export(name: str, photos: list[Path], work: Path) -> Path:
    """The norms take their statistics from the photos, or every photo would give the same result."""
    import torch

    path = work / f"{name}.onnx"
    if path.exists():
        return path
    torch.manual_seed(0)
    model = predictor(Path(f"{name.removesuffix('-dynamic')}.yaml"))
    network = model.model
    batch = np.stack([np.asarray(Image.open(photo).convert("RGB").resize(SIZE[::-1])) for photo in photos])
    for key, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # Where its activations are far from linear, a random network magnifies every rounding.
            module.momentum = 1
            torch.nn.init.constant_(module.weight, 0.5)
            torch.nn.init.constant_(module.bias, 1.5)
        elif isinstance(module, torch.nn.Conv2d) and module.bias is not None:
            module.register_forward_hook(_waking(is_for_scores="cv3" in key and "proto" not in key))
    with torch.no_grad():
        network.train()(torch.from_numpy(batch).permute(0, 3, 1, 2) / 255)
    for module in network.modules():
        module._forward_hooks.clear()
    network.eval()
    network.pt_path = str(work / f"{name}.pt")
    size = SIZE[0] if name.endswith("cls") else SIZE
    return Path(shutil.move(model.export(format="onnx", imgsz=size, simplify=False, **EXPORTS[name]), path))


def _waking(*, is_for_scores: bool) -> Callable:
    """A head starts its training with scores near 0. This hook spreads its results, so that it finds a few things."""

    def hook(layer: object, _inputs: object, results: object) -> None:
        mean = results.mean((0, 2, 3))
        gain = 1 / results.std((0, 2, 3))
        layer.weight.mul_(gain[:, None, None, None])
        layer.bias.sub_(mean).mul_(gain)
        if is_for_scores:
            spread = (results - mean[:, None, None]) * gain[:, None, None]
            layer.bias.sub_(spread.amax(1).quantile(0.98) + 0.5)
        else:
            layer.bias.add_(1)

    return hook


def at_twice_the_size(photo: Path, work: Path) -> Path:
    """Halving this copy needs no rounding, in which OpenCV's filter differs from Inlay's by a level."""
    picture = Image.open(photo).convert("RGB")
    picture.thumbnail(SIZE[::-1])
    path = work / f"{photo.stem}.png"
    picture.resize((2 * picture.width, 2 * picture.height), Image.Resampling.NEAREST).save(path)
    return path


def filled(polygon: list, size: tuple[int, int]) -> np.ndarray:
    """It is drawn four times as large, so that no pixel of its outline counts."""
    image = Image.new("1", (4 * size[0], 4 * size[1]))
    ImageDraw.Draw(image).polygon([(4 * x, 4 * y) for x, y in polygon], 1)
    return np.asarray(image)[2::4, 2::4]


def mask_on_the_photo(result: object, index: int) -> np.ndarray:
    from scipy.ndimage import binary_fill_holes
    from ultralytics.utils.ops import scale_masks

    mask = scale_masks(result.masks.data[None, index : index + 1].float(), result.orig_shape)[0, 0].numpy()
    return binary_fill_holes(mask > 0.5)


def compare_boxes(answers: list[dict], results: list) -> str:
    wanted = 0
    box_gaps = []
    point_gaps = []
    mask_areas = np.zeros(2)
    for answer, result in zip(answers, results, strict=True):
        for index, box in enumerate(boxes_of(result)):
            left, top, right, bottom = box["box"]
            # A box that lay in the padding has no area left.
            if box["score"] < LEAST_SCORE or min(right - left, bottom - top) < 4:
                continue
            wanted += 1
            alike = [other for other in answer["boxes"] if other["label"] == box["label"]]
            ious = iou(np.array([box["box"]]), np.reshape([other["box"] for other in alike], (-1, 4)))[0]
            if ious.max(initial=0) < 0.9:
                continue
            ours = alike[ious.argmax()]
            box_gaps.append(np.abs(np.subtract(ours["box"], box["box"])).max())
            if result.keypoints is not None:
                point_gaps.append(np.abs(np.array(ours["keypoints"]) - result.keypoints.data[index].numpy()).max())
            if result.masks is not None:
                theirs = mask_on_the_photo(result, index)
                mine = filled(ours["mask"], result.orig_shape[::-1])
                mask_areas += (mine & theirs).sum(), (mine | theirs).sum()

    text = f"{len(box_gaps):,} of {wanted:,} boxes, a median of {np.median(box_gaps):.2f} pixels off"
    if point_gaps:
        text += f"; their worst keypoints {np.median(point_gaps):.2f}"
    if mask_areas.any():
        text += f"; masks with an IoU of {mask_areas[0] / mask_areas[1]:.3f}"
    return text


def compare_labels(answers: list[dict], results: list) -> str:
    same = 0
    gaps = []
    for answer, result in zip(answers, results, strict=True):
        same += answer["label"] == result.names[result.probs.top1]
        gaps.append(abs(answer["score"] / float(result.probs.top1conf) - 1))
    return f"{same} of {len(answers)} labels, with scores within {max(gaps):.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("names", nargs="*", default=list(EXPORTS))
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    photos = [at_twice_the_size(photo, work) for photo in sorted(arguments.photos.iterdir())[:PHOTOS]]

    rows = [("export", "task", "nodes on the CPU", "of the predictor's results, the bundle has")]
    for name in arguments.names:
        model = export(name, photos, work)
        built = inlay.build(model, target="snapdragon-x-elite", output=work / "bundle")
        with inlay.Session(built.output, on="cpu") as session:
            answers = [session.predict(photo) for photo in photos]
        predict = predictor(model)
        # An export with open sizes would otherwise get each photo at a size of its own.
        results = [predict(photo, rect=False, imgsz=SIZE[0] if "cls" in name else SIZE)[0] for photo in photos]
        compare = compare_labels if built.task.name == "image-classification" else compare_boxes
        rows.append((name, built.task.name, str(built.placement.cpu_nodes), compare(answers, results)))
        print(*rows[-1], built.verdict_reason, sep="  ", file=sys.stderr)
    print(table(rows))


if __name__ == "__main__":
    main()
