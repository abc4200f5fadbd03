"""A task's answers, as a person reads them."""

from collections.abc import Mapping
from typing import Any

from inlay.report.terminal import counted, paragraphs, printable, shortened, table, within
from inlay.results import RunResult
from inlay.task_results import ItemResults, Transcripts

_NUMBERS_SHOWN = 4


def caption(answer: Mapping[str, Any]) -> str:
    if "embedding" in answer:
        first = ", ".join(f"{number:.4f}" for number in answer["embedding"][:_NUMBERS_SHOWN])
        return f"[{first}, ...] of {len(answer['embedding']):,}"
    if "boxes" in answer:
        boxes = []
        for box in answer["boxes"]:
            corners = [round(edge) for edge in box["box"]]
            boxes.append(f"{box['label']} {box['score']:.2f} at {corners}")
        return "; ".join(boxes) or "no boxes"
    if "segments" in answer:
        return "; ".join(f"{segment['label']} {segment['share']:.1%}" for segment in answer["segments"])
    if "entities" in answer:
        return "; ".join(f"{entity['text']} ({entity['label']})" for entity in answer["entities"]) or "no entities"
    return f"{answer.get('label', 'score')}  {answer['score']:.3f}"


def prediction_summary(details: ItemResults, result: RunResult) -> str:
    rows = [(shortened(answer["input"], 60), caption(answer)) for answer in details.results]
    closing = f"Ran {result.ran}: {counted(len(rows), 'item')}{within(result.seconds)}."
    if any("embedding" in answer for answer in details.results):
        closing += " `--json` has the whole vectors."
    if details.pictures:
        closing += f" Drew them in {printable(details.pictures)}."
    return paragraphs([table(rows), closing])


def transcript_summary(details: Transcripts, result: RunResult) -> str:
    """What follows the text, which was shown as it came."""
    seconds = 0.0
    languages = []
    for transcript in details.results:
        seconds += transcript["duration"]
        if transcript["language"] and transcript["language"] not in languages:
            languages.append(transcript["language"])
    sound = f"{seconds:,.1f} s of sound"
    if languages:
        sound += f" ({', '.join(languages)})"
    text = f"Ran {result.ran}: {sound}{within(result.seconds)}."
    if details.output:
        text += f" Wrote {printable(details.output)}."
    return text
