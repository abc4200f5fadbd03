"""Measure the figures that a change can have moved, and write docs/figures.md and the README's scoreboard.

python benchmarks/figures.py WORK DATA [NAME...] [--again]
python benchmarks/figures.py

The figures are the entries of figures.toml, each of which names the files that it needs in DATA. Every measurement goes
into measured.json as it ends, with the project's files that it ran, so the next run goes on where this one stopped.
WORK holds the bundles. With no arguments nothing is measured: the pages are written, and what is outdated is listed.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from catalogue import Catalogue, Entry
from page import write_pages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path, nargs="?")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("names", nargs="*", help="entries of figures.toml; all by default")
    parser.add_argument("--again", action="store_true", help="measure even what is current")
    arguments = parser.parse_intermixed_args()
    if arguments.work and not arguments.data:
        parser.error("name the folder of DATA too")

    failed = []
    if arguments.work:
        data = arguments.data.resolve()
        catalogue = Catalogue(arguments.work.resolve(), data)
        entries = _chosen(parser, catalogue, arguments.names, data)
        failed = _measure(catalogue, entries, again=arguments.again)
        # A missing bundle is built again, and another processor gives other files. That outdates scores already passed.
        others = [entry for entry in entries if entry.name not in failed]
        failed += _measure(catalogue, others, again=False)

    catalogue = Catalogue(None, None)
    write_pages(catalogue)
    for entry in catalogue.entries.values():
        outdated = catalogue.outdated(entry)
        if outdated:
            state = "failed" if entry.name in failed else "outdated"
            print(f"{state}: {entry.name} ({', '.join(outdated)})")
    return int(bool(failed))


def _measure(catalogue: Catalogue, entries: list[Entry], *, again: bool) -> list[str]:
    """The names of the entries that failed. A run takes hours, so one failure does not stop the others."""
    failed = []
    for entry in entries:
        try:
            catalogue.bring_up_to_date(entry, again=again)
        except subprocess.CalledProcessError:
            failed.append(entry.name)
    return failed


def _chosen(parser: argparse.ArgumentParser, catalogue: Catalogue, names: list[str], data: Path) -> list[Entry]:
    for name in names:
        if name not in catalogue.entries:
            parser.error(f"there is no entry {name}; the entries are {', '.join(catalogue.entries)}")
    entries = [catalogue.entries[name] for name in names or catalogue.entries]
    for entry in entries:
        for needed in entry.keys.get("data", []):
            if not (data / needed).exists():
                parser.error(f"{entry.name} needs {needed} in {data}; add it, or name the entries to measure")
    return entries


if __name__ == "__main__":
    sys.exit(main())
