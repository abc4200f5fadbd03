"""A model of another format, and a mistyped folder, are called what they are."""

import gzip
import shutil
import types

import huggingface_hub
import pytest

import inlay
from tests.support.networks import perceptron, saved

GGUF = b"GGUF\x03\x00\x00\x00" + bytes(99)


def refusal(model, output, **options):
    with pytest.raises(inlay.InputError) as raised:
        inlay.build(model, target="x-elite", output=output, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.gguf", GGUF, ("GGUF", "safetensors")),
        ("model.onnx", GGUF, ("GGUF", "safetensors")),
        ("ggml-tiny.bin", b"lmgg" + bytes(99), ("GGML", "safetensors")),
        ("model.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), ("Keras", "TFLite")),
        ("model.keras", b"PK\x03\x04" + bytes(99), ("Keras", "TFLite")),
        ("frozen.pb", b"\x0a\x03abc", ("TensorFlow", "tf2onnx")),
        ("model.ort", b"\x14\x00\x00\x00ORTM" + bytes(99), ("ORT format", ".onnx")),
        ("model.pte", b"\x14\x00\x00\x00ET12" + bytes(99), ("ExecuTorch", ".pt2")),
        ("model.mlmodel", b"\x08\x04", ("Core ML", "converted from")),
        ("model.tar.gz", gzip.compress(b"a"), ("archive", "unpack")),
        ("model.tflite", b"\n\n<!DOCTYPE html>", ("web page", "download")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_format_is_named(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    message = refusal(tmp_path / name, tmp_path / "bundle")
    assert all(word in message for word in words), message


def test_an_onnx_file_is_read_whatever_its_suffix(tmp_path):
    assert inlay.check(saved(perceptron, tmp_path).rename(tmp_path / "model.pb"), target="x-elite").nodes


@pytest.mark.parametrize("kept", [(), ("config.json",), ("config.json", "tokenizer.json")], ids=str)
def test_a_folder_or_a_hub_model_of_gguf_files_is_named(kept, model, tmp_path, monkeypatch):
    (folder := tmp_path / "c0ffee").mkdir()
    for name in kept:
        shutil.copy(model / name, folder)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_given, **_options: str(folder))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_given, **_options: [*kept, "Q4/model.gguf"])
    assert "owner/model has Q4/model.gguf, by its name a model in llama.cpp's GGUF" in refusal(
        "owner/model", tmp_path / "b"
    )
    (folder / "model.gguf").write_bytes(GGUF)
    assert "GGUF format" in refusal(folder, tmp_path / "b")


def test_a_gguf_file_is_named_wherever_it_is_given(model, tmp_path):
    for name in ("owner/model/file.gguf", "owner/model-GGUF:Q4_K_M"):
        assert "GGUF format" in refusal(name, tmp_path / "bundle")
    (tmp_path / "lora.gguf").write_bytes(GGUF)
    assert "GGUF format" in refusal(model, tmp_path / "bundle", adapter=tmp_path / "lora.gguf")


def test_a_mistyped_folder_gets_no_advice_on_gated_models(tmp_path, monkeypatch):
    def snapshot_download(*_given, **_options):
        cause = RuntimeError("401 from the hub")
        cause.response = types.SimpleNamespace(status_code=401)
        raise huggingface_hub.errors.LocalEntryNotFoundError("no snapshot") from cause

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/llama").mkdir(parents=True)
    message = refusal("models/lama", "bundle")
    assert message.startswith("there is no folder models/lama")
    assert message.endswith("llama")
    assert "login" not in message
    assert refusal("./models/lama", "bundle").endswith("llama")
    assert "gated" not in refusal("modles/llama", "bundle")
