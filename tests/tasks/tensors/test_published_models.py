"""Published models on which a verdict is easily wrong, in either direction. They are skipped without the hub."""

import numpy as np
import pytest

import inlay
from tests.support import piper_voice
from tests.support.hub import fetched
from tests.support.vendors import needs_emulator

pytestmark = [pytest.mark.slow, needs_emulator]

REVIEWS = [
    "A warm, funny and beautifully acted film.",
    "I wanted those two hours of my life back.",
    "The best thing that I have seen this year, by a long way.",
    "Dull.",
    "The plot makes no sense, and the jokes fall flat.",
    "It is a film.",
    "A small story, told with great care.",
    "Loud, long and lazy.",
    "The meeting is on Tuesday.",
    "Some of it works, and some of it does not.",
    "You will leave the theatre smiling.",
    "Nobody in it seems to want to be there.",
]


def tokenized(repository, path):
    fetched(repository, "config.json")
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(repository)
    arrays = dict(tokenizer(REVIEWS, padding="max_length", max_length=64, return_tensors="np"))
    np.savez(path, **arrays)
    return arrays


def test_padding_raises_no_alarm_for_an_embedder(tmp_path):
    name = "Xenova/all-MiniLM-L6-v2"
    tokenized(name, tmp_path / "texts.npz")
    options = {"shape": "input_ids=1,64", "calibration": tmp_path / "texts.npz", "precision": "w8a16"}
    built = inlay.build(fetched(name, "onnx/model.onnx"), target="x-elite", output=tmp_path / "bundle", **options)
    assert (built.verdict, built.warnings) == ("good", ())
    assert built.sample.outputs[0].sqnr_db > 27


@pytest.mark.filterwarnings("ignore")
def test_a_near_tie_raises_no_alarm_for_a_classifier(tmp_path):
    name, model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", tmp_path / "sentiment.onnx"
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    arrays = tokenized(name, tmp_path / "texts.npz")
    names = ["input_ids", "attention_mask"]
    network = transformers.AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager").eval()
    ids, mask = (torch.from_numpy(arrays[each]) for each in names)
    with torch.no_grad():  # Moving the bias makes one review a tie. It goes first, where the emulator runs it.
        network.classifier.bias -= network(ids[5:6], mask[5:6]).logits[0]
    torch.onnx.export(network, (ids[:1], mask[:1]), model, input_names=names, dynamo=False)
    np.savez(tmp_path / "texts.npz", **{each: np.roll(arrays[each], -5, axis=0) for each in names})
    built = inlay.build(
        model, target="x-elite", output=tmp_path / "bundle", calibration=tmp_path / "texts.npz", precision="w8a16"
    )
    assert (built.verdict, built.placement.fallbacks) == ("good", ())


@pytest.fixture
def sentences(tmp_path):
    return piper_voice.write_sentences(
        fetched(piper_voice.VOICES, f"{piper_voice.VOICE}.json"), tmp_path / "sentences.npz"
    )


def test_piper_is_judged_by_its_audio(sentences, tmp_path):
    model = fetched(piper_voice.VOICES, piper_voice.VOICE)
    built = inlay.build(
        model, target="x-elite", output=tmp_path / "bundle", calibration=sentences, **piper_voice.WITHOUT_NOISE
    )
    (audio,) = inlay.verify(built.output, on="emulator").outputs
    assert (audio.name, audio.misshapen_samples, built.placement.npu_nodes > 250) == ("output", 0, True)
    # The vocoder magnifies fp16's rounding in the encoder about a hundredfold, so sentences differ widely.
    assert audio.median_sample_db >= 20
    assert audio.worst_sample_db >= 10


def test_a_recipe_puts_pipers_vocoder_on_the_npu(sentences, tmp_path):
    piper_voice.write_vocoder_inputs(fetched(piper_voice.VOICES, piper_voice.VOICE), sentences, tmp_path / "frames.npy")
    built = inlay.build(recipe=piper_voice.VOCODER_RECIPE, target="x-elite", output=tmp_path / "bundle")
    assert built.graphs[0].stages == ("npu",)
    verified = inlay.verify(built.output, input=tmp_path / "frames.npy", on="emulator")
    assert (verified.verdict, verified.outputs[0].sqnr_db > 30) == ("good", True)
