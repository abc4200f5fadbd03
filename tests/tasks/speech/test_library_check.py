"""A build holds Whisper's float model to `transformers`, and so sees faults that the bundle shares with that model."""

import types

import pytest

import inlay
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.load.models.whisper import Whisper
from inlay.load.pytorch.library import asked
from inlay.models.tokenizer import Tokenizer
from inlay.models.whisper import features
from inlay.models.whisper.tokens import SpecialTokens
from inlay.tasks.speech.library_check import SpeechComparison
from tests.support.tiny_whisper import ENGLISH, babble
from tests.support.whisper_checkpoints import model_with, opened

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A fine-tune for German, with more layers than are compared."""
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("tuned")
    model_with(folder / "model", {"language": "german"}, encoder_layers=5)
    return folder / "model", inlay.build(folder / "model", target="snapdragon-x-elite", output=folder / "ears")


def test_a_fine_tune_speaks_its_own_language_as_in_the_library(built):
    _, result = built
    (finding,) = Bundle.open(result.output).manifest.findings
    assert finding.verdict == "good"
    assert "4 layers of each graph, a made-up recording has the features, logits and first tokens" in finding.reason
    with inlay.Session(result.output) as session:
        assert session.predict(babble(2))["language"] == "de"


def with_a_scaled_weight(whisper, weights=Whisper.weights):
    read = weights(whisper)
    read["encoder.conv2.weight"] *= 1.1
    return read


@pytest.mark.parametrize(
    ("owner", "name", "fault", "words"),
    [
        (features, "DECADES_KEPT", 7, "features differ"),
        (Tokenizer, "decode", lambda *_: "other words", "read as 'other words'"),
        (Whisper, "weights", with_a_scaled_weight, "logits differ"),
        (SpecialTokens, "prompt", lambda tokens, _: [tokens.start, ENGLISH, tokens.transcribe], "first tokens are"),
    ],
    ids=["features", "tokenizer", "weights", "prompt"],
)
def test_a_fault_of_inlays_own_readers_is_found(built, owner, name, fault, words, monkeypatch):
    model, result = built
    bundle = Bundle.open(result.output)
    program = types.SimpleNamespace(sources=[bundle.manifest.source])
    comparison = SpeechComparison(opened(model))
    with asked(comparison.inquiry(program)) as reply:
        monkeypatch.setattr(owner, name, fault)
        (finding,) = comparison.findings(program, reply(), loader_for(bundle))
    assert (finding.verdict, words in finding.reason) == ("doubtful", True)
