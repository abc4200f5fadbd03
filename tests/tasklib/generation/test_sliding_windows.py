"""A layer with a sliding window reads only its window, in Inlay's runtime and in onnxruntime-genai."""

import onnx_ir as ir
import pytest

import inlay
from inlay.bundle.folder import Bundle
from inlay.models.config_json import parse_config
from inlay.models.states import total_bytes
from inlay.pipeline.export import export
from inlay.tasklib.generation.settings import settings_of
from tests.support import tiny
from tests.support.families import NEWER
from tests.support.genai import genai_answers, inlay_answers
from tests.support.language_models import CONTEXT, build
from tests.support.logits import TOKENS, bundle_logits, transformers_mixed_logits, worst_sqnr

WINDOW = 11
# With tied embeddings, a random model only repeats its last token.
GEMMA = NEWER["gemma3"] | {"sliding_window": WINDOW, "tie_word_embeddings": False}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("gemma") / "model", GEMMA)


@pytest.fixture(scope="module")
def sliding(gemma, tmp_path_factory, compiler):
    """One context is shorter than the window, and two are longer."""
    folder = tmp_path_factory.mktemp("sliding") / "bundle"
    build(gemma, folder, context_length=[8, 32, CONTEXT], draft_length=4)
    return folder


def test_gemma_3_1b_reads_about_a_quarter_of_its_cache():
    sizes = {"num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
    config = parse_config(tiny.config("gemma3_text", sliding_window=512, **sizes), "config.json")
    assert total_bytes(config.states(), 4096) == 4 * 2 * 256 * (4 * 4096 + 22 * 512)


@pytest.mark.slow
def test_each_graph_reads_no_more_rows_than_the_window(sliding):
    rows = {}
    for length, graphs in settings_of(Bundle.open(sliding)).contexts.items():
        inputs = ir.load(sliding / "portable" / f"{graphs.decode[0]}.onnx").graph.inputs
        rows[length] = [value.shape[2] for value in inputs if value.name.startswith("past_v")]
    assert rows == {8: [8, 8], 32: [WINDOW, 32], CONTEXT: [WINDOW, CONTEXT]}


@pytest.mark.slow
def test_it_follows_transformers_from_one_context_into_the_next(gemma, sliding):
    assert worst_sqnr(bundle_logits(sliding, TOKENS), transformers_mixed_logits(gemma, TOKENS)) > 20


@pytest.mark.slow
def test_drafts_and_a_prefix_that_the_ring_has_dropped_change_no_token(sliding):
    start = "The lighthouse keeper rowed "
    with inlay.Session(sliding, on="cpu") as session:
        fresh = session.complete(start + "out", max_tokens=20)
        list(fresh)
    with inlay.Session(sliding, on="cpu", drafts=True) as session:
        list(session.complete(start + "back to the harbour", max_tokens=12))
        reused = session.complete(start + "out", max_tokens=20)
        list(reused)
    assert reused.tokens == fresh.tokens
    assert reused.cached_tokens > WINDOW


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (GEMMA, {}),
        (GEMMA, {"backend": "gpu"}),
        # Every layer slides, and a step has more tokens than the ring has rows.
        (tiny.config("mistral", sliding_window=5), {}),
    ],
    ids=["npu", "gpu", "all layers"],
)
def test_stock_genai_gives_our_tokens(settings, options, tmp_path):
    build(tiny.write_model(tmp_path / "model", settings), tmp_path / "bundle", **options)
    export(tmp_path / "bundle", tmp_path / "cpu", "cpu")
    assert genai_answers(tmp_path / "cpu") == inlay_answers(tmp_path / "bundle", "cpu")
