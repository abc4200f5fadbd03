"""Building a language model: the files of its bundle, and the options that change them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay.backends.qnn import decoder_policy
from inlay.backends.qnn.binary import read_binary_info
from inlay.backends.qnn.compile import compile_apart
from tests.support import tiny
from tests.support.folders import snapshot
from tests.support.language_models import CONTEXT, build, random_tokens
from tests.support.logits import bundle_logits, worst_sqnr
from tests.support.vendors import needs_emulator

TOKENS = random_tokens(CONTEXT)


def test_the_manifest_lists_every_file_with_its_hash(built, bundle):
    manifest, files = json.loads((bundle / "inlay.json").read_text()), snapshot(bundle)
    del files["inlay.json"]
    assert {name: file["sha256"] for name, file in manifest["files"].items()} == files
    shipped = [path for path in bundle.iterdir() if path.is_file() and path.name != "inlay.json"]
    assert built.bytes.device == sum(path.stat().st_size for path in shipped)
    assert {"tokenizer.json", "chat_template.jinja", "genai_config.json", "portable/weights.data"} <= set(files)
    assert (manifest["format"], manifest["target"]["soc_model"], manifest["verified"]) == (3, 60, [])


def test_one_binary_holds_both_graphs_for_the_chip(bundle):
    info = read_binary_info(bundle / "part0_qnn.bin")
    assert (info.soc_model, info.htp_arch, [graph.vtcm_mb for graph in info.graphs]) == (60, 73, [8, 8])
    nodes = [node for kind in ("prefill", "decode") for node in ir.load(bundle / f"part0_{kind}.onnx").graph]
    assert [node.op_type for node in nodes] == ["EPContext", "EPContext"]
    assert {node.attributes["ep_cache_context"].value for node in nodes} == {"part0_qnn.bin"}
    assert {node.attributes["partition_name"].value for node in nodes} == {graph.name for graph in info.graphs}


def test_a_short_binary_is_noticed(bundle):
    path = bundle / "part0_qnn.bin"
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(ValueError, match="not a whole context binary"):
        read_binary_info(path)


@pytest.mark.slow
def test_sharing_halves_the_binary_and_the_summary_says_by_how_much(tmp_path):
    model = tiny.write_model(tmp_path / "model", tiny.config(hidden_size=384, intermediate_size=2048))
    result = build(model, tmp_path / "bundle")
    for graph in (tmp_path / "bundle" / "portable").glob("part*.onnx"):
        compile_apart(graph, tmp_path, inlay.Target.load(result.target), lambda amount: None)
    apart = sum(path.stat().st_size for path in tmp_path.glob("*.bin"))
    assert result.bytes.binaries <= 0.55 * apart
    assert result.bytes.saved_by_sharing == pytest.approx(apart - result.bytes.binaries, rel=0.1)


@pytest.mark.usefixtures("empty_cache")
def test_the_same_inputs_give_the_same_bundle_in_any_folder(model, built, tmp_path):
    build(model, tmp_path / "deep" / "é [other] name")
    assert snapshot(tmp_path / "deep" / "é [other] name") == snapshot(Path(built.output))


@pytest.mark.slow
def test_calibration_text_changes_the_ranges(model, built, tmp_path):
    (tmp_path / "mine.txt").write_text(("The quick brown fox, 1 of 27, jumps over a lazy dog! " * 3)[:159])
    result = build(model, tmp_path / "bundle", calibration=tmp_path / "mine.txt")
    assert result.calibration_tokens == 158
    assert "only 158 tokens" in result.warnings[0]
    name = "portable/part0_decode.onnx"
    assert snapshot(tmp_path / "bundle")[name] != snapshot(Path(built.output))[name]


@pytest.mark.slow
def test_a_moved_bundle_runs_without_its_source(tmp_path):
    build(tiny.write_model(tmp_path / "model"), tmp_path / "first")
    before = bundle_logits(tmp_path / "first", TOKENS)
    shutil.rmtree(tmp_path / "model")
    moved = (tmp_path / "first").rename(tmp_path / "second")
    np.testing.assert_array_equal(bundle_logits(moved, TOKENS), before)
    for path in moved.rglob("*"):
        assert (
            path.name in ("inlay.json", "recipe.toml")
            or path.is_dir()
            or str(tmp_path).encode() not in path.read_bytes()
        )


@needs_emulator
@pytest.mark.slow
def test_a_model_cut_into_parts_computes_the_same(model, built, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder_policy, "WEIGHTS_IN_A_PART", (1, 1))
    result = build(model, tmp_path / "cut")
    assert result.parts == 3
    assert sorted(path.name for path in (tmp_path / "cut").glob("*.bin")) == [
        "part0_qnn.bin",
        "part1_qnn.bin",
        "part2_qnn.bin",
    ]
    whole = bundle_logits(built.output, TOKENS)
    np.testing.assert_array_equal(bundle_logits(tmp_path / "cut", TOKENS), whole)
    assert worst_sqnr(bundle_logits(tmp_path / "cut", TOKENS, "emulator"), whole) > 28


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_length": 257}, "max_position_embeddings"),
        ({"context_length": 0}, "context length is 0"),
        ({"prefill_length": 65}, "prefill length is 65"),
        ({"precision": "w2a2"}, "w2a2"),
        ({"calibration": "no-such-file.txt"}, "no-such-file.txt"),
    ],
)
def test_bad_options_leave_nothing(options, message, model, tmp_path):
    with pytest.raises(inlay.InputError, match=message):
        build(model, tmp_path / "bundle", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_default_context_is_no_longer_than_the_model_allows(model, tmp_path):
    result = inlay.build(model, target="SM8650", output=tmp_path / "bundle")
    assert (result.context_length, result.prefill_length) == (256, 64)
