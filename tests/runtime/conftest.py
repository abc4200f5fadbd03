"""A tiny model with a long context and a template that knows tools, as a bundle, a session and a server."""

from pathlib import Path

import numpy as np
import pytest

import inlay
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.generation.sampling import Sampling
from tests.support import chat_templates, tiny
from tests.support.chat_templates import STYLES
from tests.support.clients import serving
from tests.support.language_models import build


@pytest.fixture(scope="session")
def bundle_of(tmp_path_factory):
    made = {}

    def built(style):
        if style not in made:
            folder = tmp_path_factory.mktemp("agent")
            model = tiny.write_model(folder / "model", tiny.config(max_position_embeddings=1024))
            options = {"backend": "gpu", "context_length": 1024, "prefill_length": 64, "draft_length": 4}
            made[style] = build(chat_templates.write(model, STYLES[style]), folder / "bundle", **options).output
        return made[style]

    return built


@pytest.fixture(scope="module")
def session(bundle_of):
    with inlay.Session(bundle_of("tagged")) as opened:
        yield opened


@pytest.fixture
def wishing(monkeypatch, bundle_of):
    """Make the random model want to write a text, as far as it is allowed to, and then end."""

    def wish(text):
        wanted = Tokenizer.from_bundle(Path(bundle_of("tagged"))).encode(text)

        def adjusted(_sampling, logits, _prompt, answer):
            return logits + 500 * (np.arange(len(logits)) == [*wanted[len(answer) :], tiny.EOS][0])

        monkeypatch.setattr(Sampling, "adjusted", adjusted)

    return wish


@pytest.fixture(scope="module")
def port(bundle_of):
    with serving(bundle_of("tagged"), "--drafts") as (port, _):
        yield port
