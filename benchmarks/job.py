"""One measurement, in a process of its own, so that it loads only the code that it depends on."""

import importlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# These are a row's texts, by the headings of their columns.
Cells = dict[str, str]
TARGET = "snapdragon-x-elite"


@dataclass(frozen=True)
class Job:
    # The measurements share this folder, and keep there what does not depend on Inlay's code.
    work: Path
    data: Path
    bundle: Path
    # These are the row's own keys in figures.toml.
    settings: dict[str, Any]

    @property
    def wikitext(self) -> Path:
        return self.data / "wikitext2-valid.txt"


def main(request_file: Path, result_file: Path) -> None:
    request = json.loads(request_file.read_text(encoding="utf-8"))
    module, function = request["function"].split(".")
    job = Job(Path(request["work"]), Path(request["data"]), Path(request["bundle"]), request["settings"])
    result = getattr(importlib.import_module(module), function)(job)
    rows = result if isinstance(result, list) else [result]
    result_file.write_text(json.dumps(rows), encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
