"""A language model's build measures itself, names what is to blame, and mends it."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

import inlay
from inlay import resources
from inlay.load.models.llm import open_llm
from inlay.models.rope import SCALINGS
from inlay.quantize.decoder import leveling, mending
from inlay.quantize.decoder.mending import matrices_to_widen
from inlay.quantize.decoder.npu import NpuQuantizer
from inlay.tasklib.decoders import corpus, judging
from tests.support import loud, tiny
from tests.support.commands import cli, cli_json
from tests.support.families import COMPILED
from tests.support.folders import snapshot
from tests.support.language_models import CONTEXT, build, with_weights_changed


def manifest_of(bundle):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((Path(bundle) / "inlay.json").read_text(), parse_constant=refuse)


@pytest.fixture
def without_leveling(monkeypatch):
    monkeypatch.setattr(leveling, "LOUD", np.inf)
    monkeypatch.setattr(leveling, "FAIRLY_LOUD", np.inf)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["npu", "gpu"])
def test_a_build_ends_with_a_verdict_that_verify_repeats(backend, model, tmp_path):
    options = "--target", "snapdragon-x-elite", "--backend", backend, "--context-length", CONTEXT
    done = cli("build", model, *options, "-o", tmp_path / "bundle")
    assert done.stdout.splitlines()[-1].split()[:2] == ["verdict", "good."]
    report = cli_json("build", model, *options, "-o", tmp_path / "bundle")
    assert (report["verdict"], report["repairs"]) == ("good", [])
    assert manifest_of(tmp_path / "bundle")["judgement"]["value"] == report["kl"]
    passages = corpus.held_out_passages(open_llm(model).tokenizer, CONTEXT, "sample")
    verified = inlay.verify(tmp_path / "bundle", tokens=sum(len(passage.tokens) for passage in passages))
    assert verified.kl == pytest.approx(report["kl"], abs=1e-6)


@pytest.mark.slow
def test_a_passage_on_which_the_model_itself_is_unstable_is_left_out_and_no_more_than_a_few(tmp_path):
    # Only the passage of code has brackets, and every passage but one has spaces.
    in_code = build(loud.cancelling(tmp_path / "rare", ord("(")), tmp_path / "rare-bundle")
    assert in_code.verdict == "good"
    assert "where the model itself moves by a KL of" in in_code.verdict_reason
    everywhere = build(loud.cancelling(tmp_path / "common", ord(" ")), tmp_path / "common-bundle")
    assert everywhere.verdict in ("doubtful", "wrong")
    assert "leaves out" not in everywhere.verdict_reason


def test_no_phrase_of_the_held_out_text_is_in_the_calibration_text():
    def phrases(text):
        words = text.split()
        return {" ".join(words[start : start + 6]) for start in range(len(words) - 5)}

    def texts(name, kind):
        for record in tomllib.loads(corpus._packaged(name))[kind]:
            yield from (record.get(key, "") for key in ("text", "prompt", "completion"))
            yield from (message["content"] for message in record.get("messages", ()))

    calibration = phrases(" ".join([*texts("calibration.toml", "sample"), *texts("rounding.toml", "sample")]))
    sample, spare = (phrases(" ".join(texts("verification.toml", kind))) for kind in ("sample", "spare"))
    assert min(len(sample), len(spare)) > 150
    assert not (sample | spare) & calibration
    assert not sample & spare


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "layer", "tensor"),
    [
        (loud.in_a_neuron, "layer1", "layer1.gated"),
        (lambda folder: loud.in_a_neuron(folder, layer=2), "layer2", "layer2.gated"),
        (loud.in_the_embedding, "embedding", "stream0"),
    ],
)
def test_without_leveling_a_loud_tokens_layer_is_named(make, layer, tensor, without_leveling, tmp_path):
    result = build(make(tmp_path / "model"), tmp_path / "bundle")
    assert result.verdict in ("doubtful", "wrong")
    assert f"{layer} causes the most" in result.verdict_reason
    assert f'"{tensor}"' in result.verdict_reason

    report = cli_json("verify", result.output, "--tokens", 512, status=int(result.verdict == "wrong"))
    worst = report["layers"][0]
    assert report["verdict"] == result.verdict
    assert (worst["name"], worst["tensors"][0]["name"], worst["tensors"][0]["cause"]) == (layer, tensor, "rounding")
    assert tensor in cli("verify", result.output, "--tokens", 512).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {}),
        ("gemma2", {}),
        ("gpt2", {"bits_per_weight": 4.6}),
        ("gemma3", {"backend": "gpu", "precision": "w4a16"}),
        ("llama biased", {"backend": "gpu", "precision": "w4a16"}),
    ],
)
def test_the_layers_losses_add_up_to_the_measured_one(name, options, tmp_path):
    model = tiny.write_model(tmp_path / "model", COMPILED[name] | {"tie_word_embeddings": False})
    verified = inlay.verify(build(model, tmp_path / "bundle", **options).output, tokens=768)
    losses = [layer.kl for layer in verified.layers]
    assert losses == sorted(losses, reverse=True)
    assert {layer.name for layer in verified.layers} >= {"layer0", "layer1", "head"}
    assert sum(losses) == pytest.approx(verified.kl, rel=0.35)


@pytest.mark.compiler
def test_fairly_loud_tokens_are_leveled_once_they_are_to_blame(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr(leveling, "LOUD", 1e6)
    rounded = []
    layer = NpuQuantizer.layer
    monkeypatch.setattr(
        NpuQuantizer, "layer", lambda quantizer, index: rounded.append(index) or layer(quantizer, index)
    )
    result = build(loud.in_a_neuron(tmp_path / "model"), tmp_path / "bundle")
    assert result.verdict == "good"
    assert result.repairs[-1].startswith("Fairly loud tokens are scaled down too. KL went from 0.1")
    assert rounded == list(range(loud.LAYERS))  # The second try came from the cache.


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("backend", "limit"), [("npu", 0.1), ("gpu", 0.08)])
def test_the_worst_matrices_get_more_bits_and_the_cost_is_told(backend, limit, model, tmp_path, monkeypatch):
    options = {"backend": backend, "precision": "w4a16"}
    monkeypatch.setattr(judging, "_GOOD_KL_AT_4_BITS", 1.0)
    first = build(model, tmp_path / "first", **options)
    assert (first.kl > limit, first.repairs) == (True, ())

    monkeypatch.setattr(judging, "_GOOD_KL_AT_4_BITS", limit)
    monkeypatch.setattr(mending, "MOST_GROWTH", 2.0)
    mended = build(model, tmp_path / "mended", **options)
    assert (mended.verdict, mended.kl < limit) == ("good", True)
    assert mended.repairs[0].startswith("More bits went to ")
    assert f"KL went from {first.kl:.4f} to " in mended.repairs[0]
    assert "MB more of weights (+" in mended.repairs[0]
    assert mended.bytes.portable > first.bytes.portable

    inlay.build(recipe=tmp_path / "mended/recipe.toml", output=tmp_path / "again")
    assert snapshot(tmp_path / "again/portable") == snapshot(tmp_path / "mended/portable")


@pytest.mark.slow
def test_a_budget_that_the_user_set_is_kept(model, tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "_GOOD_KL_AT_4_BITS", 0.1)
    result = build(model, tmp_path / "bundle", bits_per_weight=4.6)
    assert (result.verdict, result.repairs) == ("doubtful", ())
    assert result.bits_per_weight <= 4.6
    assert "more --bits-per-weight" in result.verdict_reason


@pytest.mark.slow
def test_bits_that_cannot_help_are_not_spent(model, tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "_GOOD_KL", 1e-5)  # The cache's rounding alone is more.
    result = build(model, tmp_path / "bundle")
    assert (result.verdict, result.repairs) == ("doubtful", ())


@pytest.mark.slow
def test_a_narrow_calibration_text_is_widened_and_judged_on_other_text(model, tmp_path):
    (tmp_path / "mine.txt").write_text("0 1 1 0 " * 20)
    result = build(model, tmp_path / "bundle", calibration=tmp_path / "mine.txt")
    assert result.verdict == "good"
    assert "beyond the calibrated ranges" in result.repairs[0]
    added = corpus.held_out_passages(open_llm(model).tokenizer, CONTEXT, "sample")
    assert result.calibration_tokens == 159 + sum(len(passage.tokens) for passage in added)
    on_the_added_text = inlay.verify(result.output, tokens=result.calibration_tokens - 159)
    assert on_the_added_text.kl != pytest.approx(result.kl, abs=1e-6)


@pytest.mark.slow
def test_a_fault_in_the_graphs_is_not_blamed_on_rounding(model, tmp_path, monkeypatch, empty_cache):
    monkeypatch.setitem(SCALINGS, "default", lambda rope, frequencies, length: (frequencies / 2, 1.0))
    result = build(model, tmp_path / "bundle")
    assert result.verdict != "good"
    assert "Rounding explains little of that." in result.verdict_reason
    assert result.repairs == ()


@pytest.mark.parametrize(("precision", "limit"), [("w8a16", 0.03), ("fp16", 0.03), ("w4a16", 0.2)])
def test_the_limit_follows_the_precision(precision, limit):
    assert judging.good_kl(precision) == limit


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_logits_that_overflow_are_wrong_in_json_too(model, tmp_path):
    def enlarge_the_head(weights):
        (head,) = (array for array in weights.values() if tiny.SIZES["vocab_size"] in array.shape)
        head[:] = np.sign(head) * 60000

    sound = build(model, tmp_path / "sound", backend="gpu")
    bundle = with_weights_changed(sound, tmp_path / "bundle", "portable/part0_decode.onnx", enlarge_the_head)
    report = cli_json("verify", bundle, "--tokens", 64, "--max-kl", 5, status=1)
    assert (report["verdict"], report["kl"], report["passed"]) == ("wrong", None, False)
    assert "NaN or infinity" in report["verdict_reason"]
    assert report["layers"][0]["name"] == "head"
    assert manifest_of(bundle)["judgement"]["verdict"] == "wrong"
    done = cli("verify", bundle, "--tokens", 64)
    assert (done.returncode, "WRONG" in done.stdout, "Warning" in done.stderr) == (1, True, False)


@pytest.mark.slow
def test_a_machine_too_small_for_the_reference_cpu_still_builds(model, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "require_memory", lambda *_: None)
    monkeypatch.setattr(resources, "free_memory", lambda **_: 1000)
    result = build(model, tmp_path / "bundle")
    assert (result.verdict, result.kl, result.compiled) == ("unchecked", None, True)
    assert "GiB of memory" in result.verdict_reason


def test_matrices_are_widened_by_what_they_save_for_each_byte():
    losses = {"large": 0.05, "small": 0.02, "poor": 0.001, "too large": 0.5}
    extra_bytes = {"large": 100, "small": 10, "poor": 10, "too large": 1000}
    assert matrices_to_widen(losses, extra_bytes, wanted=0.06, room=200) == (["small", "large"], pytest.approx(0.07))
    assert matrices_to_widen(losses, extra_bytes, wanted=0.01, room=200) == (["small"], 0.02)
