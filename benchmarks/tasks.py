"""Build published models by name with default options, and hold each bundle to its own library, in PyTorch.

python benchmarks/tasks.py WORK [NAME...] --photos FOLDER --text FILE

FOLDER has "calibration" and "test", whose files' names start with their ImageNet class. FILE is WikiText: its sentences
are the texts, and each of its sections' headings is a query for five paragraphs. A NAME is any part of a model's.
Bundles and rows stay in WORK, and are not made again.
"""

import argparse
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
from inlay.tasks.object_detection.detections import CONFIDENT, LIKELY
from measure import inlay
from zoo_photos import is_among

TARGET = "snapdragon-x-elite"
TEXTS = 200
QUERIES = 60
PASSAGES = 5
DETECTED = 50
EMULATED = 2


class Data:
    def __init__(self, photos: Path, text: Path) -> None:
        self.photos = sorted((photos / "test").iterdir())
        sections = read_sections(text)
        self.texts = choose_texts(sections)
        self.queries = choose_queries(sections)


def read_sections(text: Path) -> dict[str, list[str]]:
    """WikiText's long paragraphs, under "article" or "article: section"."""
    sections: dict[str, list[str]] = {}
    for line in text.read_text(encoding="utf-8").replace(" <unk>", "").splitlines():
        line = line.strip()
        heading = re.fullmatch(r"(= )+(.*?)( =)+", line)
        if heading:
            title = heading[2]
            if line.startswith("= ="):
                article = next(reversed(sections)).partition(":")[0]
                if article != title:
                    title = f"{article}: {title}"
            sections[title] = []
        elif len(line) > 200:
            sections[next(reversed(sections))].append(line)
    return sections


def choose_texts(sections: dict[str, list[str]]) -> list[str]:
    """Sentences, and one whole paragraph in five, so that every length has its turn."""
    paragraphs = []
    for section in sections.values():
        paragraphs += section
    chosen = paragraphs[:: len(paragraphs) // TEXTS][:TEXTS]
    texts = []
    for index, paragraph in enumerate(chosen):
        if index % 5 == 0:
            texts.append(paragraph)
        else:
            texts.append(paragraph.partition(" . ")[0] + " .")
    return texts


def choose_queries(sections: dict[str, list[str]]) -> list[list[tuple[str, str]]]:
    """Each query is a heading, paired with the first paragraph of its own section and of the next ones."""
    openings = [(heading, paragraphs[0]) for heading, paragraphs in sections.items() if paragraphs]
    starts = range(0, len(openings) - PASSAGES, len(openings) // QUERIES)[:QUERIES]
    queries = []
    for start in starts:
        heading, _ = openings[start]
        queries.append([(heading, passage) for _, passage in openings[start : start + PASSAGES]])
    return queries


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
    right = np.mean(np.array(ours) == truth)
    float_right = np.mean(np.array(theirs) == truth)
    same = np.mean(np.array(ours) == theirs)
    return f"top-1 {right:.1%}, float's {float_right:.1%}; {same:.1%} the same, of {len(ours)}"


def least_cosine(ours: list[dict], theirs: list) -> str:
    our_vectors = unit_rows([answer["embedding"] for answer in ours])
    cosines = (our_vectors * unit_rows(theirs)).sum(axis=1)
    return f"least cosine {cosines.min():.4f}, of {len(ours)}"


def unit_rows(rows: list) -> np.ndarray:
    matrix = np.array(rows)
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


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
        (answer,) = processor.post_process_object_detection(outputs, LIKELY, [photo.size[::-1]])
        given = []
        for label, score, box in zip(answer["labels"], answer["scores"], answer["boxes"], strict=True):
            given.append({"label": model.config.id2label[label.item()], "score": score.item(), "box": box.tolist()})
        return given

    found = {"in 4:3 photos": [], "in the others": []}
    for file in data.photos[:: len(data.photos) // DETECTED]:
        photo = picture(file)
        shape = "in 4:3 photos" if abs(photo.width / photo.height - 4 / 3) < 0.01 else "in the others"
        ours = predict(file)["boxes"]
        found[shape] += [is_among(box, ours) for box in detected(photo) if box["score"] > CONFIDENT]
    return "; ".join(f"{np.mean(hits):.1%} of {len(hits)} boxes {how}" for how, hits in found.items())


def _has_a_confident_box(answer: dict) -> bool:
    return any(box["score"] >= CONFIDENT for box in answer["boxes"])


def labels(name: str, predict: Callable, data: Data) -> str:
    import transformers

    theirs = transformers.pipeline("text-classification", name, truncation=True)(data.texts)
    same = [predict(text)["label"] == answer["label"] for text, answer in zip(data.texts, theirs, strict=True)]
    return f"{np.mean(same):.1%} of {len(same)} labels"


def entities(name: str, predict: Callable, data: Data) -> str:
    import transformers

    library = transformers.pipeline("token-classification", name, aggregation_strategy="first")
    ours = set()
    theirs = set()
    for text in data.texts:
        for entity in predict(text)["entities"]:
            ours.add((text, entity["label"], entity["start"], entity["end"]))
        for entity in library(text):
            theirs.add((text, entity["entity_group"], entity["start"], entity["end"]))
    return f"{len(ours & theirs) / len(theirs):.1%} of {len(theirs)} entities, and {len(ours - theirs)} others"


def best_passages(name: str, predict: Callable, data: Data) -> str:
    from sentence_transformers import CrossEncoder

    library = CrossEncoder(name)
    same = []
    for pairs in data.queries:
        scores = [predict(pair)["score"] for pair in pairs]
        same.append(np.argmax(scores) == library.predict(pairs).argmax())
    return f"the same best passage for {np.mean(same):.1%} of {len(same)} queries"


MODELS = {
    "timm/resnet18.a1_in1k": top_1,
    "facebook/dinov2-small": image_features,
    "sentence-transformers/all-MiniLM-L6-v2": embeddings,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": embeddings,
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


def copy_photos_to_emulate(session: Session, data: Data, folder: Path, *, is_detector: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    copied = 0
    for file in reversed(data.photos):
        # A photo in which a detector finds nothing would confirm nothing.
        if is_detector and not _has_a_confident_box(session.predict(file)):
            continue
        shutil.copy(file, folder)
        copied += 1
        if copied == EMULATED:
            return


def write_lines_to_emulate(data: Data, path: Path, *, takes_pairs: bool) -> None:
    if takes_pairs:
        lines = ["\t".join(pair) for pair in data.queries[0][:EMULATED]]
    else:
        lines = data.texts[1 : 1 + EMULATED]
    path.write_text("\n".join(lines), encoding="utf-8")


def row(name: str, folder: Path, data: Data, calibration: Path) -> list[str]:
    import torch

    compare = MODELS[name]
    takes_photos = compare in (top_1, image_features, boxes)
    bundle = folder / "bundle"
    record = folder / "build.json"
    if not record.exists():
        options = ["--target", TARGET, "-o", bundle]
        if takes_photos:
            options += ["--calibration", calibration]
        record.write_text(json.dumps(inlay("build", name, *options)))
    report, seconds, _ = json.loads(record.read_text())
    graphs = inlay("bench", bundle)[0]["graphs"]
    cycles = ", ".join(f"{graph['cycles'] / 1e6:.3f}" for graph in graphs.values())
    with Session(bundle, on="cpu") as session, torch.no_grad():
        measured = compare(name, session.predict, data)
        if takes_photos:
            few = folder / "photos"
            copy_photos_to_emulate(session, data, few, is_detector=compare is boxes)
        else:
            few = folder / "lines.txt"
            write_lines_to_emulate(data, few, takes_pairs=compare is best_passages)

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
    names = []
    for part in arguments.names:
        names += [name for name in MODELS if part in name]
    rows = []
    for name in names:
        folder = arguments.work / name.replace("/", "--")
        folder.mkdir(parents=True, exist_ok=True)
        record = folder / "row.json"
        if not record.exists():
            record.write_text(json.dumps(row(name, folder, data, arguments.photos / "calibration")))
        rows.append(json.loads(record.read_text()))
    print(table([HEADINGS, *rows]))


if __name__ == "__main__":
    main()
