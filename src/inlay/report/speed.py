"""The estimated speed on the chip, as a person reads it."""

from inlay.report.terminal import Row, table
from inlay.results import OnChip, Ranged


def speed_rows(on_chip: OnChip | None) -> list[Row]:
    """A row of a build's report for each graph or context."""
    if on_chip is None:
        return []
    rows: list[Row] = []
    for speed in (on_chip, *on_chip.others):
        text = _figures(speed)
        if on_chip.others:
            text = f"{speed.of}: {text}"
        rows.append(("estimated speed", text))
    return rows


def speed_paragraphs(on_chip: OnChip | None) -> list[str]:
    """The same with its note, to open the report of `bench`."""
    if on_chip is None:
        return []
    return [table(speed_rows(on_chip)), on_chip.note]


def _figures(speed: OnChip) -> str:
    figures = []
    if speed.milliseconds:
        figures.append(_with_its_range(speed.milliseconds, "ms"))
    if speed.tokens_per_second:
        figures.append(_with_its_range(speed.tokens_per_second, "tokens/s"))
    if speed.prefill_tokens_per_second:
        figures.append("a prompt at " + _with_its_range(speed.prefill_tokens_per_second, "tokens/s"))
    return "; ".join(figures)


def _with_its_range(estimate: Ranged, unit: str) -> str:
    return f"{_two_digits(estimate.value)} {unit} ({_two_digits(estimate.low)} to {_two_digits(estimate.high)})"


def _two_digits(number: float) -> str:
    """More would claim a precision that the fit does not have."""
    rounded = float(f"{number:.2g}")
    return f"{rounded:,.10g}"
