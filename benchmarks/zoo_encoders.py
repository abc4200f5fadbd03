"""Score the zoo's text encoders against their own libraries, in PyTorch.

WikiText's sentences are the texts, and each of its sections' headings is a query for five paragraphs.
"""

import re
from pathlib import Path

import numpy as np

from inlay import Session
from job import Cells, Job
from zoo_text import import_transformers

TEXTS = 200
QUERIES = 60
PASSAGES = 5


def embeddings(job: Job) -> Cells:
    import_transformers()
    from sentence_transformers import SentenceTransformer

    texts = choose_texts(read_sections(job.wikitext))
    with Session(job.bundle, on="cpu") as session:
        ours = [session.predict(text)["embedding"] for text in texts]
    theirs = SentenceTransformer(job.settings["model"]).encode(texts)
    cosines = (_unit_rows(ours) * _unit_rows(theirs)).sum(axis=1)
    return {"Against float": f"The least cosine of {len(texts)} texts is {cosines.min():.4f}"}


def best_passages(job: Job) -> Cells:
    import_transformers()
    from sentence_transformers import CrossEncoder

    library = CrossEncoder(job.settings["model"])
    same = []
    with Session(job.bundle, on="cpu") as session:
        for pairs in choose_queries(read_sections(job.wikitext)):
            scores = [session.predict(pair)["score"] for pair in pairs]
            same.append(np.argmax(scores) == library.predict(pairs).argmax())
    return {"Against float": f"The same best passage for {sum(same)} of {len(same)} queries"}


def _unit_rows(rows: list) -> np.ndarray:
    matrix = np.array(rows)
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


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
