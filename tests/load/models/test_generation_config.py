"""Every key of a generation config gives the answer that `transformers` gives, or is refused by name."""

import dataclasses
import json
import shutil

import pytest

import inlay
from inlay.load.models.generation_config import GENERATION_KEYS
from inlay.load.models.llm import open_llm
from tests.support import tiny
from tests.support.folders import edit_json
from tests.support.language_models import CONTEXT, build
from tests.support.sampling import assert_drawn_as_by_transformers, model_with

PROMPT = list(b"abcabcab")
LONGEST = 24


def values_that_act(answer):
    """For each field of GenerationConfig, a value other than its default. `answer` is the one with none of them."""
    numbers = (
        *("num_beams", "top_k", "encoder_no_repeat_ngram_size", "forced_bos_token_id", "forced_eos_token_id"),
        *("num_return_sequences", "pad_token_id", "bos_token_id", "decoder_start_token_id", "num_assistant_tokens"),
        *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_lookbehind", "target_lookbehind"),
        *("prefill_chunk_size", "num_beam_groups", "max_cache_len"),
    )
    fractions = (
        *("temperature", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff", "max_time"),
        *("encoder_repetition_penalty", "length_penalty", "guidance_scale", "penalty_alpha"),
        *("assistant_confidence_threshold", "assistant_ensemble_weight", "diversity_penalty"),
    )
    switches = (
        *("early_stopping", "renormalize_logits", "remove_invalid_values", "token_healing", "output_attentions"),
        *("output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate", "disable_compile"),
        *("low_memory", "_from_model_config"),
    )
    ends_early = {"eos_token_id": answer[2]}
    return {
        **{key: {key: 3} for key in numbers},
        **{key: {key: 0.5} for key in fractions},
        **{key: {key: True} for key in switches},
        "do_sample": {"do_sample": True, "top_k": 1},
        "repetition_penalty": {"repetition_penalty": 0.1},
        "use_cache": {"use_cache": False},
        "cache_implementation": {"cache_implementation": "static"},
        "max_length": {"max_length": len(PROMPT) + 3},
        "max_new_tokens": {"max_new_tokens": 3, "max_length": 30},
        "eos_token_id": ends_early,
        "min_length": {"min_length": len(PROMPT) + 3, **ends_early},
        "min_new_tokens": {"min_new_tokens": 3, "min_length": 30, **ends_early},
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 2, "sequence_bias": [[[97], 30.0], [[98], 25.0]]},
        "bad_words_ids": {"bad_words_ids": [answer[1:3], [answer[0], answer[0], answer[1]], [tiny.EOS]]},
        "suppress_tokens": {"suppress_tokens": [answer[1]]},
        "begin_suppress_tokens": {"begin_suppress_tokens": answer[:2]},
        "sequence_bias": {"sequence_bias": [[[answer[0], 65], 30.0], [[66], 3.0]], "repetition_penalty": 1.5},
        "exponential_decay_length_penalty": {"exponential_decay_length_penalty": [2, 1.5]},
        "watermarking_config": {"watermarking_config": {"bias": 2.0}},
        "dola_layers": {"dola_layers": "low"},
        "constraints": {"constraints": [[1]]},
        "force_words_ids": {"force_words_ids": [[1]]},
        "num_assistant_tokens_schedule": {"num_assistant_tokens_schedule": "heuristic"},
        "cache_config": {"cache_config": {}},
        "_commit_hash": {"_commit_hash": "c0ffee"},
        "transformers_version": {"transformers_version": "4.40.0"},
    }


# `transformers` runs these only with an assistant model, a compiler or a server of its own.
NEED_MORE_THAN_A_MODEL = {
    *("use_mtp", "is_assistant", "assistant_early_exit", "speculation_type"),
    *("compile_config", "continuous_batching_config"),
}


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    return build(model, tmp_path_factory.mktemp("plain") / "bundle", backend="gpu", draft_length=4).output


def session_with(generation, plain, folder, **options):
    """A session as on a build of the model with this config. Only its settings would differ from `plain`."""
    source = open_llm(model_with(folder / "model", generation))
    settings = {"sampling": dataclasses.asdict(source.generation.sampling), "end_tokens": source.end_tokens}
    bundle = shutil.copytree(plain, folder / "bundle")
    edit_json(bundle / "inlay.json", lambda manifest: manifest["task"].update(settings))
    return inlay.Session(bundle, **options)


def completed(session, **options):
    answer = session.complete(bytes(PROMPT).decode(), **options)
    "".join(answer)
    return answer


def transformers_answer(folder):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    made = model.generate(torch.tensor([PROMPT]))
    tokens = getattr(made, "sequences", made)[0, len(PROMPT) :].tolist()
    return tokens[:-1] if tokens[-1] == model.generation_config.eos_token_id else tokens


@pytest.mark.slow
def test_every_field_gives_the_answer_of_transformers_or_is_refused(plain, tmp_path):
    fields = pytest.importorskip("transformers").GenerationConfig().to_dict().keys()
    limit = {"max_length": LONGEST, "eos_token_id": tiny.EOS}
    usual = transformers_answer(model_with(tmp_path / "usual", limit))
    cases = values_that_act(usual)
    assert fields <= GENERATION_KEYS
    assert fields - cases.keys() == {"stop_strings", *NEED_MORE_THAN_A_MODEL}

    outcomes = {"followed": [], "harmless": [], "refused": []}
    for key, generation in cases.items():
        try:
            session = session_with(limit | generation, plain, tmp_path / key, drafts=True)
        except inlay.InputError as error:
            assert f'"{key}"' in error.cause  # noqa: PT017
            outcomes["refused"].append(key)
            continue
        with session:
            expected = transformers_answer(tmp_path / key / "model")
            assert completed(session).tokens == expected, key
        outcomes["harmless" if expected == usual else "followed"].append(key)
    print(", ".join(f"{len(keys)} {outcome}" for outcome, keys in outcomes.items()))
    assert set(outcomes["followed"]) == {
        *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "eos_token_id", "repetition_penalty"),
        *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
    }


@pytest.mark.parametrize("key", ["top_h", "typical_p", "epsilon_cutoff", "eta_cutoff", "creativity"])
def test_a_way_to_sample_that_inlay_lacks_is_refused(key, tmp_path):
    with pytest.raises(inlay.InputError, match=f'generation_config.json .* sets "{key}"'):
        open_llm(model_with(tmp_path, {"do_sample": True, key: 0.5}))


@pytest.mark.slow
def test_a_way_to_search_does_nothing_to_a_model_that_samples(tmp_path):
    assert_drawn_as_by_transformers(model_with(tmp_path, {"do_sample": True, "penalty_alpha": 0.5}), {})


@pytest.mark.slow
def test_the_defaults_of_transformers_spelled_out_change_nothing(model, tmp_path):
    config = pytest.importorskip("transformers").GenerationConfig
    spelled_out = config().to_dict() | config._get_default_generation_params()
    assert open_llm(model_with(tmp_path, spelled_out)).generation.sampling == open_llm(model).generation.sampling


def test_a_build_keeps_the_settings_and_a_call_replaces_them(tmp_path):
    generation = {"stop_strings": "BC", "max_length": 12, "sequence_bias": [[[98, 65], 99.0], [[65, 66], 99.0]]}
    generation["sequence_bias"] += [[[66, 67], 99.0], [[67, 65], 99.0]]
    built = build(model_with(tmp_path / "model", generation), tmp_path / "bundle", backend="gpu")
    (warning,) = (warning for warning in built.warnings if "generation_config.json" in warning)
    assert warning.endswith("follows them: sequence_bias, stop_strings, max_length.")
    assert json.loads((tmp_path / "bundle/genai_config.json").read_text())["search"]["max_length"] == CONTEXT
    with inlay.Session(built.output) as session:
        assert completed(session).text == "A"
        assert completed(session, stop=[]).text == "ABCA"
        assert completed(session, stop=[], max_tokens=6).text == "ABCABC"
        with pytest.raises(inlay.InputError, match='"max_length" is 12'):
            session.complete("a" * 12)
