"""Qualcomm's input list: a sample a line, as NAME:=FILE or FILE for each input. "#" and "%" lines name outputs."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from inlay.errors import InputError
from inlay.files import read_text
from inlay.graph.tensors import TensorSpec
from inlay.load.samples.arrays import StoredArray, stored_arrays
from inlay.load.samples.matching import MatchedArrays, match_one_sample

_GIVE_PATHS = "give each path from the list's folder"


def read_input_list(path: Path, inputs: Sequence[TensorSpec], fixed: Collection[str]) -> MatchedArrays:
    matched = MatchedArrays()
    first_spellings: dict[Path, str] = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        line = line.strip()
        if not line or line.startswith(("#", "%")):
            continue
        where = f"line {number} of {path}"
        if len(inputs) == 1 and line.count(":=") < 2:
            entries = [line]  # The name of a line's only file may have spaces.
        else:
            entries = line.split()

        arrays = []
        for entry in entries:
            name, _, spelling = entry.rpartition(":=")
            file = _locate(spelling, path, where)
            earlier = first_spellings.setdefault(file, spelling)
            if PureWindowsPath(earlier) != PureWindowsPath(spelling):
                raise InputError(
                    f'{where} names "{spelling[:200]}", an earlier line "{earlier[:200]}", and only {file} is there.',
                    _GIVE_PATHS,
                )
            arrays.append(replace(_only_array(file, where), name=name))
        matched.add(match_one_sample(arrays, inputs, fixed, where))
    if not matched.arrays:
        raise InputError(f"{path} lists no files.", "write a line for each sample, as NAME:=FILE.raw")
    return matched


def _locate(spelling: str, input_list: Path, where: str) -> Path:
    """A list's paths are often from another working folder or machine, so their ends are tried beside the list."""
    candidates = [input_list.parent / spelling, Path(spelling)]
    parts = PureWindowsPath(spelling).parts  # A Windows path may have either kind of slash.
    for start in range(len(parts)):
        candidates.append(input_list.parent.joinpath(*parts[start:]))
    for candidate in candidates:
        if os.path.isfile(candidate):  # noqa: PTH113 - `Path.is_file` raises for a name that is too long.
            return candidate
    raise InputError(f'{where} names "{spelling[:200]}", which is not a file.', _GIVE_PATHS)


def _only_array(file: Path, where: str) -> StoredArray:
    arrays = stored_arrays(file)
    if len(arrays) != 1:
        raise InputError(f"{where} names {file}, which holds {len(arrays)} arrays.", "save one in each file")
    return arrays[0]
