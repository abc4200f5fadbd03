"""Several context lengths on one set of weights, and prefill's head for the last token."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import inlay
from inlay.backends.qnn.binary import read_binary_info
from inlay.bundle.folder import Bundle
from inlay.models.config_json import parse_config
from inlay.pipeline.bench import bench
from inlay.tasklib.decoders.lengths import context_lengths
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.settings import settings_of
from tests.support import tiny
from tests.support.language_models import CONTEXT, build, load_model, random_tokens
from tests.support.logits import bundle_logits, mixed_logits, worst_sqnr
from tests.support.vendors import needs_emulator

TOKENS = random_tokens(CONTEXT)


@pytest.fixture(scope="module")
def several(model, tmp_path_factory):
    return build(model, tmp_path_factory.mktemp("several") / "bundle", context_length=[CONTEXT, 21])


def test_one_binary_holds_them_all_and_genai_gets_the_longest(several, built):
    folder = Path(several.output)
    assert (several.context_length, several.context_lengths) == (CONTEXT, (21, CONTEXT))
    assert [bool(graph.shared_weight_bytes) for graph in read_binary_info(folder / "part0_qnn.bin").graphs] == [
        True
    ] * 4
    assert (folder / "portable/weights.data").read_bytes() == Path(built.output, "portable/weights.data").read_bytes()
    configs = [json.loads(Path(each, "genai_config.json").read_text()) for each in (folder, built.output)]
    for idle in ("part0_prefill_21", "part0_decode_21"):
        configs[0]["model"]["decoder"]["pipeline"][0].pop(idle, None)
    assert configs[0] == configs[1]
    assert json.loads((folder / "inlay.json").read_text())["recipe"]["context_length"] == [21, CONTEXT]


@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=needs_emulator)])
def test_they_compute_what_the_longest_alone_does(several, built, on):
    assert worst_sqnr(bundle_logits(several.output, TOKENS, on), bundle_logits(built.output, TOKENS)) > 28


@pytest.mark.compiler
def test_each_step_takes_the_smallest_that_fits_also_after_a_rewind(several, monkeypatch):
    model, used = load_model(several.output), []
    for length, graphs in model.contexts.items():
        (part,) = graphs.decode
        monkeypatch.setattr(part, "run", lambda given, n=length, run=part.run: used.append(n) or run(given))
    sequence = TokenSequence(model)
    list(sequence.prefill(TOKENS[:20]))
    first = [sequence.decode(token) for token in TOKENS[20:23]]
    sequence.rewind(20)
    np.testing.assert_array_equal([sequence.decode(token) for token in TOKENS[20:23]], first)
    assert used == [21, CONTEXT, CONTEXT] * 2


@pytest.mark.slow
def test_the_estimate_is_given_for_each(several):
    result = bench(several.output)
    assert result.shorter_contexts[21].decode_cycles < result.estimate.decode_cycles


def test_asking_prefill_for_each_position_as_on_a_device_equals_the_windows_head(built):
    model = load_model(built.output)
    assert worst_sqnr(mixed_logits(dataclasses.replace(model, head=None), TOKENS), mixed_logits(model, TOKENS)) > 70


@pytest.mark.parametrize(
    ("given", "built"),
    [
        ([], (1024,)),
        ([2047], (2047,)),
        ([2048], (1024, 2048)),
        ([4096], (1024, 4096)),
        ([32768], (1024, 4096, 16384, 32768)),
        ([8192, 512], (512, 8192)),
    ],
)
def test_a_long_context_comes_with_shorter_ones_unless_they_are_listed(given, built):
    assert context_lengths(parse_config(tiny.config(max_position_embeddings=32768), "config.json"), given) == built


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "lengths"), [([], [1024, 2048]), (["--one-context"], [2048])])
def test_a_bundles_recipe_gives_the_same_contexts_again(flags, lengths, tmp_path):
    model = tiny.write_model(tmp_path / "model", tiny.config(max_position_embeddings=2048))
    options = ["--target", "x-elite", "--backend", "gpu", "--context-length", "2048", "-o", tmp_path / "first"]
    subprocess.run([sys.executable, "-m", "inlay", "build", model, *options, *flags], check=True, capture_output=True)
    assert sorted(settings_of(Bundle.open(tmp_path / "first")).contexts) == lengths
    again = inlay.build(recipe=tmp_path / "first/recipe.toml", output=tmp_path / "again")
    assert list(again.context_lengths) == lengths


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("lengths", "message"), [([8, 16, 24, 32, 40], "5 context lengths"), ([4, 64], "context of 4"), ([8, "x"], "'x'")]
)
def test_bad_lengths(lengths, message, model, tmp_path):
    with pytest.raises(inlay.InputError, match=message):
        build(model, tmp_path / "bundle", context_length=lengths)
