"""The README's commands on a real model, held to the figures that the project promises. Needs the hub."""

import pytest

from inlay import InputError, Session
from inlay.load.models.llm import open_llm
from tests.support.commands import cli, cli_json
from tests.support.places import SHARED

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIKITEXT = SHARED / "data" / "wikitext2-valid.txt"


needs_wikitext = pytest.mark.skipif(not WIKITEXT.exists(), reason="WikiText-2 is not beside the checkout")


def built(folder, *options):
    try:
        open_llm(MODEL).weights()
    except InputError as error:
        pytest.skip(f"the hub is not available: {error.cause}")
    return cli_json("build", MODEL, "--target", "snapdragon-x-elite", "-o", folder / "smol", *options)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return built(tmp_path_factory.mktemp("8 bits"))


@pytest.fixture(scope="module")
def smol_at_4_bits(tmp_path_factory):
    return built(tmp_path_factory.mktemp("4 bits"), "--precision", "w4a16")


def test_all_of_it_is_on_the_npu_with_one_copy_of_the_weights(smol):
    assert smol["placement"]["cpu_nodes"] == 0
    assert smol["bytes"]["binaries"] < 1.1 * 135e6


def test_the_build_judges_itself(smol, smol_at_4_bits):
    assert (smol["verdict"], smol_at_4_bits["verdict"]) == ("good", "good")
    assert smol["kl"] < 0.01
    assert "Loud tokens" in smol["repairs"][0]


def test_it_names_paris(smol):
    assert "Paris" in cli("run", smol["output"], "--prompt", "What is the capital of France?").stdout


@needs_wikitext
def test_accuracy_on_text_that_calibration_never_saw(smol):
    report = cli_json("verify", smol["output"], "--text", WIKITEXT, "--max-kl", 0.003)
    assert report["tokens"] == 2048
    assert report["top1"] >= 0.93
    assert report["perplexity"] == pytest.approx(report["reference_perplexity"], rel=0.02)


def test_the_compilers_estimate_and_what_drafts_save(smol, tmp_path):
    (tmp_path / "prompts.txt").write_text(
        "Explain how a bicycle's gears work.\nWrite a short story about a lighthouse."
    )
    report = cli_json("bench", smol["output"], "--prompts", tmp_path / "prompts.txt")
    estimate = report["estimate"]
    assert estimate["decode_cycles"] <= 5.2e6
    assert estimate["prefill_cycles"] <= 11e6
    assert report["drafting"]["tokens_per_step"] > 1.5
    assert report["drafting"]["cycles_per_token"] < estimate["decode_cycles"]


def test_drafts_change_no_token(smol):
    """Thirty layers make much of one value that rounds the other way, which a tiny model does not show."""
    answers = []
    for drafts in (False, True):
        with Session(smol["output"], on="cpu", drafts=drafts) as session:
            prompts = "Write a short story about a lighthouse.", "Why is the sea salty?", "Suggest a name for a bakery."
            answers.append(["".join(session.generate(prompt, max_tokens=48)) for prompt in prompts])
    assert answers[0] == answers[1]


def test_4_bits_keep_their_budget_and_are_smaller_and_faster(smol, smol_at_4_bits):
    assert 4.55 < smol_at_4_bits["bits_per_weight"] <= 4.6
    assert smol_at_4_bits["bytes"]["device"] <= 0.68 * smol["bytes"]["device"]
    assert cli_json("bench", smol_at_4_bits["output"])["estimate"]["decode_cycles"] <= 3.7e6


@needs_wikitext
def test_accuracy_at_4_bits(smol_at_4_bits):
    assert cli_json("verify", smol_at_4_bits["output"], "--text", WIKITEXT, "--tokens", 4096)["kl"] <= 0.09
