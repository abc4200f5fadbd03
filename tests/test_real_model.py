"""The README's commands on a real model, held to the figures that the project promises. Needs the hub."""

from pathlib import Path

import pytest

from helpers import cli, cli_json
from inlay import InputError
from inlay.load.llm import open_llm

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIKITEXT = Path(__file__).parents[2] / "shared" / "data" / "wikitext2-valid.txt"


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    try:
        open_llm(MODEL).weights()
    except InputError as error:
        pytest.skip(f"the hub is not available: {error.cause}")
    output = tmp_path_factory.mktemp("real") / "smol"
    return cli_json("build", MODEL, "--target", "snapdragon-x-elite", "-o", output)


def test_all_of_it_is_on_the_npu_with_one_copy_of_the_weights(smol):
    assert smol["placement"]["cpu_nodes"] == 0
    assert smol["bytes"]["binaries"] < 1.1 * 135e6


def test_it_names_paris(smol):
    assert "Paris" in cli("run", smol["output"], "--prompt", "What is the capital of France?").stdout


@pytest.mark.skipif(not WIKITEXT.exists(), reason="WikiText-2 is not beside the checkout")
def test_accuracy_on_text_that_calibration_never_saw(smol):
    report = cli_json("verify", smol["output"], "--text", WIKITEXT, "--max-kl", 0.01)
    assert report["tokens"] == 2048
    assert report["top1"] >= 0.93
    assert report["perplexity"] == pytest.approx(report["reference_perplexity"], rel=0.02)
