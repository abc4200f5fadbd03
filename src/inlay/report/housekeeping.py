"""The reports of `targets`, `cache`, `export` and `doctor`."""

import itertools
from collections.abc import Iterable, Mapping

from inlay.report.terminal import paragraphs, size, table
from inlay.results import CacheResult, DoctorResult, ExportResult


def targets_table(chips: Iterable[Mapping[str, str]]) -> str:
    """One table for each run of chips that have the same columns."""
    tables = []
    for headings, group in itertools.groupby(chips, key=list):
        rows = [list(chip.values()) for chip in group]
        tables.append(table([headings, *rows]))
    return paragraphs(tables)


def cache_summary(result: CacheResult) -> str:
    held = "nothing"
    if result.entries:
        held = f"{size(result.bytes)} in {result.entries} entries"
    rows = [("folder", result.folder), ("holds", f"{held}, of at most {result.limit_bytes / 1e9:g} GB")]
    if result.freed_bytes:
        rows.append(("freed", size(result.freed_bytes)))
    return table(rows)


def export_summary(result: ExportResult) -> str:
    rows = [("exported", f"{result.output}, {size(result.bytes)}"), ("files", " ".join(result.files))]
    if result.operators:
        rows.append(("operators", " ".join(result.operators)))
    rows.append(("next", result.next))
    return table(rows)


def doctor_summary(result: DoctorResult) -> str:
    facts = [*result.machine.items(), ("log", result.log)]
    packages = [(name, version or "not installed") for name, version in result.packages.items()]
    abilities = []
    for ability in result.abilities:
        answer = "yes" if ability.available else "NO"
        abilities.append((ability.name, answer, ability.detail))
    return paragraphs([table(facts), table(packages), table(abilities)])
