"""Find the arrays in a file or a folder, and say which input each is for."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from inlay.errors import InputError
from inlay.files import read_text
from inlay.graph.tensors import TensorSpec
from inlay.load.samples.arrays import (
    MisfitError,
    NumpyArray,
    ProtoArray,
    RawArray,
    StoredArray,
    numpy_arrays,
    read_tensor_proto,
)
from inlay.load.samples.result_names import ResultNames

_NUMBERED = re.compile(r"[_.-]?\d+$")
_UNNAMED = re.compile(r"arr_\d+")  # by numpy.savez
_INPUT_LIST = re.compile(r".*(input|raw)_?list.*\.txt")
_TEST_INPUT = re.compile(r"input_(\d+)\.pb")


@dataclass
class Found:
    """The arrays of each input."""

    arrays: dict[str, list[StoredArray]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # the names of arrays and files that are no input's
    notes: list[str] = field(default_factory=list)
    is_renamed: bool = False  # Some array is called otherwise than its input.

    def add(self, other: Found) -> None:
        for name, arrays in other.arrays.items():
            self.arrays.setdefault(name, []).extend(arrays)
        self.left_out += other.left_out
        self.notes += other.notes
        self.is_renamed |= other.is_renamed


def files_under(folder: Path) -> list[Path]:
    """The files, through links too, with 2 before 10. Hidden ones, such as those that macOS adds, are left out."""
    files: list[Path] = []
    visited = {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True):
        places = {Path(parent, name).resolve(): name for name in sorted(folders, reverse=True) if not _is_hidden(name)}
        folders[:] = [name for place, name in places.items() if place not in visited]
        visited.update(places)
        files += [Path(parent, name) for name in names if not _is_hidden(name)]
    return sorted(files, key=lambda path: _in_natural_order(path.as_posix()))


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz", ".raw", ".pb") or bool(_INPUT_LIST.fullmatch(path.name))


def find_in_file(path: Path, inputs: Sequence[TensorSpec], fixed: Collection[str]) -> Found:
    if path.suffix.lower() == ".txt":
        return _listed(path, inputs, fixed)
    arrays = _arrays_of(path)
    return _assign(arrays, inputs, fixed, path, ResultNames([array.name for array in arrays], inputs))


def find_in_folder(folder: Path, files: Sequence[Path], inputs: Sequence[TensorSpec], fixed: Collection[str]) -> Found:
    """What the folder's input list names, or else its test data sets, or else its .npy, .raw and .npz files."""
    lists = [file for file in files if file.parent == folder and _INPUT_LIST.fullmatch(file.name)]
    data_sets: dict[Path, list[Path]] = {}
    for file in files:
        if _TEST_INPUT.fullmatch(file.name):
            data_sets.setdefault(file.parent, []).append(file)
    found = Found()
    if len(lists) > 1:
        raise InputError(f"{folder} holds several input lists: {listed(file.name for file in lists)}.", "name one")
    if lists:
        found = _listed(lists[0], inputs, fixed)
    elif data_sets:
        for parent, protos in data_sets.items():
            arrays = [ProtoArray(file, read_tensor_proto(file)[0]) for file in protos]
            found.add(_by_name_or_order(arrays, inputs, fixed, str(parent)))
    else:
        found = _in_array_files(folder, files, inputs, fixed)
    used = {*lists, *(array.path for arrays in found.arrays.values() for array in arrays)}
    found.left_out += [file.relative_to(folder).as_posix() for file in files if file not in used]
    return found


def _in_array_files(folder: Path, files: Sequence[Path], inputs: Sequence[TensorSpec], fixed: Collection[str]) -> Found:
    """The samples of each format. A format whose files do not fit is passed over, if another has samples."""
    names = {file: file.relative_to(folder).with_suffix("").as_posix() for file in files}
    results = ResultNames(names.values(), inputs)
    found = Found()
    misfits = []
    read: set[str] = set()
    for suffix in (".npy", ".npz", ".raw"):
        # A file with the name of one that was read is the same sample in another format.
        own = {file: name for file, name in names.items() if file.suffix.lower() == suffix and name not in read}
        if not own:
            continue
        try:
            if suffix == ".npz":
                more = _in_archives(own, inputs, fixed, results)
            else:
                kind = NumpyArray if suffix == ".npy" else RawArray
                more = _assign([kind(file, name) for file, name in own.items()], inputs, fixed, folder, results)
                more.left_out.clear()  # The caller names them, as files.
            _refuse_if_none_fits(more, inputs)
        except MisfitError as misfit:
            misfits.append(misfit)
            continue
        found.add(more)
        for arrays in more.arrays.values():
            read.update(names[array.path] for array in arrays)
    if misfits and not found.arrays:
        raise misfits[0]
    return found


def _refuse_if_none_fits(found: Found, inputs: Sequence[TensorSpec]) -> None:
    for spec in inputs:
        arrays = found.arrays.get(spec.name, [])
        if arrays and not any(array.fits(spec) for array in arrays):
            arrays[0].count(spec)  # raises the reason


def _in_archives(
    names: Mapping[Path, str], inputs: Sequence[TensorSpec], fixed: Collection[str], results: ResultNames
) -> Found:
    found = Found()
    misfit = None
    for file, name in names.items():
        arrays = numpy_arrays(file)
        if not any(array.name == spec.name for array in arrays for spec in inputs) and results.is_result(name, arrays):
            continue
        try:
            found.add(find_in_file(file, inputs, fixed))
        except MisfitError as error:
            misfit = misfit or error
    if misfit and found.arrays:  # Not a MisfitError, for which the caller would pass over those that do fit.
        raise InputError(misfit.cause, misfit.next_step)
    if misfit:
        raise misfit
    return found


def listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(f'"{name}"' for name in unique[:5]) + f" and {len(unique) - 5:,} more" * (len(unique) > 5)


def _arrays_of(path: Path) -> list[StoredArray]:
    match path.suffix.lower():
        case ".raw":
            return [RawArray(path, path.stem)]
        case ".pb":
            return [ProtoArray(path, read_tensor_proto(path)[0] or path.stem)]
    return numpy_arrays(path)


def _assign(
    arrays: Sequence[StoredArray],
    inputs: Sequence[TensorSpec],
    fixed: Collection[str],
    where: Path,
    results: ResultNames,
) -> Found:
    """By name where that can be done: NAME, NAME_7, NAME/7 or 7/NAME. The others go by order, or by shape and type."""
    names = {*(spec.name for spec in inputs), *fixed}
    found = Found()
    spare = []
    for array in arrays:
        folder, _, stem = array.name.rpartition("/")
        guesses = (array.name, folder, _NUMBERED.sub("", array.name), stem)
        if name := next((guess for guess in guesses if guess in names), None):
            found.arrays.setdefault(name, []).append(array)
        else:
            spare.append(array)
    missing = [spec for spec in inputs if spec.name not in found.arrays]
    takes_any_name = len(inputs) == 1 and where.is_dir()
    if len(arrays) == 1 and where.is_file():  # A file that the user has named is a sample, whatever it is called.
        candidates = spare
    elif missing or takes_any_name:
        candidates = [array for array in spare if not results.is_result(array.name, [array])]
    else:
        candidates = []
    if len(missing) == len(inputs) == 1 and candidates and (where.is_dir() or len(arrays) == 1):
        found.arrays[inputs[0].name] = candidates
        found.is_renamed = where.suffix.lower() == ".npz" and not _UNNAMED.fullmatch(candidates[0].name)
    elif len(missing) == len(candidates) > 1 and all(_UNNAMED.fullmatch(each.name) for each in candidates):
        found.arrays |= {spec.name: [array] for spec, array in zip(missing, candidates, strict=True)}
        found.notes.append(f"The arrays of {where.name} have no names, and were taken in the order of the inputs.")
    elif missing:
        found.arrays |= _by_shape(candidates, missing, where)
        found.is_renamed = not all(_UNNAMED.fullmatch(each.name) for each in candidates)
    elif takes_any_name:
        (spec,) = inputs
        named = found.arrays[spec.name]
        others = [array for array in candidates if array.fits(spec)]
        _refuse_a_companion_of_each(named, others, where)
        samples = {*named, *others}
        found.arrays[spec.name] = [array for array in arrays if array in samples]
    if found.is_renamed:
        pairs = (f'{listed(each.name for each in found.arrays[spec.name])} for "{spec.name}"' for spec in missing)
        found.notes.append(f"No names of {where.name} are the model's, so its shapes decided: {'; '.join(pairs)}.")
    taken = {array for each in found.arrays.values() for array in each}
    found.left_out = [array.name for array in spare if array not in taken]
    return found


def _refuse_a_companion_of_each(named: Sequence[StoredArray], others: Sequence[StoredArray], folder: Path) -> None:
    """Files that are numbered just as those with the input's name may be their results, or more samples."""
    if {_numbers_in(array.name) for array in named} == {_numbers_in(array.name) for array in others}:
        raise InputError(
            f"{folder} has {listed(array.name for array in others)} beside {listed(array.name for array in named)}, "
            "and both fit the input, so they may be samples or expected results.",
            "keep only the samples in that folder, and name them alike",
        )


def _numbers_in(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", name))


def _by_shape(arrays: Sequence[StoredArray], inputs: Sequence[TensorSpec], where: Path) -> dict[str, list[StoredArray]]:
    """Give each input the one array, or the one numbered series of them, that fits it and no other input."""
    series: dict[str, list[StoredArray]] = {}
    for array in arrays:
        series.setdefault(array.name.rpartition("/")[0] or _NUMBERED.sub("", array.name), []).append(array)
    chosen = {}
    for spec in inputs:
        fitting = [found for each in series.values() if (found := [array for array in each if array.fits(spec)])]
        if not fitting and len(series) == len(inputs) == 1:
            arrays[0].count(spec)  # raises the reason
        if len(fitting) != 1 or any(fitting[0][0].fits(other) for other in inputs if other != spec):
            if where.is_dir():
                raise MisfitError(f"{where} has no samples for the input {spec}.", f"put them in {where / spec.name}")
            held = listed(array.name for array in arrays) or "no other"
            raise MisfitError(f"{where} has no array for the input {spec}; it holds {held}.", "name each as its input")
        chosen[spec.name] = fitting[0]
    return chosen


def _by_name_or_order(
    arrays: Sequence[StoredArray], inputs: Sequence[TensorSpec], fixed: Collection[str], where: str
) -> Found:
    """The arrays of one sample, in a format whose names are optional."""
    names = [spec.name for spec in inputs]
    if set(names) <= {array.name for array in arrays}:
        others = [array.name for array in arrays if array.name not in (*names, *fixed)]
        return Found({array.name: [array] for array in arrays if array.name not in others}, others)
    if len(arrays) != len(inputs):
        raise MisfitError(
            f"{where} gives {len(arrays)} inputs, and the model takes {listed(names)}.", "give each input, by its name"
        )
    found = Found()
    unnamed = []
    for array in arrays:
        if array.name in names and array.name not in found.arrays:
            found.arrays[array.name] = [array]
        else:
            unnamed.append(array)
    for name in names:
        if name not in found.arrays:
            found.arrays[name] = [unnamed.pop(0)]
    return found


def _listed(path: Path, inputs: Sequence[TensorSpec], fixed: Collection[str]) -> Found:
    """Qualcomm's input list: a sample a line, as NAME:=FILE or FILE for each input. "#" and "%" lines name outputs."""
    found = Found()
    listed_as: dict[Path, str] = {}
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), start=1):
        if line and line[0] not in "#%":
            where = f"line {number} of {path}"
            is_one_file = len(inputs) == 1 and line.count(":=") < 2  # whose name may have spaces
            entries = [entry.rpartition(":=") for entry in ([line] if is_one_file else line.split())]
            arrays = []
            for name, _, file in entries:
                place = _locate(file, path, where)
                earlier = listed_as.setdefault(place, file)
                if PureWindowsPath(earlier) != PureWindowsPath(file):
                    raise InputError(
                        f'{where} names "{file[:200]}", an earlier line "{earlier[:200]}", and only {place} is there.',
                        "give each path from the list's folder",
                    )
                held = _arrays_of(place)
                if len(held) != 1:
                    raise InputError(f"{where} names {place}, which holds {len(held)} arrays.", "save one in each file")
                arrays.append(replace(held[0], name=name))
            found.add(_by_name_or_order(arrays, inputs, fixed, where))
    if not found.arrays:
        raise InputError(f"{path} lists no files.", "write a line for each sample, as NAME:=FILE.raw")
    return found


def _locate(name: str, input_list: Path, where: str) -> Path:
    """A list's paths are often from another working folder or machine, so their ends are tried beside the list."""
    parts = PureWindowsPath(name).parts  # reads both kinds of slash
    beside = (input_list.parent.joinpath(*parts[start:]) for start in range(len(parts)))
    found = next((place for place in (input_list.parent / name, Path(name), *beside) if os.path.isfile(place)), None)  # noqa: PTH113
    if found is None:
        raise InputError(f'{where} names "{name[:200]}", which is not a file.', "give each path from the list's folder")
    return found


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX")) or name.lower() in ("thumbs.db", "desktop.ini")


def _in_natural_order(text: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", text)]
