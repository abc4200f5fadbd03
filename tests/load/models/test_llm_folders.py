"""A language model's folder or name on the hub, whole or damaged."""

import codecs
import json
import shutil
import types

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from inlay import InputError
from inlay.load.models.llm import open_llm
from tests.support import tiny
from tests.support.folders import edit_json

SHARD = "model-2-of-3.safetensors"
INDEX = "model.safetensors.index.json"


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def point_shard_at(folder, name):
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({"model.norm.weight": name}))


DAMAGE = {
    "truncated data": (lambda f: cut(f / SHARD, -100), f"{SHARD} is truncated"),
    "truncated header": (lambda f: cut(f / SHARD, 20), f"{SHARD} is truncated"),
    "empty shard": (lambda f: cut(f / SHARD, 0), f"{SHARD} is truncated"),
    "missing shard": (lambda f: (f / SHARD).unlink(), f"lacks {SHARD}"),
    "lfs pointer": (lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    "integer weights": (lambda f: save_file({"x": np.zeros(2, np.int8)}, f / SHARD), "type I8"),
    "no weights": (lambda f: (f / INDEX).unlink(), "does not open pickled"),
    "shard outside": (lambda f: point_shard_at(f, "../x.safetensors"), "not a file of its own folder"),
    "shard on a drive": (lambda f: point_shard_at(f, "C:\\x.safetensors"), "not a file of its own folder"),
    "no tokenizer": (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer.json"),
    "cut tokenizer": (lambda f: cut(f / "tokenizer.json", 99), "not a tokenizer"),
    "no config": (lambda f: (f / "config.json").unlink(), "no config.json"),
    "cut config": (lambda f: cut(f / "config.json", 30), "config.json is not valid JSON"),
    "deep config": (lambda f: (f / "config.json").write_text("[" * 100_000), "nests deeper"),
    "list config": (lambda f: (f / "config.json").write_text("[]"), "JSON object"),
    "bad template": (lambda f: (f / "chat_template.jinja").write_text("{% for"), "template does not parse"),
}
MISMATCHES = {
    "intermediate_size": (64, r"gate_proj.weight.*\[128, 96\].*\[64, 96\]"),
    "num_hidden_layers": (1, "model.layers.1.*no use for"),
    "attention_bias": (True, "no tensor.*q_proj.bias"),
    "vocab_size": (100, "ids up to 257"),
    "eos_token_id": ("</s>", "eos_token_id"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_folder_is_refused_with_the_cause(name, tmp_path):
    damage, message = DAMAGE[name]
    damage(tiny.write_model(tmp_path, shards=3))
    with pytest.raises(InputError, match=message):
        open_llm(tmp_path).weights()


@pytest.mark.parametrize("key", MISMATCHES)
def test_a_config_that_does_not_match_the_files(key, tmp_path):
    value, message = MISMATCHES[key]
    edit_json(tiny.write_model(tmp_path) / "config.json", lambda config: config.update({key: value}))
    with pytest.raises(InputError, match=message):
        open_llm(tmp_path).weights()


def test_nan_in_a_weight_names_the_tensor(tmp_path):
    tiny.write_model(tmp_path, change=lambda made: made["model.norm.weight"].fill(np.nan))
    with pytest.raises(InputError, match=r"model\.norm\.weight.*NaN"):
        open_llm(tmp_path).weights().final_norm()


def test_a_tied_pair_saved_under_the_heads_name(tmp_path):
    def rename(made):
        made["lm_head.weight"] = made.pop("model.embed_tokens.weight")

    weights = open_llm(tiny.write_model(tmp_path, tiny.config(tie_word_embeddings=True), change=rename)).weights()
    np.testing.assert_array_equal(weights.embedding(), weights.head())


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")])
def test_json_saved_on_windows_reads_the_same(model, mark, encoding, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    for path in folder.glob("*.json"):
        path.write_bytes(
            mark + json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode(encoding)
        )
    saved, clean = open_llm(folder), open_llm(model)
    assert saved.config == clean.config
    assert saved.tokenizer.encode("é</s>") == [0xC3, 0xA9, tiny.EOS]


def test_end_tokens_come_from_every_file_that_names_one(tmp_path):
    tiny.write_model(tmp_path, tiny.config(eos_token_id=5))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 5]}')
    assert open_llm(tmp_path).end_tokens == (7, 5, tiny.EOS)


@pytest.mark.parametrize("name", ["./nowhere", "no such model", "/no/such/folder", "a/b/c", ""])
def test_a_name_that_cannot_be_on_the_hub_is_refused_at_once(name):
    with pytest.raises(InputError, match="neither a folder nor a hub name"):
        open_llm(name)


def test_a_hub_model_is_fetched_from_one_commit_and_its_weights_last(tmp_path, monkeypatch):
    remote, local, calls = tiny.write_model(tmp_path / "remote", shards=3), tmp_path / "c0ffee", []
    local.mkdir()

    def snapshot_download(name, revision, allow_patterns):
        calls.append((revision, allow_patterns))
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            shutil.copy(path, local)
        return str(local)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    source = open_llm("owner/model")
    assert source.source.revision == "c0ffee"
    assert not list(local.glob("*.safetensors"))
    source.weights()
    assert calls[-1] == ("c0ffee", [*(f"model-{i}-of-3.safetensors" for i in (1, 2, 3)), "config.json"])


def test_a_model_that_the_hub_does_not_give(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="owner/no-such-model is not a folder, and the hub did not give it"):
        open_llm("owner/no-such-model")


@pytest.mark.parametrize(("status", "says_to_log_in"), [(401, True), (403, True), (502, False)])
def test_a_refusal_of_access_says_how_to_log_in(status, says_to_log_in, monkeypatch):
    def snapshot_download(*_given, **_options):
        cause = RuntimeError(f"{status} from the hub")
        cause.response = types.SimpleNamespace(status_code=status)
        raise huggingface_hub.errors.LocalEntryNotFoundError("no snapshot") from cause

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(InputError) as refusal:
        open_llm("owner/gated")
    assert ("hf auth login" in refusal.value.next_step) == says_to_log_in
