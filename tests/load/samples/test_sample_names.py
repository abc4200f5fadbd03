"""No sample is dropped for its name, and no integer is misread for its bits."""

import numpy as np
import pytest

import inlay
from inlay.graph.tensors import TensorSpec
from tests.support.samples import IDS, NUMBERS, VALUES, X, read


def save(folder, names):
    """A sample in each file, by the format of its suffix."""
    for name, values in zip(names, VALUES, strict=False):
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".npz":
            np.savez(path, values)
        elif path.suffix == ".raw":
            values.tofile(path)
        else:
            np.save(path, values)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".raw"])
@pytest.mark.parametrize(
    "names",
    [
        ["cat_1", "golden_retriever_1", "target_practice"],
        ["golden_retriever_1", "golden_retriever_2"],
        ["input_1", "label_printer_1", "output_shaft_2", "sold_out"],
        ["cat/1", "golden_retriever/1"],
        ["target_1", "target_2"],
        ["cat", "golden_retriever_1", "x_1", "x_2"],
    ],
    ids=" ".join,
)
def test_samples_with_unlucky_names_are_read(names, suffix, tmp_path):
    save(tmp_path, [name + suffix for name in names])
    found, notes = read(tmp_path)
    np.testing.assert_array_equal(found["x"], VALUES[: len(names)])
    assert notes == ""


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
@pytest.mark.parametrize(
    ("sample", "result"),
    [
        ("input_0", "golden_0"),
        ("x_0", "y_0"),
        ("cat", "cat_out"),
        ("inputs/7", "targets/7"),
        ("noisy_3", "expected_output_3"),
        ("golden_retriever_1", "outputs/golden_retriever_1"),
    ],
)
def test_a_samples_own_result_is_left_out(sample, result, suffix, tmp_path):
    save(tmp_path, [sample + suffix, result + suffix])
    found, notes = read(tmp_path)
    np.testing.assert_array_equal(found["x"], VALUES[:1])
    assert result + suffix in notes


@pytest.mark.parametrize("names", [["noisy_1", "target_1"], ["x_1", "clean_1"], ["input_1", "model_output_1"]])
def test_a_name_that_could_be_either_is_refused(names, tmp_path):
    save(tmp_path, [f"{name}.npy" for name in names])
    with pytest.raises(inlay.InputError, match=f"{names[1]}.* expected result"):
        read(tmp_path)


def test_a_damaged_sample_with_an_unlucky_name_is_not_passed_over(tmp_path):
    save(tmp_path, ["cat.npy"])
    (tmp_path / "golden_retriever.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(inlay.InputError, match=r"golden_retriever\.npy is damaged"):
        read(tmp_path)


def test_samples_of_every_format_in_a_folder_are_read_once(tmp_path):
    save(tmp_path, ["a.npy", "b.npz", "c.raw", "a.raw"])
    np.save(tmp_path / "class_labels.npy", np.arange(3))
    found, notes = read(tmp_path)
    np.testing.assert_array_equal(found["x"], VALUES[:3])
    assert '"a.raw", "class_labels.npy"' in notes


@pytest.mark.parametrize(
    ("values", "stored", "dtype"),
    [
        ([1_700_000_000, 1_700_000_060], "int32", "int32"),
        ([1_700_000_000, 0], "int32", "int64"),
        ([-1, 2**31 - 1], "int32", "int32"),
        ([4_000_000_000, 1_700_000_000], "uint32", "uint32"),
        ([2**24, -3], "float32", "int32"),
    ],
)
def test_raw_integers(values, stored, dtype, tmp_path):
    np.array(values, stored).tofile(tmp_path / "time.raw")
    assert read(tmp_path / "time.raw", TensorSpec("time", dtype, (2,)))[0]["time"].tolist() == [values]


def test_raw_words_that_fit_as_floats_and_as_integers_are_refused(tmp_path):
    np.array([1_700_000_000], "float32").tofile(tmp_path / "time.raw")
    with pytest.raises(inlay.InputError, match="1,700,000,000 if it is float32"):
        read(tmp_path / "time.raw", TensorSpec("time", "int32", (1,)))


def test_a_name_in_an_input_list_counts_though_another_is_missing(tmp_path):
    VALUES[0].tofile(tmp_path / "a.raw")
    NUMBERS[0].tofile(tmp_path / "b.raw")
    (tmp_path / "input_list.txt").write_text("ids:=b.raw a.raw\n")
    np.testing.assert_equal(read(tmp_path, X, IDS)[0], {"x": VALUES[:1], "ids": NUMBERS[:1]})


def test_an_input_list_loses_no_file_and_no_array(tmp_path):
    save(tmp_path, ["0.raw"])
    (tmp_path / "input_list.txt").write_text("cats/0.raw\ndogs/0.raw\n")
    with pytest.raises(inlay.InputError, match=r'line 2 .* "dogs/0\.raw"'):
        read(tmp_path)
    np.savez(tmp_path / "two.npz", *VALUES[:2])
    (tmp_path / "input_list.txt").write_text("two.npz\n")
    with pytest.raises(inlay.InputError, match="holds 2 arrays"):
        read(tmp_path)
