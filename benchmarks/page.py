"""Write the page of figures, and the README's scoreboard, from what the ledger holds."""

import re
from collections.abc import Sequence

import jinja2

from catalogue import BENCHMARKS, Catalogue, Entry
from ledger import ROOT

OUTDATED = " †"
_SCOREBOARD = re.compile(r"(?<=<!-- scoreboard -->\n).*(?=<!-- end of the scoreboard -->)", re.DOTALL)


def write_pages(catalogue: Catalogue) -> None:
    for name, text in pages(catalogue).items():
        (ROOT / name).write_text(text, encoding="utf-8")


def pages(catalogue: Catalogue) -> dict[str, str]:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    entries = list(catalogue.entries.values())
    scoreboard = _rendered("scoreboard.md.jinja", catalogue, [entry for entry in entries if entry.keys.get("headline")])
    return {
        "docs/figures.md": _rendered("figures.md.jinja", catalogue, entries),
        "README.md": _SCOREBOARD.sub(lambda _: scoreboard, readme),
    }


def _rendered(template: str, catalogue: Catalogue, entries: Sequence[Entry]) -> str:
    def table(name: str, *columns: str) -> str:
        lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        notes = []
        for entry in entries:
            if entry.keys["table"] != name:
                continue
            for row in catalogue.rows(entry):
                cells = [row.get(column, "") for column in columns]
                if catalogue.outdated(entry):
                    cells[0] += OUTDATED
                lines.append(f"| {' | '.join(cells)} |")
                if row.get("Note") and template.startswith("figures"):
                    notes.append(f"- {row[columns[0]]}: {row['Note']}")
        return "\n\n".join(filter(None, ["\n".join(lines), "\n".join(dict.fromkeys(notes))]))

    any_outdated = any(catalogue.rows(entry) and catalogue.outdated(entry) for entry in entries)
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    source = (BENCHMARKS / template).read_text(encoding="utf-8")
    return environment.from_string(source).render(table=table, any_outdated=any_outdated)
