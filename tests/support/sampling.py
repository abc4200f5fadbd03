"""Hold the choice of a token to that of `transformers`."""

import json

import numpy as np
import pytest

from inlay.load.models.llm import open_llm
from inlay.tasklib.generation.sampling import Sampling
from inlay.tasklib.generation.settings import SamplingDefaults
from tests.support import tiny

VOCABULARY = tiny.SIZES["vocab_size"]


def model_with(folder, generation):
    tiny.write_model(folder)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def transformers_probabilities(folder, options, prompt):
    """The next token's logits, and its probabilities after the processors that `generate` chooses for this folder."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if options.get("temperature") == 0:
        options = {"do_sample": False}
    outputs = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
    made = model.generate(torch.tensor([prompt]), max_new_tokens=1, **outputs, **options)
    if options.get("do_sample", model.generation_config.do_sample):
        return made.logits[0][0].numpy(), made.scores[0][0].softmax(-1).numpy()
    return made.logits[0][0].numpy(), np.eye(VOCABULARY)[made.sequences[0, -1]]


def assert_drawn_as_by_transformers(folder, options):
    prompt = list(range(0, 256, 2))  # Half of the tokens have occurred, so that a penalty shows.
    logits, expected = transformers_probabilities(folder, options, prompt)
    defaults = SamplingDefaults.of(open_llm(folder).generation.sampling)
    sampling = Sampling(seed=0, **options).with_defaults(defaults.options())
    adjusted = sampling.adjusted(logits, prompt, [])
    choose = sampling.chooser()
    rates = np.bincount([choose(adjusted) for _ in range(6000)], minlength=VOCABULARY) / 6000
    np.testing.assert_allclose(rates, expected, atol=0.02)
    assert not rates[expected == 0].any()
    assert rates[expected > 0.002].all()
