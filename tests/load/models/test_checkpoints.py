"""Checkpoints of `transformers` that lack a weight, take sound, or are named by a relative path."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import inlay

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
FRONT_END = {"conv_dim": (8, 8), "conv_kernel": (10, 8), "conv_stride": (10, 8), "num_conv_pos_embeddings": 4}


def wav2vec2_without(weight, folder):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(vocab_size=8, num_conv_pos_embedding_groups=2, **SIZES, **FRONT_END)
    model = transformers.Wav2Vec2ForCTC(config).eval()
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=800).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({"<pad>": 0}))
    weights = load_file(folder / "model.safetensors")
    del weights[weight]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return lambda sound: model(torch.tensor(sound)).logits.detach().numpy()


@pytest.mark.slow
def test_a_relative_checkpoint_without_a_weight_for_training_builds(tmp_path, monkeypatch):
    library = wav2vec2_without("wav2vec2.masked_spec_embed", tmp_path / "models/speech")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INLAY_CACHE_DIR", "relative cache")  # which is empty
    inlay.build("models/speech", target="x-elite", precision="fp16", output="bundle")
    sound = np.random.default_rng(0).normal(size=(1, 5 * 800)).astype(np.float32)
    with inlay.Session("bundle", on="cpu") as session:
        np.testing.assert_allclose(session.run({"input_values": sound})["logits"], library(sound), atol=5e-3)


@pytest.mark.slow
def test_a_missing_weight_that_inference_reads_is_refused(tmp_path):
    wav2vec2_without("wav2vec2.encoder.layer_norm.bias", tmp_path)
    with pytest.raises(inlay.InputError, match=r'no weights for "wav2vec2\.encoder\.layer_norm\.bias"'):
        inlay.check(tmp_path, target="x-elite")
