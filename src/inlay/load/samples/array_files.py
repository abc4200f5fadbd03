"""Find the arrays for a model's inputs in a file or a folder."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from inlay.errors import InputError
from inlay.graph.tensors import TensorSpec
from inlay.load.samples.arrays import (
    MisfitError,
    NumpyArray,
    ProtoArray,
    RawArray,
    StoredArray,
    numpy_arrays,
    read_tensor_proto,
    stored_arrays,
)
from inlay.load.samples.input_lists import read_input_list
from inlay.load.samples.matching import MatchedArrays, match_arrays, match_one_sample
from inlay.load.samples.result_names import ResultNames
from inlay.load.samples.sample_files import is_input_list, listed

# The files in ONNX's folders of test data have such names.
_TEST_INPUT = re.compile(r"input_(\d+)\.pb")


def find_in_file(path: Path, inputs: Sequence[TensorSpec], fixed: Collection[str]) -> MatchedArrays:
    if path.suffix.lower() == ".txt":
        return read_input_list(path, inputs, fixed)
    arrays = stored_arrays(path)
    results = ResultNames([array.name for array in arrays], inputs)
    return match_arrays(arrays, inputs, fixed, path, results)


def find_in_folder(
    folder: Path, files: Sequence[Path], inputs: Sequence[TensorSpec], fixed: Collection[str]
) -> MatchedArrays:
    """What the folder's input list names, or else its test data sets, or else its .npy, .raw and .npz files."""
    input_lists = []
    data_sets: dict[Path, list[Path]] = {}
    for file in files:
        if file.parent == folder and is_input_list(file):
            input_lists.append(file)
        if _TEST_INPUT.fullmatch(file.name):
            data_sets.setdefault(file.parent, []).append(file)
    if len(input_lists) > 1:
        names = listed(file.name for file in input_lists)
        raise InputError(f"{folder} holds several input lists: {names}.", "name one")

    if input_lists:
        matched = read_input_list(input_lists[0], inputs, fixed)
    elif data_sets:
        matched = _in_data_sets(data_sets, inputs, fixed)
    else:
        matched = _in_array_files(folder, files, inputs, fixed)

    used = {array.path for array in matched.all_arrays()}.union(input_lists)
    for file in files:
        if file not in used:
            matched.left_out.append(file.relative_to(folder).as_posix())
    return matched


def _in_data_sets(
    data_sets: Mapping[Path, Sequence[Path]], inputs: Sequence[TensorSpec], fixed: Collection[str]
) -> MatchedArrays:
    """Each data set is a folder with the files of one sample."""
    matched = MatchedArrays()
    for folder, files in data_sets.items():
        arrays = []
        for file in files:
            name, _ = read_tensor_proto(file)
            arrays.append(ProtoArray(file, name))
        matched.add(match_one_sample(arrays, inputs, fixed, str(folder)))
    return matched


def _in_array_files(
    folder: Path, files: Sequence[Path], inputs: Sequence[TensorSpec], fixed: Collection[str]
) -> MatchedArrays:
    """The samples of each format. A format whose files do not fit is passed over, if another has samples."""
    names = {file: file.relative_to(folder).with_suffix("").as_posix() for file in files}
    results = ResultNames(names.values(), inputs)
    matched = MatchedArrays()
    misfits = []
    names_read: set[str] = set()
    for suffix in (".npy", ".npz", ".raw"):
        names_in_format = {}
        for file, name in names.items():
            # A file with the name of one that was read is the same sample in another format.
            if file.suffix.lower() == suffix and name not in names_read:
                names_in_format[file] = name
        if not names_in_format:
            continue
        try:
            if suffix == ".npz":
                in_format = _in_archives(names_in_format, inputs, fixed, results)
            else:
                arrays = [_single_array(file, name) for file, name in names_in_format.items()]
                in_format = match_arrays(arrays, inputs, fixed, folder, results)
                in_format.left_out.clear()  # The caller names them, as files.
            _refuse_if_none_fits(in_format, inputs)
        except MisfitError as misfit:
            misfits.append(misfit)
            continue
        matched.add(in_format)
        for array in in_format.all_arrays():
            names_read.add(names[array.path])
    if misfits and not matched.arrays:
        raise misfits[0]
    return matched


def _single_array(file: Path, name: str) -> StoredArray:
    if file.suffix.lower() == ".npy":
        return NumpyArray(file, name)
    return RawArray(file, name)


def _refuse_if_none_fits(matched: MatchedArrays, inputs: Sequence[TensorSpec]) -> None:
    for spec in inputs:
        arrays = matched.arrays.get(spec.name, [])
        if arrays and not any(array.fits(spec) for array in arrays):
            arrays[0].count(spec)  # This raises the reason why it does not fit.


def _in_archives(
    names: Mapping[Path, str], inputs: Sequence[TensorSpec], fixed: Collection[str], results: ResultNames
) -> MatchedArrays:
    input_names = {name for spec in inputs for name in (spec.name, spec.public_name)}
    matched = MatchedArrays()
    misfits = []
    for file, name in names.items():
        arrays = numpy_arrays(file)
        names_an_input = any(array.name in input_names for array in arrays)
        if not names_an_input and results.is_result(name, arrays):
            continue
        try:
            matched.add(find_in_file(file, inputs, fixed))
        except MisfitError as misfit:
            misfits.append(misfit)
    if misfits and matched.arrays:
        # For a MisfitError, the caller would also pass over the archives that do fit.
        raise InputError(misfits[0].cause, misfits[0].next_step)
    if misfits:
        raise misfits[0]
    return matched
