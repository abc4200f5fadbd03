"""Say which of a model's inputs each stored array is for."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from inlay.errors import InputError
from inlay.graph.tensors import TensorSpec
from inlay.load.samples.arrays import MisfitError, StoredArray
from inlay.load.samples.result_names import ResultNames
from inlay.load.samples.sample_files import listed

_NUMBERED = re.compile(r"[_.-]?\d+$")
# `numpy.savez` gives such names to arrays that have none.
_UNNAMED = re.compile(r"arr_\d+")


@dataclass
class MatchedArrays:
    """The arrays of each input."""

    arrays: dict[str, list[StoredArray]] = field(default_factory=dict)
    # These are the names of the arrays and files that belong to no input.
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # This is set if some array has another name than its input.
    is_renamed: bool = False

    def add(self, other: MatchedArrays) -> None:
        for name, arrays in other.arrays.items():
            self.arrays.setdefault(name, []).extend(arrays)
        self.left_out += other.left_out
        self.notes += other.notes
        self.is_renamed |= other.is_renamed

    def all_arrays(self) -> list[StoredArray]:
        joined = []
        for arrays in self.arrays.values():
            joined += arrays
        return joined


def match_arrays(
    arrays: Sequence[StoredArray],
    inputs: Sequence[TensorSpec],
    fixed: Collection[str],
    where: Path,
    results: ResultNames,
) -> MatchedArrays:
    """By name where that can be done: NAME, NAME_7, NAME/7 or 7/NAME. The others go by order, or by shape and type."""
    input_names = _tensors_by_any_name(inputs) | {name: name for name in fixed}
    matched = MatchedArrays()
    spare = []
    for array in arrays:
        if name := input_named_by(array, input_names):
            matched.arrays.setdefault(input_names[name], []).append(array)
        else:
            spare.append(array)

    missing = [spec for spec in inputs if spec.name not in matched.arrays]
    takes_any_name = len(inputs) == 1 and where.is_dir()
    candidates = []
    if len(arrays) == 1 and where.is_file():  # A file that the user has named is a sample, whatever it is called.
        candidates = spare
    elif missing or takes_any_name:
        for array in spare:
            if not results.is_result(array.name, [array]):
                candidates.append(array)
    are_unnamed = all(_UNNAMED.fullmatch(array.name) for array in candidates)

    if len(missing) == len(inputs) == 1 and candidates and (where.is_dir() or len(arrays) == 1):
        matched.arrays[inputs[0].name] = candidates
        matched.is_renamed = where.suffix.lower() == ".npz" and not _UNNAMED.fullmatch(candidates[0].name)
    elif len(missing) == len(candidates) > 1 and are_unnamed:
        for spec, array in zip(missing, candidates, strict=True):
            matched.arrays[spec.name] = [array]
        matched.notes.append(f"The arrays of {where.name} have no names, and were taken in the order of the inputs.")
    elif missing:
        matched.arrays |= _match_by_shape(candidates, missing, where)
        matched.is_renamed = not are_unnamed
    elif takes_any_name:
        (spec,) = inputs
        named = matched.arrays[spec.name]
        others = _fitting(candidates, spec)
        _refuse_companions(named, others, where)
        samples = {*named, *others}
        matched.arrays[spec.name] = [array for array in arrays if array in samples]

    if matched.is_renamed:
        pairs = []
        for spec in missing:
            pairs.append(f'{_listed_arrays(matched.arrays[spec.name])} for "{spec.name}"')
        matched.notes.append(f"No names of {where.name} are the model's, so its shapes decided: {'; '.join(pairs)}.")
    taken = set(matched.all_arrays())
    matched.left_out = [array.name for array in spare if array not in taken]
    return matched


def match_one_sample(
    arrays: Sequence[StoredArray], inputs: Sequence[TensorSpec], fixed: Collection[str], where: str
) -> MatchedArrays:
    """By name, or else by order, for a format in which names are optional."""
    input_names = [spec.name for spec in inputs]
    tensors = _tensors_by_any_name(inputs)
    arrays = [replace(array, name=tensors.get(array.name, array.name)) for array in arrays]
    array_names = {array.name for array in arrays}
    matched = MatchedArrays()
    if array_names.issuperset(input_names):
        for array in arrays:
            if array.name in input_names or array.name in fixed:
                matched.arrays[array.name] = [array]
            else:
                matched.left_out.append(array.name)
        return matched

    if len(arrays) != len(inputs):
        raise MisfitError(
            f"{where} gives {len(arrays)} inputs, and the model takes {listed(input_names)}.",
            "give each input, by its name",
        )
    unnamed = []
    for array in arrays:
        if array.name in input_names and array.name not in matched.arrays:
            matched.arrays[array.name] = [array]
        else:
            unnamed.append(array)
    for name in input_names:
        if name not in matched.arrays:
            matched.arrays[name] = [unnamed.pop(0)]
    return matched


def _tensors_by_any_name(inputs: Sequence[TensorSpec]) -> dict[str, str]:
    return {spec.public_name: spec.name for spec in inputs} | {spec.name: spec.name for spec in inputs}


def input_named_by(array: StoredArray, input_names: Collection[str]) -> str | None:
    folder, _, stem = array.name.rpartition("/")
    without_number = _NUMBERED.sub("", array.name)
    for guess in (array.name, folder, without_number, stem):
        if guess in input_names:
            return guess
    return None


def _refuse_companions(named: Sequence[StoredArray], others: Sequence[StoredArray], folder: Path) -> None:
    """Files that are numbered just as those with the input's name may be their results, or more samples."""
    if _numberings(named) == _numberings(others):
        raise InputError(
            f"{folder} has {_listed_arrays(others)} beside {_listed_arrays(named)}, "
            "and both fit the input, so they may be samples or expected results.",
            "keep only the samples in that folder, and name them alike",
        )


def _numberings(arrays: Sequence[StoredArray]) -> set[tuple[str, ...]]:
    return {tuple(re.findall(r"\d+", array.name)) for array in arrays}


def _match_by_shape(
    arrays: Sequence[StoredArray], inputs: Sequence[TensorSpec], where: Path
) -> dict[str, list[StoredArray]]:
    """Give each input the one array, or the one numbered series of them, that fits it and no other input."""
    series_by_name: dict[str, list[StoredArray]] = {}
    for array in arrays:
        folder, _, _ = array.name.rpartition("/")
        series_name = folder or _NUMBERED.sub("", array.name)
        series_by_name.setdefault(series_name, []).append(array)

    chosen = {}
    for spec in inputs:
        fitting_series = []
        for series in series_by_name.values():
            if fitting := _fitting(series, spec):
                fitting_series.append(fitting)
        if not fitting_series and len(series_by_name) == len(inputs) == 1:
            arrays[0].count(spec)  # This raises the reason why it does not fit.
        if len(fitting_series) != 1:
            raise _no_array_for(spec, arrays, where)
        (series,) = fitting_series
        for other in inputs:
            if other != spec and series[0].fits(other):
                raise _no_array_for(spec, arrays, where)
        chosen[spec.name] = series
    return chosen


def _no_array_for(spec: TensorSpec, arrays: Sequence[StoredArray], where: Path) -> MisfitError:
    if where.is_dir():
        return MisfitError(f"{where} has no samples for the input {spec}.", f"put them in {where / spec.name}")
    held = _listed_arrays(arrays) or "no other"
    return MisfitError(f"{where} has no array for the input {spec}; it holds {held}.", "name each as its input")


def _fitting(arrays: Sequence[StoredArray], spec: TensorSpec) -> list[StoredArray]:
    return [array for array in arrays if array.fits(spec)]


def _listed_arrays(arrays: Sequence[StoredArray]) -> str:
    return listed(array.name for array in arrays)
