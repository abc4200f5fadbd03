"""A session on a language model: its answers, its limits, and what it refuses."""

import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import inlay
from inlay.backends.qnn import provider
from tests.support import tiny
from tests.support.folders import edit_json
from tests.support.language_models import CONTEXT
from tests.support.logits import bundle_logits, transformers_logits
from tests.support.vendors import needs_emulator


def answer(bundle, prompt="hello", on="cpu", **options):
    with inlay.Session(bundle, on=on) as session:
        generation = session.generate(prompt, **options)
        "".join(generation)
    return generation


@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=needs_emulator)])
def test_each_token_is_the_float_models_choice_or_a_near_tie(model, bundle, on):
    generation = answer(bundle, on=on, max_tokens=20)
    assert generation.prompt_tokens == (tiny.BOS, *b"u:hello", tiny.EOS, tiny.BOS, *b"a:")
    assert (len(generation.tokens), generation.stop_reason) == (20, "max_tokens")
    logits = transformers_logits(model, [*generation.prompt_tokens, *generation.tokens])[-21:-1]
    assert (logits.max(axis=1) - logits[np.arange(20), generation.tokens]).max() < 0.3


def test_generation_stops_before_an_end_token(bundle):
    tokens = answer(bundle, max_tokens=10).tokens
    edit_json(bundle / "inlay.json", lambda manifest: manifest["task"].update(end_tokens=[999, tokens[4]]))
    stopped = answer(bundle)
    assert (stopped.tokens, stopped.stop_reason) == (tokens[: tokens.index(tokens[4])], "end_token")


def test_a_prompt_may_fill_the_context_and_no_more(bundle):
    room = CONTEXT - len(answer(bundle, "", max_tokens=1).prompt_tokens)
    full = answer(bundle, "x" * room)
    assert full.stop_reason == "context_full"
    assert full.tokens == [bundle_logits(bundle, list(full.prompt_tokens))[-1].argmax()]
    with pytest.raises(inlay.InputError, match=r"65 tokens long.*holds 64"):
        answer(bundle, "x" * (room + 1))


def test_answers_read_in_turns_do_not_share_a_cache(bundle):
    with inlay.Session(bundle) as session:
        first, second = (session.generate(prompt, max_tokens=12) for prompt in ("one", "two"))
        list(zip(first, second, strict=False))
        list(first), list(second)
    assert first.tokens == answer(bundle, "one", max_tokens=12).tokens
    assert second.tokens == answer(bundle, [{"role": "user", "content": "two"}], max_tokens=12).tokens


def test_misuse(bundle):
    with pytest.raises(ValueError, match="no place 'gpu'"):
        inlay.Session(bundle, on="gpu")
    with inlay.Session(bundle) as session:
        with pytest.raises(ValueError, match="max_tokens"):
            session.generate("a", max_tokens=0)
        with pytest.raises(ValueError, match="chat messages"):
            session.generate(["a"])
    session.close()
    with pytest.raises(inlay.InputError, match="closed"):
        session.generate("a")


@pytest.mark.skipif(provider.has_hardware("npu"), reason="this machine has an NPU")
def test_with_no_npu(bundle):
    assert inlay.Session(bundle).on == "cpu"
    with pytest.raises(inlay.VendorError, match="no Qualcomm NPU"):
        inlay.Session(bundle, on="device")


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def manifest(change):
    return lambda bundle: edit_json(bundle / "inlay.json", change)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda bundle: flip_a_byte(bundle / "portable/weights.data"), "weights.data has changed"),
        (lambda bundle: (bundle / "prepare.data").write_bytes(b"abc"), "prepare.data has 3 bytes"),
        (lambda bundle: (bundle / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda bundle: (bundle / "inlay.json").unlink(), "not a bundle"),
        (manifest(lambda m: m.update(format=99)), "upgrade Inlay"),
        (manifest(lambda m: m["task"].update(name="telepathy")), '"telepathy", which .*\n.*upgrade Inlay'),
        (manifest(lambda m: m["target"].update(family="abacus")), "'abacus'.*\n.*upgrade Inlay"),
        (manifest(lambda m: m.pop("task")), '"task" is missing'),
        (manifest(lambda m: m["task"].pop("states")), '"states" is missing'),
        (manifest(lambda m: m["components"].pop("part0_decode")), '"part0_decode" is not among'),
        (
            manifest(lambda m: m["components"]["prepare"]["stages"][0].update(portable="../other.onnx")),
            "inside its folder",
        ),
        (
            manifest(lambda m: m["components"]["prepare"]["stages"][0].update(portable="other.onnx")),
            "other.onnx is not among",
        ),
    ],
)
def test_a_damaged_bundle_is_refused(bundle, damage, message):
    damage(bundle)
    with pytest.raises(inlay.InputError, match=message):
        inlay.Session(bundle, on="cpu")


def test_running_loads_no_build_step(bundle):
    """Only the reference CPU reads a graph itself. Up to there, this is all that an application on a device loads."""
    program = (
        "import sys, inlay, inlay.backends.qnn.loader, inlay.tasks.text_generation; inlay.Session; print(*sys.modules);"
        "list(inlay.Session(sys.argv[1]).generate('a', max_tokens=1)); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", program, bundle], capture_output=True, text=True, check=True).stdout
    anywhere, on_the_cpu = (set(line.split()) for line in loaded.splitlines())
    assert "inlay.runtime" in anywhere
    assert "onnx" not in anywhere
    assert not {"inlay.pipeline", "inlay.quantize", "huggingface_hub", "torch"} & on_the_cpu


def test_a_programs_garbage_collector_is_left_alone(built, network, monkeypatch):
    paused = []
    monkeypatch.setattr(gc, "disable", lambda: paused.append(True))
    inlay.Session(built.output, on="cpu").close()
    inlay.check(Path(network[0]).with_name("model.onnx"), target="x-elite")
    assert not paused
