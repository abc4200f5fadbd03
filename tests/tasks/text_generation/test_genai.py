"""Stock onnxruntime-genai drives the exported pipelines, and gives Inlay's tokens."""

import json
from pathlib import Path

import pytest

import inlay
from inlay.backends.qnn import decoder_policy
from inlay.bundle.folder import Bundle
from inlay.models.tokenizer import Tokenizer
from inlay.pipeline.export import export
from tests.support.commands import cli, cli_json
from tests.support.folders import edit_json, snapshot
from tests.support.genai import genai_answers, inlay_answers
from tests.support.language_models import build
from tests.support.vendors import needs_emulator

pytest.importorskip("onnxruntime_genai")


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefill_length": 1},
        {"backend": "gpu"},
        {"backend": "gpu", "precision": "w4a16"},
        {"backend": "gpu", "prefill_length": 1},
    ],
    ids=str,
)
def test_genai_on_the_cpu_export_gives_our_tokens(model, options, tmp_path):
    build(model, tmp_path / "bundle", **options)
    export(tmp_path / "bundle", tmp_path / "cpu", "cpu")
    assert genai_answers(tmp_path / "cpu") == inlay_answers(tmp_path / "bundle", "cpu")


@pytest.mark.slow
def test_genai_drives_a_model_cut_into_parts(model, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder_policy, "WEIGHTS_IN_A_PART", (1, 1))
    assert build(model, tmp_path / "bundle").parts == 3
    export(tmp_path / "bundle", tmp_path / "cpu", "cpu")
    assert genai_answers(tmp_path / "cpu") == inlay_answers(tmp_path / "bundle", "cpu")


@needs_emulator
@pytest.mark.slow
def test_genai_on_the_emulator_gives_our_tokens(model, tmp_path):
    """The device export as it ships, but for its shared binary, which x86 cannot load: each graph gets its own."""
    from inlay.backends.qnn.compile import compile_apart

    bundle = Path(build(model, tmp_path / "bundle", draft_length=4, context_length=[32, 64]).output)
    export(bundle, tmp_path / "device", "device")
    claimed = {stage["filename"] for stage in stages(tmp_path / "device").values()}
    (in_binary,) = Bundle.open(bundle).manifest.binaries.values()
    assert len(in_binary) == 6
    assert {stage.compiled for stage in in_binary} <= claimed
    for graph in (bundle / "portable").glob("part*.onnx"):
        (tmp_path / "device" / graph.name).unlink()
        compile_apart(graph, tmp_path / "device", inlay.Target.load("SC8380XP"), lambda amount: None)
    (tmp_path / "device" / "part0_qnn.bin").unlink()
    assert genai_answers(tmp_path / "device") == inlay_answers(bundle, "emulator")


@pytest.mark.slow
@needs_emulator
def test_genai_on_the_emulator_runs_an_unchanged_device_export_of_one_graph(model, tmp_path):
    build(model, tmp_path / "bundle", prefill_length=1)
    export(tmp_path / "bundle", tmp_path / "device", "device")
    assert genai_answers(tmp_path / "device") == inlay_answers(tmp_path / "bundle", "emulator")


def test_genai_reads_the_bundles_tokenizer_and_template(bundle, tmp_path):
    import onnxruntime_genai as og

    export(bundle, tmp_path / "cpu", "cpu")
    theirs, messages = og.Tokenizer(og.Model(str(tmp_path / "cpu"))), [{"role": "user", "content": "héllo"}]
    prompt = theirs.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
    assert theirs.encode(prompt).tolist() == Tokenizer.from_bundle(bundle).encode_chat(messages, open_answer=True)


def stages(folder):
    return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["pipeline"][0]


def test_the_pipeline_points_at_the_context_models_with_the_targets_options(bundle):
    pipeline = stages(bundle)
    assert [stage["filename"] for stage in pipeline.values()] == [
        "prepare.onnx",
        "part0_prefill.onnx",
        "part0_decode.onnx",
        "write.onnx",
    ]
    assert (pipeline["part0_prefill"]["run_on_token_gen"], pipeline["part0_decode"]["run_on_prompt"]) == (False, False)
    qnn = {"backend_type": "htp", "soc_model": "60", "vtcm_mb": "8", "offload_graph_io_quantization": "0"}
    on_npu = {
        "session.disable_cpu_ep_fallback": "1",
        "provider_options": [{"qnn": qnn | {"htp_performance_mode": "burst"}}],
    }
    assert pipeline["part0_prefill"]["session_options"] == pipeline["part0_decode"]["session_options"] == on_npu
    assert pipeline["write"]["session_options"]["provider_options"] == []


def test_a_device_export_holds_what_ships_and_nothing_else(built, bundle, tmp_path):
    before = snapshot(bundle)
    report = cli_json("export", bundle, "-o", tmp_path / "app", "--for", "device")
    shipped = snapshot(tmp_path / "app")
    files = Bundle.open(tmp_path / "app").manifest.files
    added = {name: file.bytes for name, file in files.items() if file.role == "application"}
    assert {name.split("/")[0] for name in added} == {"README.md", "chat.py", "selftest"}
    shortened = (bundle / "recipe.toml").stat().st_size - files["recipe.toml"].bytes  # by its paths
    assert report["bytes"] == built.bytes.device + sum(added.values()) - shortened
    rewritten = dict.fromkeys([*added, "inlay.json", "recipe.toml"], "")
    assert set(rewritten) <= set(shipped)
    assert shipped | rewritten == {name: digest for name, digest in before.items() if "/" not in name} | rewritten
    assert snapshot(bundle) == before
    with pytest.raises(inlay.InputError, match="exported for a device"):
        inlay.Session(tmp_path / "app", on="cpu")


@pytest.mark.slow
def test_a_cpu_export_has_no_binary_and_keeps_the_users_settings(bundle, tmp_path):
    def tune(config):
        config["search"]["temperature"] = 0.3
        config["model"]["decoder"]["pipeline"][0]["part0_decode"]["run_options"] = {"qnn.htp_perf_mode": "burst"}

    edit_json(bundle / "genai_config.json", tune)
    done = cli("export", bundle, "-o", tmp_path / "cpu", "--for", "cpu")
    assert "onnxruntime-genai on the CPU" in done.stdout
    text = (tmp_path / "cpu" / "genai_config.json").read_text()
    assert '"qnn"' not in text
    assert "disable_cpu_ep_fallback" not in text
    assert json.loads(text)["search"]["temperature"] == 0.3
    assert stages(tmp_path / "cpu")["part0_decode"]["run_options"] == {"qnn.htp_perf_mode": "burst"}
    assert not list((tmp_path / "cpu").rglob("*.bin"))
    assert list(inlay.Session(tmp_path / "cpu", on="cpu").generate("a", max_tokens=3))


def test_an_export_never_lands_in_its_bundle_or_on_other_files(model, bundle):
    for output, message in ((bundle, "own folder"), (bundle / "app", "own folder"), (model, "not part of a bundle")):
        with pytest.raises(inlay.InputError, match=message):
            export(bundle, output, "device")
