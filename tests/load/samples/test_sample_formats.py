"""Samples as people have them. Nothing is passed over without a word."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import inlay
from inlay.graph.tensors import TensorSpec
from inlay.tasklib.decoders.sample_files import read_samples
from tests.support.samples import IDS, NUMBERS, VALUES, X, read

PICTURE = TensorSpec("x", "uint8", (1, 6, 6, 3))


def assert_both_inputs(path):
    found, notes = read(path, X, IDS)
    np.testing.assert_equal(found, {"x": VALUES, "ids": NUMBERS})
    return notes


@pytest.mark.parametrize(
    ("arguments", "keywords", "note"),
    [
        (list(VALUES), {}, ""),
        ([VALUES, np.arange(12)], {}, '"arr_1"'),
        ([], {"images": VALUES}, '"images" for "x"'),
        ([], {"images": VALUES, "outputs": -VALUES}, 'inputs: "outputs"'),
        ([], {f"sample_{index}": x for index, x in enumerate(VALUES)}, "and 7 more"),
    ],
)
def test_unnamed_or_renamed_arrays(arguments, keywords, note, tmp_path):
    np.savez(tmp_path / "samples.npz", *arguments, **keywords)
    found, notes = read(tmp_path / "samples.npz")
    assert np.array_equal(found["x"], VALUES)
    assert note in notes if note else not notes


def test_several_inputs_go_by_order_or_by_shape(tmp_path):
    np.savez(path := tmp_path / "samples.npz", VALUES, NUMBERS)
    assert "in the order of the inputs" in assert_both_inputs(path)
    np.savez(path, tokens=NUMBERS, features=VALUES)
    assert '"tokens" for "ids"' in assert_both_inputs(path)
    with pytest.raises(inlay.InputError, match='no array for the input "ids"'):
        read(path, IDS, TensorSpec("mask", "int64", (1, 5)))


def test_a_folder_of_npz_files(tmp_path):
    for index in range(12):
        np.savez(tmp_path / f"batch{index}.npz", x=VALUES[index], ids=NUMBERS[index])
    assert assert_both_inputs(tmp_path) == ""


def test_results_beside_the_samples_are_no_samples(tmp_path):
    for index, x in enumerate(VALUES):
        np.save(tmp_path / f"input_{index}.npy", x)
        np.save(tmp_path / f"output_{index}.npy", -x)
    found, notes = read(tmp_path)
    assert np.array_equal(found["x"], VALUES)
    assert '"output_0.npy"' in notes


@pytest.mark.parametrize(
    ("line", "ids_type"),
    [
        ("ids:=raw/ids{0}.raw x:=raw/x{0}.raw", np.float32),
        ("raw/x{0}.raw  raw/ids{0}.raw ", np.int32),
        ("x:=/elsewhere/raw/x{0}.raw ids:=C:\\data\\raw\\ids{0}.raw", np.int64),
    ],
)
def test_raw_files_with_an_input_list(line, ids_type, tmp_path):
    (tmp_path / "raw").mkdir()
    for index in range(12):
        VALUES[index].tofile(tmp_path / f"raw/x{index}.raw")
        NUMBERS[index].astype(ids_type).tofile(tmp_path / f"raw/ids{index}.raw")
    text = "\r\n".join(["#logits", *map(line.format, range(12)), ""])
    (tmp_path / "input_list.txt").write_bytes(text.encode("utf-8-sig"))
    assert assert_both_inputs(tmp_path) == assert_both_inputs(tmp_path / "input_list.txt") == ""
    (tmp_path / "raw/x3.raw").write_bytes(b"short")
    with pytest.raises(inlay.InputError, match=r"x3\.raw has 5 bytes"):
        read(tmp_path, X, IDS)
    (tmp_path / "raw/x3.raw").unlink()
    with pytest.raises(inlay.InputError, match=r"line 5 .* is not a file"):
        read(tmp_path, X, IDS)


@pytest.mark.parametrize("named", [True, False])
def test_onnx_test_data_sets(named, tmp_path):
    for index in range(12):
        (folder := tmp_path / f"test_data_set_{index}").mkdir()
        arrays = {"input_0": ("x", VALUES), "input_1": ("ids", NUMBERS), "output_0": ("y", VALUES)}
        for file, (name, array) in arrays.items():
            onnx.save_tensor(onnx.numpy_helper.from_array(array[index], name * named), folder / f"{file}.pb")
    assert "output_0.pb" in assert_both_inputs(tmp_path)
    assert np.array_equal(read(folder, X, IDS)[0]["x"], VALUES[-1:])
    (folder / "input_0.pb").write_bytes(b"\xff" * 9)
    with pytest.raises(inlay.InputError, match="is not an ONNX tensor"):
        read(tmp_path, X, IDS)


def test_a_bool_mask_for_a_float_input(tmp_path):
    np.save(tmp_path / "mask.npy", VALUES > 0)
    np.testing.assert_array_equal(read(tmp_path / "mask.npy")[0]["x"], (VALUES > 0).astype(np.float32), strict=True)


def test_samples_may_have_a_fixed_input_only_at_its_value(tmp_path):
    np.savez(path := tmp_path / "samples.npz", x=VALUES, rate=np.full(12, 16000))
    assert read(path, fixed={"rate": [16000]})[1] == ""
    with pytest.raises(inlay.InputError, match=r'"rate" of .* is \[16000\].*fixed at \[8000\]'):
        read(path, fixed={"rate": [8000]})


def test_one_image_or_images_beside_labels_and_behind_links(tmp_path):
    photos, elsewhere = tmp_path / "photos", tmp_path / "elsewhere"
    for folder, names in ((photos, ["a.tga", "b.pcx", "c"]), (elsewhere, ["d.jp2"])):
        folder.mkdir()
        for name in names:
            Image.new("RGB", (8, 8), (9, 99, 199)).save(folder / name, None if "." in name else "PNG")
    (photos / "more").symlink_to(elsewhere)
    (elsewhere / "back").symlink_to(photos)
    np.save(photos / "classes.npy", np.arange(4))
    (photos / "labels.txt").write_text("cat\n")
    found, notes = read(photos, PICTURE)
    assert found["x"].shape[0] == 4
    assert (found["x"] == (9, 99, 199)).all()
    assert '"classes.npy", "labels.txt"' in notes
    assert read(photos / "a.tga", PICTURE)[0]["x"].shape[0] == 1


@pytest.mark.parametrize(("dtype", "white"), [("float32", 1), ("float32", 255), ("int32", 65535), ("int32", 2**31 - 1)])
def test_float_and_32_bit_tiffs(dtype, white, tmp_path):
    for name, level in (("bright", 0.8), ("dark", 0.002)):
        Image.fromarray(np.full((8, 8), level * white).astype(dtype)).save(tmp_path / f"{name}.tiff")
    found, notes = read(tmp_path, PICTURE)
    assert found["x"][:, 0, 0, 0, 0].tolist() == [204, 1]
    assert f"{white:,} was taken for white" in notes


def test_later_frames_are_mentioned(tmp_path):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "film.gif", save_all=True, append_images=[second])
    assert "Only the first frame was read of film.gif" in read(tmp_path, PICTURE)[1]


ANSWER = {"role": "assistant", "content": "Oui"}


@pytest.mark.parametrize("layout", ["line.jsonl", "lines.json", "indented.json"])
@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Translate", "input": "Yes", "output": "Oui"},
        {"conversations": [{"from": "human", "value": "Translate\n\nYes"}, {"from": "gpt", "value": "Oui"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Translate\n\nYes"}]}, ANSWER]},
        {"messages": [{"role": "Human", "content": "Translate\n\nYes"}, {"role": " Assistant", "content": "Oui"}]},
    ],
    ids=["Alpaca", "ShareGPT", "parts", "roles as typed"],
)
def test_calibration_records(record, layout, tmp_path):
    count = 2 if layout == "lines.json" else 1
    text = json.dumps(record, indent=2 if layout == "indented.json" else None) + "\n"
    (tmp_path / layout).write_text(text * count)
    assert read_samples(tmp_path / layout) == [[{"role": "user", "content": "Translate\n\nYes"}, ANSWER]] * count


def test_a_part_that_is_not_text_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}))
    with pytest.raises(inlay.InputError, match=r"line 1 .* has a part that is not text"):
        read_samples(tmp_path / "a.jsonl")
