"""A task's answers, as a person reads them."""

from collections.abc import Mapping
from typing import Any

from inlay.report.network import counted, shortened
from inlay.report.terminal import printable, table, within
from inlay.results import PredictionResult, TranscriptResult

_NUMBERS_SHOWN = 4


def caption(answer: Mapping[str, Any]) -> str:
    if "embedding" in answer:
        first = ", ".join(f"{number:.4f}" for number in answer["embedding"][:_NUMBERS_SHOWN])
        return f"[{first}, ...] of {len(answer['embedding']):,}"
    if "boxes" in answer:
        boxes = (f"{each['label']} {each['score']:.2f} at {list(map(round, each['box']))}" for each in answer["boxes"])
        return "; ".join(boxes) or "no boxes"
    if "entities" in answer:
        return "; ".join(f"{each['text']} ({each['label']})" for each in answer["entities"]) or "no entities"
    return f"{answer.get('label', 'score')}  {answer['score']:.3f}"


def prediction_summary(result: PredictionResult) -> str:
    rows = [(shortened(each["input"], 60), caption(each)) for each in result.results]
    whole = " `--json` has the whole vectors." * any("embedding" in each for each in result.results)
    return f"{table(rows)}\n\nRan {result.ran}: {counted(len(rows), 'item')}{within(result.seconds)}.{whole}"


def transcript_summary(result: TranscriptResult) -> str:
    """What follows the text, which was shown as it came."""
    heard = sum(each["duration"] for each in result.results)
    languages = ", ".join(dict.fromkeys(each["language"] for each in result.results if each["language"]))
    sound = f"{heard:,.1f} s of sound" + f" ({languages})" * bool(languages)
    wrote = f" Wrote {printable(result.output)}." if result.output else ""
    return f"Ran {result.ran}: {sound}{within(result.seconds)}.{wrote}"
