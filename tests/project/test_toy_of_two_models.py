"""A bundle holds several models. The toy task's encoder feeds its decoder, and no file of the source knows of it."""

import json
import re
import string
from pathlib import Path

import pytest

import inlay
import inlay.tasks
from inlay.bundle.folder import Bundle
from inlay.quantize.decoder.feed import DecoderFeed
from inlay.tasklib.decoders.self_check import DecoderCheck
from inlay.tasklib.recipes import recipe_class
from tests.support import tiny
from tests.support.language_models import CONTEXT, PREFILL, build
from tests.support.toys import TOYS, toy_cli, toy_json
from tests.support.vendors import needs_emulator

WORDS = ("cab", "owl", "sky", "fez")


@pytest.fixture(scope="module", autouse=True)
def with_the_toy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inlay.tasks, "__path__", [*inlay.tasks.__path__, str(TOYS / "tasks")])
        recipe_class.cache_clear()
        yield
    recipe_class.cache_clear()


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("reader"))
    (folder / "alphabet.txt").write_text(string.ascii_lowercase)
    (folder.parent / "words.txt").write_text("\n".join(WORDS))
    return folder, folder.parent / "words.txt"


def count_calls(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)

    def counted(*arguments):
        calls.append(name)
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


@needs_emulator
@pytest.mark.compiler
def test_a_refusal_in_the_encoder_does_not_quantize_the_decoder_again(reader, tmp_path, without_rules, monkeypatch):
    """With no rules to foresee it, the real compiler refuses the padding of the margin."""
    model, words = reader
    quantized = count_calls(monkeypatch, DecoderFeed, "quantize")
    judged = count_calls(monkeypatch, DecoderCheck, "judge")
    built = build(model, tmp_path / "bundle", margin=2)
    assert [(node.op, node.rule) for node in built.placement.fallbacks] == [("Pad", "compiler")]
    assert any(warning.startswith("The compiler refused") for warning in built.warnings)
    assert (len(quantized), len(judged)) == (1, 1)

    assert (built.compiled, built.verdict) == (True, "good")
    Bundle.open(built.output).check_files("host", "portable", "compiled")
    assert inlay.verify(built.output, input=words, on="cpu").kl < 0.01


@needs_emulator
@pytest.mark.slow
def test_the_commands_take_it(reader, tmp_path):
    model, words = reader
    bundle = tmp_path / "bundle"
    lengths = ("--context-length", CONTEXT, "--prefill-length", PREFILL, "--draft-length", 0)
    built = toy_json("build", model, "--target", "x-elite", *lengths, "--margin", 0, "-o", bundle)
    assert (built["compiled"], built["verdict"], built["placement"]["cpu_nodes"]) == (True, "good", 0)
    assert built["sample"]["agrees"] is True
    assert built["bytes"]["saved_by_sharing"] > 0
    models = json.loads((bundle / "inlay.json").read_text())["models"]
    assert {name: model["shares_weights"] for name, model in models.items()} == {"encoder": False, "decoder": True}
    assert models["encoder"]["weights"] != models["decoder"]["weights"]

    for place in ("cpu", "emulator"):
        verified = toy_json("verify", bundle, "--input", words, "--on", place)
        assert (verified["verdict"], verified["ran_on"]) == ("good", place)
        assert 0 < verified["kl"] < 0.01

    texts = toy_json("run", bundle, "--input", words, "--on", "cpu")["texts"]
    assert len(set(texts)) == len(WORDS)

    exported = toy_json("export", bundle, "-o", tmp_path / "app", "--for", "device")
    assert {"model_eyes.onnx", "npu_qnn.bin", "part0_qnn.bin", "selftest/cases.txt"} <= set(exported["files"])
    toy_json("export", bundle, "-o", tmp_path / "for-cpu", "--for", "cpu")
    assert toy_json("run", tmp_path / "for-cpu", "--input", words)["texts"] == texts

    moved = toy_json("compile", bundle, "--target", "snapdragon-8-gen-3")
    # The verdict was the emulator's, of the earlier chip.
    assert (moved["target"], moved["verdict"]) == ("snapdragon-8-gen-3", "unchecked")
    assert toy_json("verify", bundle, "--input", words, "--on", "cpu")["verdict"] == "good"
    assert toy_json("run", bundle, "--input", words, "--on", "cpu")["texts"] == texts


@pytest.mark.slow
def test_its_own_option_is_a_flag_that_other_tasks_refuse(model, tmp_path):
    assert "Pixels that the encoder adds" in toy_cli("build", "--help").stdout
    refusal = toy_cli("build", model, "--target", "x-elite", "--margin", 2, "-o", tmp_path / "bundle").stderr
    assert "a language model does not take --margin" in refusal
    assert "it is for handwriting" in refusal


def test_its_own_option_is_checked_in_a_recipe(reader, tmp_path):
    model, _ = reader
    (tmp_path / "recipe.toml").write_text('margin = "wide"')
    with pytest.raises(inlay.InputError, match=r"margin.* is 'wide'"):
        inlay.build(model, recipe=tmp_path / "recipe.toml", target="x-elite", output=tmp_path / "bundle")


def test_no_source_file_knows_of_the_toy():
    for path in Path(inlay.__file__).parent.rglob("*.py"):
        assert not re.search(r"handwriting|alphabet\.txt", path.read_text(encoding="utf-8"), re.IGNORECASE), path
