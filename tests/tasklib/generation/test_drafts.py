"""Several tokens a step: a tree of guesses is checked in one pass, and the answer stays that of plain decoding."""

import json
from pathlib import Path

import numpy as np
import pytest

import inlay
from inlay.backends.qnn import decoder_policy
from inlay.backends.qnn.binary import read_binary_info
from inlay.models.predictions import KEPT, Predictions, likeliest, read_predictions
from inlay.pipeline.bench import bench
from inlay.tasklib.decoders.corpus import read_prompts
from inlay.tasklib.generation.ngrams import NgramProposer, build_ngram_table
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.token_tree import TokenTree
from tests.support import tiny
from tests.support.commands import cli, cli_json
from tests.support.drafts import DRAFT, PROMPTS, answers, assert_a_tree_is_its_paths
from tests.support.language_models import CONTEXT, build, load_model
from tests.support.vendors import needs_emulator


@pytest.fixture(scope="module")
def drafting(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafting") / "bundle"
    return Path(build(model, folder, draft_length=DRAFT, context_length=[40, CONTEXT]).output)


@pytest.mark.compiler
@pytest.mark.parametrize(("on", "least_db"), [("cpu", None), pytest.param("emulator", 28, marks=needs_emulator)])
def test_each_path_of_a_tree_gets_the_logits_and_the_cache_of_decoding_it(drafting, on, least_db):
    assert_a_tree_is_its_paths(load_model(drafting, on), least_db)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (tiny.config("mistral", sliding_window=3), {}),
        (None, {"backend": "gpu"}),
        (tiny.config(num_key_value_heads=tiny.SIZES["num_attention_heads"]), {"precision": "w4a16"}),
    ],
    ids=["sliding window", "gpu", "4 bits, and a key head for each query head"],
)
@pytest.mark.slow
def test_other_masks_and_precisions_in_several_parts(settings, options, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder_policy, "WEIGHTS_IN_A_PART", (1, 1))
    build(tiny.write_model(tmp_path / "model", settings), tmp_path / "bundle", draft_length=DRAFT, **options)
    assert_a_tree_is_its_paths(load_model(tmp_path / "bundle"), 40 if "backend" in options else None)


@pytest.mark.compiler
@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "options", [{}, {"max_tokens": 7}, {"stop": "a"}, {"temperature": 0.3, "seed": 5}, {"top_k": 3, "seed": 1}], ids=str
)
def test_answers_are_those_of_plain_decoding_in_fewer_steps(drafting, options, monkeypatch):
    plain = answers(drafting, drafts=None, **options)
    accepted = []
    accept = TokenSequence.accept
    monkeypatch.setattr(TokenSequence, "accept", lambda *given: accepted.append(given[2]) or accept(*given))
    assert answers(drafting, drafts=False, **options) == plain
    assert not accepted
    assert answers(drafting, drafts=True, **options) == plain
    assert any(accepted), "no guess came true"
    assert options or "context_full" in {reason for *_, reason in plain}


@needs_emulator
@pytest.mark.slow
def test_on_the_emulator_an_answer_can_differ_only_at_a_near_tie(drafting):
    plain, drafted = (answers(drafting, drafts=each, on="emulator", max_tokens=12) for each in (False, True))
    different = [(prompt, a[1], b[1]) for prompt, a, b in zip(PROMPTS, plain, drafted, strict=True) if a != b]
    assert len(different) <= 1
    for prompt, first, second in different:
        place = next(index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
        sequence = TokenSequence(load_model(drafting))
        *_, logits = sequence.prefill(list(prompt.encode()))
        for token in first[:place]:
            logits = sequence.decode(token)
        assert abs(logits[-1, first[place]] - logits[-1, second[place]]) < 0.05 * logits.std()


@pytest.mark.compiler
def test_a_chat_goes_on_after_an_answer_that_was_cut_short(drafting):
    chats = []
    for drafts in (False, True):
        with inlay.Session(drafting, drafts=drafts) as session:
            chat = session.conversation()
            chats.append(["".join(chat.generate(text, max_tokens=5)) for text in "ab"])
    assert chats[0] == chats[1]


@pytest.mark.compiler
def test_the_draft_graphs_share_the_binarys_weights_and_genai_claims_them_without_running_them(drafting):
    graphs = read_binary_info(drafting / "part0_qnn.bin").graphs
    assert [bool(graph.shared_weight_bytes) for graph in graphs] == [True] * 6
    (stages,) = json.loads((drafting / "genai_config.json").read_text())["model"]["decoder"]["pipeline"]
    running = [name for name, stage in stages.items() if {"run_on_prompt", "run_on_token_gen"} - stage.keys()]
    assert running == ["prepare", "part0_prefill", "part0_decode", "write"]
    assert len(stages) == 8


@pytest.mark.compiler
def test_verify_scores_the_draft_graph(drafting):
    graphs = inlay.verify(drafting, tokens=200, on="cpu").graphs
    assert graphs["draft"].tokens > 50
    assert graphs["draft"].kl < 3 * graphs["prefill"].kl


@pytest.mark.slow
def test_the_default_has_drafts_and_ships_nothing_of_the_users_text(model, drafting, tmp_path):
    (tmp_path / "private.txt").write_text("The combination of the safe is on page nine. " * 9)
    result = build(model, tmp_path / "bundle", draft_length=None, calibration=tmp_path / "private.txt")
    assert result.draft_length == 32
    text, predictions = read_predictions(tmp_path / "bundle" / "predictions.npz")
    usual_text, usual_predictions = read_predictions(drafting / "predictions.npz")
    assert text == usual_text
    assert len(predictions.tokens) == 0 < len(usual_predictions.tokens)
    assert answers(result.output, drafts=True, max_tokens=9) == answers(result.output, drafts=False, max_tokens=9)


@pytest.mark.slow
def test_bench_prices_the_steps_that_it_counts(drafting, tmp_path):
    (tmp_path / "prompts.json").write_text(json.dumps({"short": ["a", "b"], "long": ["What is it all for, then?"]}))
    report = cli_json("bench", drafting, "--prompts", tmp_path / "prompts.json")
    counted = report["drafting"]
    assert [group["prompts"] for group in counted["groups"].values()] == [2, 1]
    assert counted["tokens_per_step"] == pytest.approx(counted["tokens"] / counted["steps"], abs=1e-3)
    assert counted["tokens_per_step"] > 1
    estimates = report["estimate"], report["shorter_contexts"]["40"]
    costs = [each[key] for each in estimates for key in ("decode_cycles", "draft_cycles")]
    assert min(costs) <= counted["cycles_per_token"] * counted["tokens_per_step"] <= max(costs) * 1.001
    crossing = report["estimate"]["bytes_crossing"]
    assert report["estimate"]["cache_bytes"] < crossing["decode"] < crossing["draft"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\ufeffOne?\r\n\r\nTwo?\r\n"),
        ("p.json", '["One?", "Two?"]'),
        ("p.jsonl", '{"text": "One?"}\n"Two?"\n'),
    ],
)
def test_prompts_as_people_save_them(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name) == {"": ["One?", "Two?"]}


def test_a_records_own_answer_is_no_part_of_its_prompt(tmp_path):
    (tmp_path / "p.json").write_text('{"prompt": "One?", "completion": "Two."}')
    assert read_prompts(tmp_path / "p.json") == {"": [[{"role": "user", "content": "One?"}]]}


@pytest.mark.slow
def test_refusals(model, built, drafting, network, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n")
    for length in (-1, 1, CONTEXT + 1):
        with pytest.raises(inlay.InputError, match=f"draft length is {length}"):
            build(model, tmp_path / "bundle", draft_length=length)
    with pytest.raises(inlay.InputError, match="has 0 prompts"):
        bench(drafting, prompts=prompts)
    prompts.write_text("a\n")
    for folder, message in ((built.output, "no graph for drafts"), (network[0], "answers no prompts")):
        with pytest.raises(inlay.InputError, match=message):
            bench(folder, prompts=prompts)
    done = cli("run", built.output, "--prompt", "a", "--drafts")
    assert done.returncode == 2
    assert "no graph for drafts" in done.stderr


@pytest.mark.parametrize("vocabulary", [3, 8, 100, 5003, 49152])
def test_the_likeliest_tokens_are_those_that_sorting_finds(vocabulary):
    random = np.random.default_rng(vocabulary)
    logits = np.stack([random.permutation(vocabulary) for _ in range(5)]).astype(np.uint16)
    found = likeliest(logits, 0.7)
    np.testing.assert_array_equal(np.sort(found.tokens), np.sort(np.argsort(logits)[:, -KEPT:]))
    masses = np.exp(0.7 * (logits - logits.max().astype(float)))
    exact = np.take_along_axis(masses / masses.sum(axis=1, keepdims=True), found.tokens, axis=1)
    np.testing.assert_allclose(found.probabilities, exact, rtol=0.01)


def test_a_tree_follows_the_text_and_the_table_within_its_limits():
    text = [1, 2, 3, 4, 5, 6, 9, 1, 2, 3]
    assert NgramProposer({}, text).tree(4, 9) == TokenTree.chain([3, 4, 5, 6])
    assert NgramProposer({}, text).tree(4, 2) == TokenTree.chain([3, 4])
    known = build_ngram_table([[7]], Predictions(np.array([[11, 12]]), np.array([[0.2, 0.7]])))
    assert NgramProposer(known, [7]).tree(9, 2) == TokenTree([7, 12, 11], [-1, 0, 0])
    assert NgramProposer(known, [8]).tree(2, 9) == TokenTree.chain([8, 12])
