"""The entries of figures.toml: their measurements, what each depends on, and how one is made."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from job import Cells
from ledger import ROOT, Ledger, digest

BENCHMARKS = ROOT / "benchmarks"
BUILD = "zoo_build.build"
# A build gives this beside its cells. Other measurements of the bundle stand for as long as it stays the same.
BUNDLE_DIGEST = "bundle"
_FOR_THE_PAGE = ("table", "cells", "headline", "measure")


@dataclass(frozen=True)
class Entry:
    name: str
    keys: dict[str, Any]

    @property
    def functions(self) -> list[str]:
        functions = self.keys.get("measure", [])
        if "model" in self.keys:
            return [BUILD, *functions]
        return functions

    @property
    def built_by(self) -> str | None:
        """The entry whose bundle this one measures."""
        if "model" in self.keys:
            return self.name
        return self.keys.get("bundle_of")

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.keys.items() if key not in _FOR_THE_PAGE}


class Catalogue:
    def __init__(self, work: Path | None, data: Path | None) -> None:
        tables = tomllib.loads((BENCHMARKS / "figures.toml").read_text(encoding="utf-8"))
        self.entries = {name: Entry(name, keys) for name, keys in tables.items()}
        self._work = work
        self._data = data
        self._ledger = Ledger()

    def rows(self, entry: Entry) -> list[Cells]:
        """Each measurement adds its cells to the entry's row. One that gives several rows stands alone."""
        row: Cells = {}
        for function in entry.functions:
            measured = self._ledger.rows(_key(entry, function))
            if len(measured) > 1:
                return measured
            for cells in measured:
                row |= cells
        if not row:
            return []
        if "bundle_of" in entry.keys:
            (built,) = self._ledger.rows(_key(self.entries[entry.keys["bundle_of"]], BUILD))
            row = built | row
        return [row | entry.keys.get("cells", {})]

    def outdated(self, entry: Entry) -> list[str]:
        """The measurements that are missing, or that a change may have moved."""
        if entry.built_by and not self._is_current(self.entries[entry.built_by], BUILD):
            return entry.functions
        return [function for function in entry.functions if not self._is_current(entry, function)]

    def bring_up_to_date(self, entry: Entry, *, again: bool) -> None:
        builder = self.entries.get(entry.built_by or "")
        has_built = False
        if builder and ((again and builder is entry) or not self._is_current(builder, BUILD)):
            self._measure(builder, BUILD)
            has_built = True
        for function in entry.functions:
            if function == BUILD or (not again and self._is_current(entry, function)):
                continue
            if builder and not has_built and not self._has_the_measured_bundle(builder):
                self._measure(builder, BUILD)
            self._measure(entry, function)

    def _is_current(self, entry: Entry, function: str) -> bool:
        return self._ledger.is_current(_key(entry, function), self._inputs(entry, function))

    def _inputs(self, entry: Entry, function: str) -> dict[str, Any]:
        inputs: dict[str, Any] = {"settings": entry.settings}
        if self._data:
            inputs["data"] = [_data_digest(self._data / name) for name in entry.keys.get("data", [])]
        if entry.built_by and function != BUILD:
            inputs["bundle"] = self._bundle_digest(self.entries[entry.built_by])
        return inputs

    def _bundle_digest(self, builder: Entry) -> str | None:
        built = self._ledger.rows(_key(builder, BUILD))
        return built[0].get(BUNDLE_DIGEST) if built else None

    def _bundle(self, name: str) -> Path:
        assert self._work
        return self._work / "bundles" / name

    def _has_the_measured_bundle(self, builder: Entry) -> bool:
        """The ledger may come from another machine, and a bundle may have been deleted to save space."""
        stamp = self._bundle(builder.name).with_name(f"{builder.name}.digest")
        is_there = self._bundle(builder.name).is_dir() and stamp.exists()
        return is_there and stamp.read_text(encoding="utf-8") == self._bundle_digest(builder)

    def _measure(self, entry: Entry, function: str) -> None:
        print(f"== {entry.name}: {function}", file=sys.stderr, flush=True)
        bundle = self._bundle(entry.built_by or entry.name)
        bundle.parent.mkdir(parents=True, exist_ok=True)
        request = {"function": function, "work": self._work, "data": self._data, "bundle": bundle}
        rows, files = _run(request | {"settings": entry.settings})
        if function == BUILD:
            bundle.with_name(f"{entry.name}.digest").write_text(rows[0][BUNDLE_DIGEST], encoding="utf-8")
        self._ledger.add(_key(entry, function), rows, self._inputs(entry, function), files)
        self._ledger.save(_key(other, name) for other in self.entries.values() for name in other.functions)


def _key(entry: Entry, function: str) -> str:
    return f"{entry.name}: {function}"


@functools.cache
def _data_digest(path: Path) -> str:
    files = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())
    return digest(file.read_bytes() for file in files)


def _run(request: dict[str, Any]) -> tuple[list[Cells], set[str]]:
    """A measurement's rows, and the project's files that any of its processes used."""
    source = ROOT / "src"
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered, used = (Path(scratch, name) for name in ("request", "result", "used"))
        asked.write_text(json.dumps(request, default=str), encoding="utf-8")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, [BENCHMARKS / "tracing", source])),
            "FIGURES_ROOTS": os.pathsep.join(map(str, [BENCHMARKS, source])),
            "FIGURES_USED_FILES": str(used),
            # A build's time is from nothing, and no step of older code may be reused.
            "INLAY_CACHE_DIR": str(Path(scratch, "cache")),
        }
        command = [sys.executable, BENCHMARKS / "job.py", asked, answered]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        paths = [Path(line) for line in used.read_text(encoding="utf-8").splitlines()]
        files = {path.relative_to(ROOT).as_posix() for path in paths if path.is_file()}
        return json.loads(answered.read_text(encoding="utf-8")), files
