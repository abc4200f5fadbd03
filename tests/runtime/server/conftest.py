"""Tiny bundles of every kind that is served, and one server that has them all."""

from pathlib import Path

import numpy as np
import pytest

from inlay.load.pytorch.library import Inquiry
from tests.support import text_models, tiny_whisper
from tests.support.clients import serving
from tests.support.published_models import build, labels


@pytest.fixture(scope="session")
def bundles(compiler, bundle_of, tmp_path_factory):
    """By the names under which they are served."""
    folder = tmp_path_factory.mktemp("application")
    # The reranker's score is its logit, as with the models that were trained on MS MARCO.
    config = labels("score") | {"sbert_ce_default_activation_function": "torch.nn.Identity"}
    table = np.random.default_rng(0).normal(size=(512, 1))
    models = {
        "embedder": text_models.write_modules(text_models.write_model(folder / "a")),
        "reranker": text_models.write_model(
            folder / "b", "BertForSequenceClassification", config=config, output="scores", table=table
        ),
        "ears": tiny_whisper.write_model(folder / "c", suppressed=tiny_whisper.NO_LETTERS, takes_prompts=True),
    }
    with pytest.MonkeyPatch.context() as patch:
        # Most of these builds' time would go to importing the models' own libraries, to compare with them.
        patch.setattr(Inquiry, "can_be_answered", False)
        built = {name: Path(build(model, folder / name, precision="fp16").output) for name, model in models.items()}
    return {"bundle": Path(bundle_of("tagged")), **built}


@pytest.fixture(scope="session")
def sound(tmp_path_factory):
    return tiny_whisper.write_wav(tmp_path_factory.mktemp("sound") / "a.wav", tiny_whisper.babble(2, 7)).read_bytes()


@pytest.fixture(scope="package")
def application(bundles):
    """The port of `inlay serve` with all four."""
    with serving(*bundles.values()) as (port, _):
        yield port
