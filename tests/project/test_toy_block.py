"""A block is one class and one reference function. The one in `toys`, with a recurrent state, goes through the commands
as if it lay in the source."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import inlay
from inlay.errors import InputError
from inlay.load.models.llm import open_llm
from inlay.models import interface
from inlay.models.config_json import parse_config
from inlay.models.families import FAMILIES
from inlay.models.folding import FoldedWeights
from inlay.models.gradients import LayerPass
from inlay.models.reference import FloatModel
from inlay.models.reference_blocks import REFERENCE_BLOCKS
from inlay.pipeline.export import export
from inlay.quantize.decoder.layerwise import side_inputs
from inlay.tasklib.generation.sequence import TokenSequence
from tests.support import tiny
from tests.support.genai import genai_answers, inlay_answers
from tests.support.language_models import CONTEXT, PREFILL, build, load_model
from tests.support.logits import TOKENS, bundle_logits, float_logits, mean_kl, worst_sqnr
from tests.support.places import ROOT
from tests.support.vendors import needs_emulator
from tests.toys.blocks import echo

ECHO_SIZE = 64
WITH_THE_TOY = f"""
import sys
sys.path.append({str(ROOT)!r})
import inlay.cli
from inlay.models.families import FAMILIES
from inlay.models.reference_blocks import REFERENCE_BLOCKS
from tests.toys.blocks import echo
FAMILIES["echoing"] = echo.FAMILY
REFERENCE_BLOCKS["echo"] = echo.reference
inlay.cli.main()
"""


@pytest.fixture(scope="module", autouse=True)
def with_the_toy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "echoing", echo.FAMILY)
        patch.setitem(REFERENCE_BLOCKS, "echo", echo.reference)
        yield


def toy_json(*arguments):
    command = [sys.executable, "-c", WITH_THE_TOY, *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def toy_config(layer_types):
    return tiny.config("echoing", layer_types=layer_types, num_hidden_layers=len(layer_types), echo_size=ECHO_SIZE)


def write_toy(folder, layer_types):
    """The echoes fade over some tens of tokens, and are loud enough that a wrong one changes every later logit."""
    random = np.random.default_rng(1)
    hidden = tiny.SIZES["hidden_size"]

    def with_echoes(made):
        for index, layer_type in enumerate(layer_types):
            if layer_type != "echo":
                continue
            prefix = f"model.layers.{index}"
            for name in "qkvo":
                del made[f"{prefix}.self_attn.{name}_proj.weight"]
            made[f"{prefix}.echo.sound_proj.weight"] = random.normal(0, hidden**-0.5, (ECHO_SIZE, hidden))
            made[f"{prefix}.echo.rate_proj.weight"] = random.normal(0, hidden**-0.5, (ECHO_SIZE, hidden))
            made[f"{prefix}.echo.rate_proj.bias"] = random.uniform(-3, 0, ECHO_SIZE)
            made[f"{prefix}.echo.out_proj.weight"] = random.normal(0, 2 * ECHO_SIZE**-0.5, (hidden, ECHO_SIZE))
            made[f"{prefix}.echo.kernel"] = random.normal(0, 0.6, (echo.TAPS, ECHO_SIZE))

    return tiny.write_model(folder, toy_config(layer_types), change=with_echoes)


@pytest.fixture(scope="module")
def hybrid(with_the_toy, tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("hybrid"), ["full_attention", "echo"])


@pytest.fixture(scope="module")
def built(hybrid, tmp_path_factory):
    """The draft length is left to the build, which gives any other model drafts."""
    return build(hybrid, tmp_path_factory.mktemp("built") / "bundle", draft_length=None)


def answer(generation):
    return "".join(generation), generation.tokens


def fresh_answer(bundle, prompt):
    with inlay.Session(bundle, on="cpu") as session:
        return answer(session.generate(prompt, max_tokens=6))


@pytest.mark.compiler
def test_it_builds_wholly_on_the_npu_with_a_good_verdict(built):
    assert (built.verdict, built.placement.cpu_nodes) == ("good", 0)
    assert built.kl < 0.01
    states = json.loads(Path(built.output, "inlay.json").read_text())["task"]["states"]
    assert [state["kind"] for state in states] == ["full_cache", "full_cache", "window", "recurrent"]


@pytest.mark.compiler
def test_prefill_decode_and_turns_of_both_follow_the_float_model(hybrid, built):
    expected = float_logits(hybrid)
    model = load_model(built.output)
    in_a_padded_window = 2 * PREFILL + 3
    prefilled = list(TokenSequence(model).prefill(TOKENS[:in_a_padded_window], every_position=True))
    assert worst_sqnr(np.concatenate(prefilled), expected[:in_a_padded_window]) > 25
    sequence = TokenSequence(model)
    decoded = [sequence.decode(token) for token in TOKENS]
    assert worst_sqnr(np.concatenate(decoded), expected) > 25
    assert worst_sqnr(bundle_logits(built.output, TOKENS), expected) > 25


class _AllReal:
    """The host's graph, but for telling the layers that there is no padding."""

    def __init__(self, prepare):
        self._prepare = prepare

    def run(self, tensors):
        prepared = self._prepare.run(tensors)
        flags = prepared[interface.REAL_TOKENS]
        return prepared | {interface.REAL_TOKENS: np.full_like(flags, flags.max())}


@pytest.mark.compiler
def test_it_is_the_flags_of_the_real_tokens_that_keep_padding_from_the_state(hybrid, built):
    def after_a_padded_window(model):
        sequence = TokenSequence(model)
        list(sequence.prefill(TOKENS[:3]))
        return worst_sqnr(sequence.decode(TOKENS[3]), float_logits(hybrid)[3:4])

    model = load_model(built.output)
    assert after_a_padded_window(model) > 25
    assert after_a_padded_window(replace(model, prepare=_AllReal(model.prepare))) < 15


@pytest.mark.compiler
def test_a_prompt_that_shares_a_prefix_gets_the_answer_of_a_fresh_start(built):
    shared = "A start of more than three windows, "
    prompts = [shared + "and an end.", shared + "or not.", shared + "or not."]
    with inlay.Session(built.output, on="cpu") as session:
        answers = [answer(session.generate(prompt, max_tokens=6)) for prompt in prompts]
    assert answers == [fresh_answer(built.output, prompt) for prompt in prompts]
    assert answers[0] != answers[1]


@pytest.mark.compiler
def test_a_conversation_gets_the_answers_of_a_fresh_start(built):
    with inlay.Session(built.output, on="cpu") as session:
        conversation = session.conversation()
        for turn in ("Hello", "Why?"):
            messages = [*conversation.messages, {"role": "user", "content": turn}]
            assert answer(conversation.generate(turn, max_tokens=6)) == fresh_answer(built.output, messages)


@pytest.mark.compiler
def test_drafts_step_aside(built):
    assert built.draft_length == 0
    assert not list(Path(built.output).rglob("*draft*"))


@needs_emulator
@pytest.mark.slow
def test_the_emulator_agrees(hybrid, built):
    emulated = bundle_logits(built.output, TOKENS[:30], "emulator")
    assert worst_sqnr(emulated, bundle_logits(built.output, TOKENS[:30])) > 30
    assert mean_kl(emulated, float_logits(hybrid)[:30]) < 0.01


@pytest.mark.slow
def test_the_commands_take_it(hybrid, built, tmp_path):
    bundle = tmp_path / "bundle"
    lengths = ("--context-length", CONTEXT, "--prefill-length", PREFILL, "--draft-length", 4)
    result = toy_json("build", hybrid, "--target", "x-elite", *lengths, "-o", bundle)
    assert (result["compiled"], result["verdict"], result["draft_length"]) == (True, "good", 0)
    assert any("no graph for drafts" in warning for warning in result["warnings"])

    verified = toy_json("verify", bundle, "--on", "cpu", "--tokens", 256)
    assert verified["verdict"] == "good"
    (recurrent_layer,) = [layer for layer in verified["layers"] if layer["name"] == "layer1"]
    assert {"layer1.out.weight", "layer1.echo"} <= {tensor["name"] for tensor in recurrent_layer["tensors"]}

    ran = toy_json("run", bundle, "--prompt", "Hello", "--max-tokens", 6, "--on", "cpu")
    assert ran["text"] == fresh_answer(built.output, "Hello")[0]
    exported = toy_json("export", bundle, "-o", tmp_path / "app", "--for", "device")
    assert any(name.endswith(".bin") for name in exported["files"])
    assert "genai_config.json" in exported["files"]
    toy_json("export", bundle, "-o", tmp_path / "for-cpu", "--for", "cpu")
    assert fresh_answer(tmp_path / "for-cpu", "Hello")[0] == ran["text"]
    assert genai_answers(tmp_path / "for-cpu") == inlay_answers(bundle, "cpu")


@pytest.mark.slow
def test_the_export_of_a_model_with_no_cache_says_that_inlay_drives_it(tmp_path):
    model = write_toy(tmp_path / "model", ["echo", "echo"])
    bundle = build(model, tmp_path / "bundle").output
    assert "genai_config.json" not in export(bundle, tmp_path / "app", "device").files
    readme = (tmp_path / "app/README.md").read_text(encoding="utf-8")
    assert "inlay.Session(folder)" in readme
    assert not re.search(r"onnxruntime_genai|genai_config|does not need Inlay", readme)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer_types", "options", "most_kl"),
    [
        (["echo", "full_attention"], {"precision": "w4a16"}, 0.2),
        (["echo", "full_attention"], {"backend": "gpu"}, 0.001),
        (["echo", "echo"], {"context_length": [32, CONTEXT]}, 0.01),
    ],
)
def test_at_4_bits_on_the_gpu_and_with_no_attention_at_all(layer_types, options, most_kl, tmp_path):
    model = write_toy(tmp_path / "model", layer_types)
    result = build(model, tmp_path / "bundle", **options)
    assert result.verdict == "good"
    assert mean_kl(bundle_logits(result.output, TOKENS), float_logits(model)) < most_kl


def test_its_gradients_equal_the_float_models_slope(hybrid):
    weights = open_llm(hybrid).weights()
    config = weights.config
    stream, direction, nudge = np.random.default_rng(0).normal(size=(3, 16, config.hidden_size))
    nudge *= 1e-6
    forward = LayerPass(FoldedWeights(weights).layer(1), config.specs[1], stream, side_inputs(config, [], 1, 16))
    at_input, _ = forward.backward(direction)

    def loss(rows):
        return (FloatModel(weights)._layer(weights.layer(1), 1, rows) * direction).sum()

    assert loss(stream + nudge) - loss(stream) == pytest.approx((at_input * nudge).sum(), rel=1e-3)


def test_its_settings_and_weights_are_checked_as_any_others(tmp_path):
    with pytest.raises(InputError, match="echo_size"):
        parse_config(toy_config(["echo"]) | {"echo_size": 0}, "model")
    with pytest.raises(InputError, match="Mamba"):
        parse_config(toy_config(["echo", "mamba"]), "model")
    model = tiny.write_model(tmp_path, toy_config(["full_attention", "echo"]))
    with pytest.raises(InputError, match=r'no tensor "model\.layers\.1\.echo\.sound_proj\.weight"'):
        open_llm(model).weights()


def test_no_source_file_knows_of_the_toy():
    for path in Path(inlay.__file__).parent.rglob("*.py"):
        assert not re.search(r"echoing|echo_size|sound_proj", path.read_text(encoding="utf-8")), path
