"""How tokens are chosen: by the model's own config, and never from logits that overflowed."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import inlay
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.load.models.generation_config import ModelSampling, read_genai_search
from inlay.load.models.llm import open_llm
from inlay.pipeline.export import export
from inlay.tasklib.generation.sampling import Sampling
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.settings import SamplingDefaults
from inlay.tasks.text_generation.draft_count import count_steps
from tests.support import tiny
from tests.support.commands import INLAY, cli, cli_json
from tests.support.folders import edit_json
from tests.support.genai import PROGRAMS
from tests.support.language_models import CONTEXT, build, with_weights_changed
from tests.support.sampling import VOCABULARY, assert_drawn_as_by_transformers, model_with

SAMPLED = {"do_sample": True, "temperature": 1.5, "top_k": 6, "top_p": 0.9, "repetition_penalty": 1.3}
AS_OPTIONS = {"temperature": 1.5, "top_k": 6, "top_p": 0.9, "min_p": 0, "repetition_penalty": 1.3}
SWITCHED_OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """The build of a model that asks for sampling."""
    folder = tmp_path_factory.mktemp("sampled")
    model = model_with(folder / "model", SAMPLED)
    return build(model, folder / "bundle", backend="gpu", draft_length=4)


@pytest.fixture(scope="module")
def greedy(model, tmp_path_factory):
    """The build of the same weights with no generation config."""
    return build(model, tmp_path_factory.mktemp("greedy") / "bundle", backend="gpu", draft_length=4)


def answer_of(built, **options):
    with inlay.Session(built.output) as session:
        return "".join(session.generate("hello", max_tokens=16, seed=1, **options))


@contextlib.contextmanager
def served(bundle, *options):
    openai = pytest.importorskip("openai")
    command = [*INLAY, "serve", bundle, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60) as client:
                yield client
        finally:
            server.terminate()


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("generation", "options"),
    [
        (SAMPLED, {}),
        (SAMPLED, {"temperature": 4.0}),
        (SAMPLED, {"top_k": 0}),
        (SAMPLED, {"top_p": 1.0, "repetition_penalty": 1.0}),
        (SAMPLED, {"temperature": 0}),
        ({"do_sample": True, "temperature": 5.0}, {}),
        ({"do_sample": True, "temperature": 5.0, "top_k": None}, {}),
        ({"do_sample": True, "temperature": 5.0, "top_k": 0}, {}),
        ({"do_sample": True, "temperature": 2.0, "min_p": 0.3}, {}),
        ({"do_sample": True, "suppress_tokens": [*range(200), 9999]}, {}),
        ({"temperature": 3.0, "top_k": 20, "repetition_penalty": 5.0}, {}),
        ({}, {}),
    ],
    ids=str,
)
def test_tokens_are_drawn_as_transformers_draws_them(generation, options, tmp_path):
    assert_drawn_as_by_transformers(model_with(tmp_path, generation), options)


@pytest.mark.slow
def test_config_json_is_read_only_where_there_is_no_generation_config(tmp_path):
    tiny.write_model(tmp_path, tiny.config(**SAMPLED))
    source = open_llm(tmp_path)
    assert (source.generation.sampling, source.config.unread_settings) == (ModelSampling(**SAMPLED), ())
    assert_drawn_as_by_transformers(tmp_path, {})
    (tmp_path / "generation_config.json").write_text("{}")
    source = open_llm(tmp_path)
    assert (source.generation.sampling, source.config.unread_settings) == (ModelSampling(), tuple(SAMPLED))
    assert_drawn_as_by_transformers(tmp_path, {})


def test_a_model_without_do_sample_lends_no_limit_to_a_call_that_samples(tmp_path):
    source = open_llm(model_with(tmp_path, {"temperature": 0.6, "top_k": 2, "top_p": 0.5}))
    assert SamplingDefaults.of(source.generation.sampling).options() == {}


def test_a_bias_lifts_the_suppression_of_its_own_token():
    defaults = SamplingDefaults(suppress_tokens=(1, 2)).options()
    assert Sampling(logit_bias={2: 0, 3: 5}).with_defaults(defaults).logit_bias == {1: -100, 2: 0, 3: 5}


@pytest.mark.parametrize(
    "generation",
    [
        {"do_sample": "yes"},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 2.5},
        {"top_k": True},
        {"top_p": 1.5},
        {"min_p": "0.1"},
        {"repetition_penalty": 0},
        {"suppress_tokens": 3},
    ],
    ids=str,
)
def test_an_invalid_value_is_refused_by_name(generation, tmp_path):
    with pytest.raises(inlay.InputError, match=f'generation_config.json .*"{next(iter(generation))}" is'):
        open_llm(model_with(tmp_path, generation))


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ({}, ModelSampling()),
        (SAMPLED, ModelSampling(**SAMPLED)),
        ({"do_sample": True}, ModelSampling(do_sample=True, top_k=50)),
        ({"do_sample": True, "top_k": 5, "top_p": 0}, ModelSampling(do_sample=True, top_k=5)),
        ({"do_sample": True, "top_k": 0}, ModelSampling(do_sample=True, top_p=0)),
        ({"do_sample": True, "temperature": 0}, ModelSampling()),
    ],
    ids=str,
)
def test_an_exports_search_is_read_as_genai_reads_it(search, expected):
    assert read_genai_search(search, "export", VOCABULARY).sampling == expected


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("drafts", [False, True])
def test_every_way_to_ask_in_python_has_the_defaults(sampled, greedy, drafts):
    def answers(built, **options):
        options |= {"max_tokens": 16, "seed": 1}
        with inlay.Session(built.output, drafts=drafts) as session:
            ways = (session.generate, session.complete, session.conversation().generate)
            return ["".join(ask("hello", **options)) for ask in ways]

    assert answers(sampled) == answers(greedy, **AS_OPTIONS) != answers(greedy)
    assert answers(sampled, temperature=None, top_k=3) == answers(greedy, **AS_OPTIONS | {"top_k": 3})
    assert answers(sampled, **SWITCHED_OFF) == answers(greedy, temperature=1)
    assert answers(sampled, temperature=0, repetition_penalty=1) == answers(greedy) == answers(greedy, top_k=0)


def test_a_bundle_whose_manifest_has_no_defaults_is_greedy(sampled, greedy, tmp_path):
    bundle = shutil.copytree(sampled.output, tmp_path / "bundle")
    with inlay.Session(bundle) as session:
        assert session.sampling_defaults == AS_OPTIONS
    edit_json(bundle / "inlay.json", lambda manifest: manifest["task"].pop("sampling"))
    with inlay.Session(bundle) as session:
        assert session.sampling_defaults == {}
        assert "".join(session.generate("hello", max_tokens=16)) == answer_of(greedy)


@pytest.mark.slow
def test_the_command_line_has_the_defaults(sampled, greedy):
    command = ("run", sampled.output, "--prompt", "hello", "--max-tokens", 16, "--seed", 1)
    assert cli_json(*command)["text"] == answer_of(greedy, **AS_OPTIONS)
    assert cli_json(*command, "--top-k", 0)["text"] == answer_of(greedy, **AS_OPTIONS | {"top_k": 0})


@pytest.mark.slow
def test_the_server_has_the_defaults_and_can_switch_them_off(sampled, greedy):
    def ask(client, **options):
        messages = [{"role": "user", "content": "hello"}]
        reply = client.chat.completions.create(
            model="any", messages=messages, max_tokens=16, seed=1, extra_body=options
        )
        return reply.choices[0].message.content

    no_limits = {"top_k": -1, "top_p": 1, "min_p": 0}
    with served(sampled.output) as client:
        assert ask(client) == answer_of(greedy, **AS_OPTIONS)
        assert ask(client, **no_limits) == answer_of(greedy, temperature=1.5, repetition_penalty=1.3)
        assert ask(client, temperature=0, repetition_penalty=1) == answer_of(greedy)
    with served(greedy.output) as client:
        assert ask(client, **no_limits) == answer_of(greedy)


@pytest.mark.slow
def test_drafts_are_counted_on_greedy_answers(sampled, greedy):
    counts = []
    for built in (sampled, greedy):
        count = count_steps(loader_for(Bundle.open(built.output)), {"": ["hello", "and again"]})[""]
        counts.append((count.tokens, count.steps))
    assert counts[0] == counts[1]


# In a process of its own, as a fault in genai can be a crash.
GENAI_DRIVER = """
import json, sys
from pathlib import Path
from chat import Chat

chat, firsts = Chat(Path(sys.argv[1])), []
for seed in range(500):
    chat.search = {"random_seed": seed}
    chat.restart()
    firsts.append(chat.continue_from(list(b"hello"), 1))
chat = Chat(Path(sys.argv[1]), do_sample=False)
print(json.dumps([firsts, chat.continue_from(list(b"hello"), 30)]))
"""


@pytest.mark.slow
def test_stock_genai_draws_from_the_same_tokens_at_the_same_rates(sampled, tmp_path):
    pytest.importorskip("onnxruntime_genai")
    export(Path(sampled.output), tmp_path / "cpu", "cpu")
    command = [sys.executable, "-c", GENAI_DRIVER, tmp_path / "cpu"]
    theirs, penalized = json.loads(subprocess.check_output(command, cwd=PROGRAMS))
    with inlay.Session(sampled.output) as session:

        def tokens(**options):
            answer = session.complete("hello", **options)
            "".join(answer)
            return answer.tokens

        ours = [tokens(max_tokens=1, seed=seed) for seed in range(500)]
        assert penalized == tokens(max_tokens=30, temperature=0)
        assert penalized != tokens(max_tokens=30, temperature=0, repetition_penalty=1)
    our_rates, their_rates = (np.bincount(np.ravel(drawn), minlength=VOCABULARY) / 500 for drawn in (ours, theirs))
    assert 1 < np.count_nonzero(our_rates) < SAMPLED["top_k"]
    assert np.flatnonzero(our_rates).tolist() == np.flatnonzero(their_rates).tolist()
    np.testing.assert_allclose(our_rates, their_rates, atol=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generation", "top_k"), [({"top_k": 1000, "min_p": 0.1}, VOCABULARY), ({"top_k": 5, "top_p": 0}, 1)], ids=str
)
def test_genai_gets_only_what_it_takes_in_the_same_sense(generation, top_k, tmp_path):
    build(model_with(tmp_path / "model", {"do_sample": True, **generation}), tmp_path / "bundle", backend="gpu")
    search = json.loads((tmp_path / "bundle/genai_config.json").read_text())["search"]
    assert search["top_k"] == top_k
    assert "min_p" not in search


def test_the_users_edits_of_the_search_outlast_the_defaults(sampled, tmp_path):
    def tune(config):
        config["search"]["temperature"] = 0.3
        del config["search"]["repetition_penalty"]

    bundle = shutil.copytree(sampled.output, tmp_path / "bundle")
    search = json.loads((bundle / "genai_config.json").read_text())["search"]
    assert search == SAMPLED | {"max_length": CONTEXT, "past_present_share_buffer": True}
    edit_json(bundle / "genai_config.json", tune)
    export(bundle, tmp_path / "cpu", "cpu")
    edited, exported = (json.loads((folder / "genai_config.json").read_text()) for folder in (bundle, tmp_path / "cpu"))
    assert exported["search"] == edited["search"]


def with_a_bad_token(built, folder, token):
    """The token's embedding has overflowed, so a text without it is answered as before."""
    return with_weights_changed(built, folder, "prepare.onnx", lambda weights: weights["embedding"][token].fill(np.inf))


@pytest.fixture(scope="module")
def spoiled(greedy, tmp_path_factory):
    return with_a_bad_token(greedy, tmp_path_factory.mktemp("spoiled") / "bundle", ord("!"))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"response_format": {"type": "json_object"}}], ids=str)
def test_finite_weights_whose_products_overflow_are_an_error(greedy, options, tmp_path):
    def enlarge_the_head(weights):
        (head,) = (array for array in weights.values() if VOCABULARY in array.shape)
        head[:] = np.sign(head) * 60000

    bundle = with_weights_changed(greedy, tmp_path / "bundle", "portable/part0_decode.onnx", enlarge_the_head)
    with inlay.Session(bundle) as session:
        answer = session.generate("hello", **options)
        with pytest.raises(inlay.VendorError, match=r"infinite or NaN at token 1 .*\nnext: .*--backend npu"):
            next(answer)
    assert answer.tokens == []


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("drafts", [False, True])
def test_an_overflow_in_mid_answer_leaves_no_cache_to_reuse(greedy, spoiled, drafts):
    with inlay.Session(spoiled, drafts=drafts, idle_power="power_saver") as session:
        answer = session.generate("hello", logit_bias={ord("!"): 100})
        with pytest.raises(inlay.VendorError, match="at token 2 "):
            "".join(answer)
        assert (answer.tokens, session.power.mode) == ([ord("!")], "power_saver")
        again = session.generate("hello", max_tokens=16)
        assert ("".join(again), again.cached_tokens) == (answer_of(greedy), 0)


def test_a_conversation_goes_on_without_the_turn_that_overflowed(greedy, spoiled):
    with inlay.Session(spoiled) as session:
        chat = session.conversation()
        # The next turn starts alike, and the bad token has spoiled the rows before it in its window.
        with pytest.raises(inlay.VendorError, match="infinite or NaN"):
            "".join(chat.generate("hel!"))
        assert chat.messages == []
        assert "".join(chat.generate("hello", max_tokens=16)) == answer_of(greedy)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_wrong_guess_that_overflows_does_not_end_the_answer(greedy, tmp_path, monkeypatch):
    guessed = []
    check = TokenSequence.check

    def recording(sequence, tree):
        guessed.extend(tree.tokens[1:])
        return check(sequence, tree)

    monkeypatch.setattr(TokenSequence, "check", recording)
    with inlay.Session(greedy.output, drafts=True) as session:
        answer = session.generate("hello", max_tokens=16)
        expected = "".join(answer)
    wrong = next(token for token in guessed if token not in (*answer.prompt_tokens, *answer.tokens))
    guessed.clear()
    with inlay.Session(with_a_bad_token(greedy, tmp_path / "bundle", wrong), drafts=True) as session:
        assert "".join(session.generate("hello", max_tokens=16)) == expected
    assert wrong in guessed


@pytest.mark.slow
def test_the_command_line_fails_on_an_overflow(spoiled):
    for done in (cli("run", spoiled, "--prompt", "hello!"), cli("run", spoiled, input=b"hello!\n")):
        assert (done.returncode, done.stdout.strip()) == (3, "")
        assert "infinite or NaN" in done.stderr
        assert "--backend npu" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no pseudo-terminal")
def test_a_chat_at_a_terminal_goes_on_after_an_overflow(greedy, spoiled):
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, b"hello!\nhello\n/exit\n")
        done = cli("run", spoiled, "--max-tokens", 16, stdin=terminal, timeout=60)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert (done.returncode, done.stdout) == (0, f"\n{answer_of(greedy)}\n")
    assert "infinite or NaN" in done.stderr


@pytest.mark.slow
def test_the_server_reports_an_overflow_and_serves_the_next_request(greedy, spoiled):
    openai = pytest.importorskip("openai")
    asked = {"model": "any", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 16}
    overflowing = asked | {"logit_bias": {str(ord("!")): 100}}
    with served(spoiled, "--drafts", "--parallel", "1") as client:
        with pytest.raises(openai.InternalServerError, match=r"infinite or NaN.*Next: ") as whole:
            client.chat.completions.create(**overflowing)
        with pytest.raises(openai.APIError, match=r"infinite or NaN.*Next: ") as streamed:
            list(client.chat.completions.create(**overflowing, stream=True))
        assert whole.value.code == streamed.value.code == "non_finite_logits"
        assert client.chat.completions.create(**asked).choices[0].message.content == answer_of(greedy)
