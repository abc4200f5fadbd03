"""Read whichever form of labels the user has, for the photos that are to be verified."""

import functools
from collections.abc import Mapping
from pathlib import Path

from inlay.errors import InputError, explain_os_errors
from inlay.load.media.images import upright_size
from inlay.load.media.photo_files import is_image
from inlay.load.samples.sample_files import files_under, listed
from inlay.tasklib.labelled.class_files import from_class_folders, from_csv
from inlay.tasklib.labelled.shape_files import from_coco, from_yolo
from inlay.tasklib.labelled.truth import PhotoNames, Truth
from inlay.tasklib.prediction.head import Head, LabelledMetric

_FORMS: dict[LabelledMetric, str] = {
    "top-1": "a folder with a folder of photos for each class, or a CSV file of photos and labels",
    "mAP": "COCO's JSON file, or the folder of YOLO's text files",
    "mIoU": "a folder with a PNG of label indices for each photo, COCO's JSON file, or the folder of YOLO's polygons",
}


def read_truth(path: Path, photos: Mapping[str, Path], head: Head) -> Truth:
    """`photos` has each photo's file, by its path in their folder."""
    assert head.labelled_metric is not None
    truth = _read(path, photos, head)
    if not truth.photos:
        raise InputError(
            f"{path} has labels for none of the photos, such as {next(iter(photos))}.",
            f"give {_FORMS[head.labelled_metric]}",
        )
    unlabelled = [name for name in photos if name not in truth.photos]
    if unlabelled:
        truth.notes.append(f"Left out of the {head.labelled_metric}, as they have no labels: {listed(unlabelled)}.")
    return truth


def _read(path: Path, photos: Mapping[str, Path], head: Head) -> Truth:
    names = PhotoNames(list(photos))
    labels = head.label_names
    with explain_os_errors(path):
        path.stat()
        files = files_under(path) if path.is_dir() else None

    @functools.cache
    def size_of(photo: str) -> tuple[int, int]:
        height, width = upright_size(photos[photo])
        return width, height

    if head.labelled_metric == "top-1":
        if files is None:
            return from_csv(path, names, labels)
        return from_class_folders(path, [file for file in files if is_image(file)], names, labels)
    if files is None:
        if path.suffix.lower() != ".json":
            return Truth()
        return from_coco(path, names, labels, size_of)

    if head.labelled_metric == "mIoU":
        masks = _mask_files(path, files, photos, names)
        if masks:
            return Truth(masks=masks)
    texts = [file for file in files if file.suffix.lower() == ".txt"]
    return from_yolo(path, texts, names, labels, size_of, of_poses=head.gives_keypoints)


def _mask_files(folder: Path, files: list[Path], photos: Mapping[str, Path], names: PhotoNames) -> dict[str, Path]:
    masks = {}
    for file in files:
        photo = names.find(file.relative_to(folder).with_suffix("").as_posix())
        if photo is not None and file.suffix.lower() == ".png" and not file.samefile(photos[photo]):
            masks[photo] = file
    return masks
