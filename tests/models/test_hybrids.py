"""What is particular to LFM2, Qwen3.5 and Gemma 4. `test_families.py` holds them to `transformers` as any other."""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay.backends.qnn import decoder_policy
from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.graph.cpu import CpuModel
from inlay.load.models.llm import open_llm
from inlay.models.config_json import parse_config
from inlay.models.decoder import UNIT_SCALE, DecoderBuilder, Part
from inlay.models.folding import FoldedWeights
from inlay.models.gradients import LayerPass
from inlay.models.reference import FloatModel
from inlay.models.reference_blocks import ReferenceText
from inlay.pipeline.export import export
from inlay.quantize.decoder.conditioned import NpuWeights
from inlay.quantize.decoder.layerwise import side_inputs
from inlay.quantize.decoder.leveled_graph import apply_leveling
from inlay.quantize.decoder.leveling import LOUD, Leveling, plan_leveling
from inlay.quantize.decoder.npu import NpuQuantizer
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasks.text_generation.costs import decoder_work
from tests.support import tiny
from tests.support.families import HYBRIDS, without
from tests.support.genai import genai_answers, inlay_answers
from tests.support.language_models import CONTEXT, build, load_model, random_tokens
from tests.support.logits import TOKENS, bundle_logits, float_logits, mean_kl, transformers_logits, worst_sqnr
from tests.support.loud import LOUD_TOKEN, tokens_with_loud_ones
from tests.support.vendors import needs_emulator

LFM2, QWEN3_5, GEMMA4 = HYBRIDS.values()


def reference_logits(folder, tokens):
    return np.array(list(FloatModel(open_llm(folder).weights()).logits([tokens])))


@pytest.mark.parametrize("name", HYBRIDS)
def test_the_gradients_of_every_matrix_equal_the_float_models_slope(name, tmp_path):
    """The whole model is taken, as a lent cache's gradient comes from later layers."""
    weights = open_llm(tiny.write_model(tmp_path, HYBRIDS[name])).weights()
    config, folded, reference = weights.config, FoldedWeights(weights), FloatModel(weights)
    random = np.random.default_rng(0)
    tokens = TOKENS[:24]
    start, direction = random.normal(size=(2, len(tokens), config.hidden_size))
    rows = [folded.token_table(spec.index, tokens) if spec.token_row_size else None for spec in config.specs]
    rope_tables = [rope.tables(len(tokens)) for rope, _ in config.ropes]

    passes, lent_caches, stream = [], {}, start
    for spec in config.specs:
        layer = folded.layer(spec.index)
        spec.mixer.fold_query_scale(layer, spec)
        side = side_inputs(config, rope_tables, spec.index, len(tokens), lent_caches, rows[spec.index])
        passes.append(LayerPass(layer, spec, stream, side))
        stream = passes[-1].streams[-1]

    def output(changed=None, projection=None, nudge=0):
        stream, text = start, ReferenceText()
        for index in range(config.layers):
            layer, text.token_rows = weights.layer(index), rows[index]
            if index == changed:
                layer.matrices[projection] = layer.matrices[projection] + nudge
            stream = reference._layer(layer, index, stream, text)
        return stream

    np.testing.assert_allclose(stream, output(), atol=1e-4)
    gradient = direction
    for index, done in reversed(list(enumerate(passes))):
        gradient, at_outputs = done.backward(gradient)
        for projection, at_output in at_outputs.items():
            nudge = 1e-7 * random.normal(size=weights.layer(index).matrices[projection].shape)
            slope = ((output(index, projection, nudge) - output(index, projection, -nudge)) * direction).sum() / 2
            expected = (at_output * (done.inputs[projection] @ nudge.T)).sum()
            assert slope == pytest.approx(expected, rel=5e-3), (index, projection)


def test_settings_that_follow_from_others_are_worked_out_as_in_the_published_files():
    lfm2 = without(LFM2, "layer_types", "block_auto_adjust_ff_dim") | {"full_attn_idxs": [2], "block_ff_dim": 12288}
    specs = parse_config(lfm2 | {"block_dim": 96, "use_pos_enc": True, "num_heads": 6}, "model").specs
    assert [(spec.mixer.attends, spec.intermediate_size) for spec in specs] == [(False, 8192)] * 2 + [(True, 8192)]

    qwen = without(QWEN3_5, "layer_types") | {"full_attention_interval": 2, "attn_output_gate": True}
    whole = {"model_type": "qwen3_5", "tie_word_embeddings": True, "text_config": qwen | {"mlp_only_layers": []}}
    config = parse_config(whole, "model")
    assert ([spec.mixer.attends for spec in config.specs], config.tied_embeddings) == ([False, True, False], True)

    e2b = {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7, "num_kv_shared_layers": 20}
    specs = parse_config(GEMMA4 | e2b | {"num_hidden_layers": 35}, "model").specs
    assert [spec.cache_of for spec in specs] == [None] * 15 + [13, 13, 13, 13, 14] * 4
    assert [(spec.head_size, spec.intermediate_size) for spec in specs[13:16]] == [(16, 128), (32, 128), (16, 256)]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (LFM2 | {"conv_L_cache": 1000}, "conv_L_cache"),
        (LFM2 | {"layer_types": ["conv", "mamba", "conv"]}, "layer_types"),
        (QWEN3_5 | {"linear_num_key_heads": 3}, "does not divide"),
        (QWEN3_5 | {"attn_output_gate": False}, "attn_output_gate"),
        (GEMMA4 | {"num_kv_shared_layers": 3}, "no cache to share"),
        (GEMMA4 | {"num_hidden_layers": 5}, "names 4 of 5 layers"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4 | {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        (GEMMA4 | {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window"),
    ],
)
def test_settings_that_cannot_work_are_refused(config, words):
    with pytest.raises(InputError, match=words):
        parse_config(config, "model")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "whole"), [("qwen3_5_text", "qwen3_5"), ("gemma4_text", "gemma4")])
def test_the_text_part_of_a_multimodal_checkpoint_in_bf16(name, whole, tmp_path):
    def as_published(made):
        for key in list(made):
            made[key.replace("model.", "model.language_model.")] = made.pop(key)
        made["model.visual.merger.weight" if whole == "qwen3_5" else "model.audio_tower.conv.weight"] = np.ones(3)

    plain = tiny.write_model(tmp_path / "plain", HYBRIDS[name], dtype="bf16")
    folder = tiny.write_model(tmp_path / "whole", HYBRIDS[name], dtype="bf16", shards=2, change=as_published)
    (folder / "config.json").write_text(json.dumps({"model_type": whole, "text_config": HYBRIDS[name]}))
    np.testing.assert_allclose(float_logits(folder), transformers_logits(plain, TOKENS), atol=2e-4)


@pytest.fixture(scope="module")
def long_window(tmp_path_factory):
    """Its window is one whole chunk of the delta rule and part of another."""
    folder = tmp_path_factory.mktemp("delta")
    model = tiny.write_model(folder / "model", QWEN3_5)
    return model, build(model, folder / "bundle", context_length=256, prefill_length=75, draft_length=None)


@pytest.mark.slow
@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=needs_emulator)])
def test_the_delta_rule_holds_over_chunks_padding_and_a_token_that_repeats(long_window, on):
    model, built = long_window
    tokens = [*random_tokens(100), *[7] * 80, *random_tokens(20)]
    ours, expected = bundle_logits(built.output, tokens, on), reference_logits(model, tokens)
    assert (built.verdict, built.placement.cpu_nodes, built.draft_length) == ("good", 0, 0)
    assert max(mean_kl(*pair) for pair in zip(np.split(ours, 4), np.split(expected, 4), strict=True)) < 0.02


@pytest.mark.slow
def test_no_product_has_16_bits_on_its_right_as_the_chip_would_drop_half_of_them(long_window):
    graph = ir.load(f"{long_window[1].output}/portable/part0_prefill.onnx").graph
    rights = [node.inputs[1].producer() for node in graph if node.op_type == "MatMul"]
    zero_points = [right.inputs[2].dtype for right in rights if len(right.inputs) > 2]
    assert len(zero_points) > 40
    assert set(zero_points) == {ir.DataType.UINT8}


@pytest.mark.slow
def test_whatever_the_padding_holds_it_reaches_no_state(long_window):
    class OtherPadding:
        def __init__(self, prepare):
            self._prepare = prepare

        def run(self, tensors):
            prepared = self._prepare.run(tensors)
            prepared["stream0"][tensors["input_ids"] < 0] = 60_000
            return prepared

    def after_a_padded_window(model):
        sequence = TokenSequence(model)
        list(sequence.prefill(TOKENS[:5]))
        return sequence.decode(TOKENS[5])

    model = load_model(long_window[1].output)
    other = replace(model, prepare=OtherPadding(model.prepare))
    np.testing.assert_array_equal(after_a_padded_window(other), after_a_padded_window(model))


@pytest.mark.slow
@pytest.mark.parametrize("name", HYBRIDS)
def test_at_4_bits_a_reused_prefix_and_drafts_give_the_answer_of_a_fresh_start(name, tmp_path):
    model = tiny.write_model(tmp_path / "model", HYBRIDS[name])
    built = build(model, tmp_path / "bundle", precision="w4a16", bits_per_weight=6.5, draft_length=4)
    assert (built.verdict, built.placement.cpu_nodes) == ("good", 0)

    def answer(session, ending):
        generation = session.generate(f"A start of three windows, {ending}", max_tokens=8)
        return "".join(generation), generation.cached_tokens

    with inlay.Session(built.output, on="cpu", drafts=False) as session:
        fresh, _ = answer(session, "or not.")
    with inlay.Session(built.output, on="cpu", drafts=built.draft_length > 0) as session:
        answer(session, "and an end.")
        assert answer(session, "or not.") == (fresh, 24)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "backend"),
    [
        (LFM2, "npu"),
        (LFM2, "gpu"),
        (QWEN3_5, "npu"),
        (GEMMA4, "npu"),
        (GEMMA4 | {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1}, "npu"),
    ],
)
def test_stock_genai_gives_inlays_tokens_over_several_turns(config, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder_policy, "WEIGHTS_IN_A_PART", (90_000, 90_000))
    # Tied, a random model would only repeat its last token.
    model = tiny.write_model(tmp_path / "model", config | {"tie_word_embeddings": False})
    bundle = build(model, tmp_path / "bundle", backend=backend).output
    export(bundle, tmp_path / "cpu", "cpu")
    assert genai_answers(tmp_path / "cpu") == inlay_answers(bundle, "cpu")


@pytest.mark.slow
def test_a_cache_is_lent_to_a_later_binary_and_to_a_build_that_goes_on(tmp_path, monkeypatch, empty_cache):
    model = tiny.write_model(tmp_path / "model", GEMMA4)
    monkeypatch.setattr(decoder_policy, "WEIGHTS_IN_A_PART", (1, 1))
    measure = NpuQuantizer.layer

    def stop_at_a_borrower(quantizer, index):
        if index == 2:
            raise KeyboardInterrupt
        return measure(quantizer, index)

    with monkeypatch.context() as stopping:
        stopping.setattr(NpuQuantizer, "layer", stop_at_a_borrower)
        with pytest.raises(KeyboardInterrupt):
            build(model, tmp_path / "bundle")
    built = build(model, tmp_path / "bundle")
    assert (built.parts, built.reused_steps) == (5, 3)
    # The estimate of speed counts the attention of the layers that borrow too.
    (work,) = decoder_work(Bundle.open(built.output))
    assert work.scores == sum(spec.heads * (spec.window or CONTEXT) for spec in open_llm(model).config.specs)
    assert worst_sqnr(bundle_logits(built.output, TOKENS), float_logits(model)) > 20


def test_a_gate_with_no_norm_follows_a_token_that_is_scaled_down(tmp_path):
    weights = NpuWeights(FoldedWeights(open_llm(tiny.write_model(tmp_path, GEMMA4)).weights()))
    config = weights.config
    peaks = defaultdict(lambda: np.ones(3, np.float32))
    leveling = plan_leveling(config, peaks, table_peak=1000, loud=LOUD)
    random = np.random.default_rng(0)
    stream = random.normal(size=(1, 3, config.hidden_size)).astype(np.float32)
    gains = np.float32([1, 0.3, 0.1]).reshape(1, 3, 1)

    def after_a_layer(stream, plan):
        model = DecoderBuilder(config, 3, 0, "layer", norms_have_scales=False).build(Part(range(1), has_head=False))
        apply_leveling(model.graph, plan)
        feeds = {value.name: np.ones(value.shape.numpy(), np.float32) for value in model.graph.inputs}
        arrays = weights.layer(0, None).graph_weights(0) | {UNIT_SCALE: np.ones(config.hidden_size, np.float32)}
        return CpuModel(model, arrays).run(feeds | {"stream0": stream, "stream0.gain": gains})["stream1"]

    np.testing.assert_allclose(
        after_a_layer(stream * gains, leveling) / gains, after_a_layer(stream, Leveling()), atol=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=needs_emulator)])
def test_such_a_gate_and_a_scaled_stream_work_in_integers(on, tmp_path):
    def plant(made):
        made["model.embed_tokens.weight"][LOUD_TOKEN] *= 500

    model = tiny.write_model(tmp_path / "model", GEMMA4 | {"tie_word_embeddings": False}, change=plant)
    built = build(model, tmp_path / "bundle")
    assert "Loud tokens are scaled down at stream0" in built.repairs[0]
    tokens = tokens_with_loud_ones(0, 9, 21)
    assert mean_kl(bundle_logits(built.output, tokens, on), reference_logits(model, tokens)) < 0.02
