"""Build published models by name with default options, and hold each bundle to its own library, in PyTorch.

python benchmarks/tasks.py WORK [NAME...] --photos FOLDER --text FILE

FOLDER has "calibration" and "test", whose files' names start with their ImageNet class. FILE is WikiText: its sentences
are the texts, and each of its sections' headings is a query for five paragraphs. A NAME is any part of a model's.
Bundles and rows stay in WORK, and are not made again.
"""

import argparse
import itertools
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from inlay import Session
from inlay.load.pytorch.child.torchvision_import import import_torchvision
from inlay.report.terminal import table
from inlay.tasks.object_detection.boxes import CONFIDENT, GIVEN, LEAST_OVERLAP, overlaps
from measure import inlay

TARGET = "snapdragon-x-elite"
TEXTS, QUERIES, PASSAGES, DETECTED, EMULATED = 200, 60, 5, 50, 2


class Data:
    def __init__(self, photos: Path, text: Path) -> None:
        self.photos = sorted((photos / "test").iterdir())
        sections: dict[str, list[str]] = {}
        for line in map(str.strip, text.read_text(encoding="utf-8").replace(" <unk>", "").splitlines()):
            if heading := re.fullmatch(r"(= )+(.*?)( =)+", line):
                title = heading[2] if not line.startswith("= =") else next(reversed(sections)).partition(":")[0]
                sections[title if title == heading[2] else f"{title}: {heading[2]}"] = []
            elif len(line) > 200:
                sections[next(reversed(sections))].append(line)
        paragraphs = [paragraph for each in sections.values() for paragraph in each]
        # Sentences, and one whole paragraph in five, so that every length has its turn.
        chosen = paragraphs[:: len(paragraphs) // TEXTS][:TEXTS]
        self.texts = [each if index % 5 == 0 else each.partition(" . ")[0] + " ." for index, each in enumerate(chosen)]
        openings = [(heading, each[0]) for heading, each in sections.items() if each]
        starts = range(0, len(openings) - PASSAGES, len(openings) // QUERIES)[:QUERIES]
        self.queries = [[(openings[at][0], passage) for _, passage in openings[at : at + PASSAGES]] for at in starts]


def picture(file: Path) -> Image.Image:
    return Image.open(file).convert("RGB")


def top_1(name: str, predict: Callable, data: Data) -> str:
    import timm
    import transformers

    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        labels = list(map(timm.data.ImageNetInfo().index_to_description, range(1000)))
        theirs = [labels[model(transform(picture(file))[None]).argmax()] for file in data.photos]
    else:
        library = transformers.pipeline("image-classification", name)
        labels = library.model.config.id2label
        theirs = [library(picture(file))[0]["label"] for file in data.photos]
    ours = [predict(file)["label"] for file in data.photos]
    truth = np.array([labels[int(file.name[:3])] for file in data.photos])
    right, float_right, same = (np.mean(np.array(a) == b) for a, b in ((ours, truth), (theirs, truth), (ours, theirs)))
    return f"top-1 {right:.1%}, float's {float_right:.1%}; {same:.1%} the same, of {len(ours)}"


def least_cosine(ours: list[dict], theirs: list) -> str:
    vectors = [np.array(each) for each in ([answer["embedding"] for answer in ours], theirs)]
    mine, exact = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in vectors)
    return f"least cosine {(mine * exact).sum(axis=1).min():.4f}, of {len(ours)}"


def image_features(name: str, predict: Callable, data: Data) -> str:
    import transformers

    library = transformers.pipeline("image-feature-extraction", name, pool=True)
    return least_cosine(list(map(predict, data.photos)), [library(picture(file))[0] for file in data.photos])


def embeddings(name: str, predict: Callable, data: Data) -> str:
    from sentence_transformers import SentenceTransformer

    return least_cosine(list(map(predict, data.texts)), SentenceTransformer(name).encode(data.texts))


def boxes(name: str, predict: Callable, data: Data) -> str:
    """The library gives each photo a size of its own. Photos of the bundle's shape, 4:3, show what the build does,
    and the others what its one size costs too."""
    import transformers

    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")

    def detected(photo: Image.Image) -> list[dict]:
        outputs = model(**processor(photo, return_tensors="pt"))
        (answer,) = processor.post_process_object_detection(outputs, GIVEN, [photo.size[::-1]])
        columns = (answer[key].tolist() for key in ("labels", "scores", "boxes"))
        return [
            {"label": model.config.id2label[label], "score": score, "box": box}
            for label, score, box in zip(*columns, strict=True)
        ]

    found = {"in 4:3 photos": [], "in the others": []}
    for file in data.photos[:: len(data.photos) // DETECTED]:
        photo = picture(file)
        shape = "in 4:3 photos" if abs(photo.width / photo.height - 4 / 3) < 0.01 else "in the others"
        ours = predict(file)["boxes"]
        found[shape] += [_is_among(box, ours) for box in detected(photo) if box["score"] > CONFIDENT]
    return "; ".join(f"{np.mean(each):.1%} of {len(each)} boxes {how}" for how, each in found.items())


def _is_among(wanted: dict, given: list[dict]) -> bool:
    alike = [each["box"] for each in given if each["label"] == wanted["label"]]
    return bool(alike) and overlaps(np.array([wanted["box"]]), np.array(alike)).max() >= LEAST_OVERLAP


def _has_a_confident_box(answer: dict) -> bool:
    return any(box["score"] >= CONFIDENT for box in answer["boxes"])


def labels(name: str, predict: Callable, data: Data) -> str:
    import transformers

    theirs = transformers.pipeline("text-classification", name, truncation=True)(data.texts)
    same = [predict(text)["label"] == each["label"] for text, each in zip(data.texts, theirs, strict=True)]
    return f"{np.mean(same):.1%} of {len(same)} labels"


def entities(name: str, predict: Callable, data: Data) -> str:
    import transformers

    library = transformers.pipeline("token-classification", name, aggregation_strategy="first")
    ours, theirs = (
        {(text, each[key], each["start"], each["end"]) for text in data.texts for each in find(text)}
        for find, key in ((lambda text: predict(text)["entities"], "label"), (library, "entity_group"))
    )
    return f"{len(ours & theirs) / len(theirs):.1%} of {len(theirs)} entities, and {len(ours - theirs)} others"


def best_passages(name: str, predict: Callable, data: Data) -> str:
    from sentence_transformers import CrossEncoder

    library = CrossEncoder(name)
    same = [
        np.argmax([predict(each)["score"] for each in pairs]) == library.predict(pairs).argmax()
        for pairs in data.queries
    ]
    return f"the same best passage for {np.mean(same):.1%} of {len(same)} queries"


MODELS = {
    "microsoft/resnet-50": top_1,
    "timm/resnet18.a1_in1k": top_1,
    "google/vit-base-patch16-224": top_1,
    "facebook/dinov2-small": image_features,
    "sentence-transformers/all-MiniLM-L6-v2": embeddings,
    "facebook/detr-resnet-50": boxes,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": labels,
    "dslim/bert-base-NER": entities,
    "cross-encoder/ms-marco-MiniLM-L6-v2": best_passages,
}
HEADINGS = (
    "model",
    "precision",
    "build",
    "CPU nodes",
    "verdict",
    "M cycles",
    "on the reference CPU",
    "on the emulator",
)


def row(name: str, folder: Path, data: Data, calibration: Path) -> list[str]:
    import torch

    compare = MODELS[name]
    takes_photos = compare in (top_1, image_features, boxes)
    bundle = folder / "bundle"
    options = ("--calibration", calibration) if takes_photos else ()
    if not (record := folder / "build.json").exists():
        record.write_text(json.dumps(inlay("build", name, "--target", TARGET, *options, "-o", bundle)))
    report, seconds, _ = json.loads(record.read_text())
    cycles = ", ".join(f"{each['cycles'] / 1e6:.3f}" for each in inlay("bench", bundle)[0]["graphs"].values())
    with Session(bundle, on="cpu") as session, torch.no_grad():
        measured = compare(name, session.predict, data)
        # A photo in which a detector finds nothing would confirm nothing.
        answers = ((file, session.predict(file)) for file in reversed(data.photos * takes_photos))
        telling = (file for file, answer in answers if compare is not boxes or _has_a_confident_box(answer))
        emulated_photos = list(itertools.islice(telling, EMULATED))

    few = folder / ("photos" if takes_photos else "lines.txt")
    if takes_photos:
        shutil.rmtree(few, ignore_errors=True)
        few.mkdir()
        for file in emulated_photos:
            shutil.copy(file, few)
    else:
        lines = map("\t".join, data.queries[0][:EMULATED]) if compare is best_passages else data.texts[1 : 1 + EMULATED]
        few.write_text("\n".join(lines), encoding="utf-8")
    emulated = inlay("verify", bundle, "--input", few, "--on", "emulator")[0]
    confirmed = (
        f"{emulated['verdict']}, {emulated['task']['metric']} {emulated['task']['value']}, of {emulated['samples']}"
    )
    on_cpu = str(report["placement"]["cpu_nodes"])
    return [name, report["precision"], f"{seconds:.0f} s", on_cpu, report["verdict"], cycles, measured, confirmed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    arguments = parser.parse_args()
    import_torchvision()
    data = Data(arguments.photos, arguments.text)
    rows = []
    for name in (name for part in arguments.names for name in MODELS if part in name):
        folder = arguments.work / name.replace("/", "--")
        folder.mkdir(parents=True, exist_ok=True)
        if not (record := folder / "row.json").exists():
            record.write_text(json.dumps(row(name, folder, data, arguments.photos / "calibration")))
        rows.append(json.loads(record.read_text()))
    print(table([HEADINGS, *rows]))


if __name__ == "__main__":
    main()
