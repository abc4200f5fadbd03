"""The commands as a user runs them, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import inlay
from inlay.cli.commands import make_app
from inlay.report.terminal import duration, size, time_taken
from tests.support import tiny
from tests.support.commands import cli, cli_json
from tests.support.language_models import build
from tests.support.vendors import needs_emulator

SMALL = ("--context-length", 64, "--prefill-length", 8)


@pytest.mark.slow
def test_targets(tmp_path):
    assert "snapdragon-8-gen-3" in cli("targets").stdout
    assert len(cli_json("targets")["targets"]) == 40
    (tmp_path / "chip.toml").write_text(cli("targets", "SM8650", "--toml").stdout)
    assert cli_json("targets", tmp_path / "chip.toml")["targets"][0]["htp_arch"] == 75


@pytest.mark.compiler
@pytest.mark.usefixtures("empty_cache")
def test_build_prints_a_summary_and_keeps_vendor_noise_in_the_log(model, tmp_path):
    done = cli("build", model, "--target", "SC8380XP", "-o", "my [red] bundle", *SMALL, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    summary = dict(line.split("  ", 1) for line in done.stdout.splitlines())
    assert "on the NPU, 0 fell back" in summary["placement"]
    assert "kB saved" in summary["sharing"]
    assert "my [red] bundle" in summary["next"]
    assert "compile ..." in done.stderr
    assert "onnxruntime" not in done.stderr
    assert "onnxruntime" in Path(summary["log"].strip()).read_text()


@pytest.mark.slow
def test_build_json(model, tmp_path):
    report = cli_json("build", model, "--target", "SC8380XP", "-o", tmp_path / "bundle", *SMALL)
    assert report["placement"]["npu_nodes"] > 100
    assert report["placement"]["cpu_nodes"] == 0
    assert report["bytes"]["device"] > report["bytes"]["binaries"] == (tmp_path / "bundle/part0_qnn.bin").stat().st_size


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=needs_emulator)])
def test_verify_json_and_its_threshold(bundle, on):
    report = cli_json("verify", bundle, "--tokens", 30, "--on", on, "--max-kl", 1e-9, status=1)
    assert (report["ran_on"], report["tokens"], report["passed"]) == (on, 30, False)
    assert 0 < report["kl"] < 0.01
    assert 0.8 <= report["top1"] <= 1
    assert report["perplexity"] == pytest.approx(report["reference_perplexity"], rel=0.05)


@pytest.mark.slow
def test_verify_summary(bundle):
    done = cli("verify", bundle, "--tokens", 30, "--on", "cpu", "--max-kl", 0.1)
    assert done.returncode == 0
    assert "reference CPU" in done.stdout
    assert "0.1 is met" in done.stdout


@needs_emulator
def test_run_puts_only_the_answer_on_stdout_and_says_where_it_ran(bundle):
    arguments = ("run", bundle, "--prompt", "hi", "--max-tokens", 5)
    emulated = cli(*arguments, "--on", "emulator")
    assert "emulator is slow" in emulated.stderr
    assert emulated.stdout == "".join(inlay.Session(bundle, on="emulator").generate("hi", max_tokens=5)) + "\n"
    assert "reference CPU" in cli(*arguments).stderr
    report = cli_json(*arguments)
    assert (report["ran_on"], len(report["tokens"]), report["stop_reason"]) == ("cpu", 5, "max_tokens")


@pytest.mark.parametrize(("target", "stand_in"), [("SC8380XP", "qcs9100"), ("SM8850", "sa8797")])
@pytest.mark.slow
def test_bench_names_the_chip_that_stood_in(target, stand_in, tmp_path):
    # In a smaller model each operator's fixed cost outweighs its work, and a window can cost less than a token.
    model = tiny.write_model(tmp_path / "model", tiny.config(hidden_size=384, intermediate_size=1024))
    build(model, tmp_path / "bundle", target=target, prefill_length=32)
    report = cli_json("bench", tmp_path / "bundle")
    estimate = report["estimate"]
    assert (report["ran_on"], estimate["stand_in"]) == ("not run", stand_in)
    assert 1e4 < estimate["decode_cycles"] < estimate["prefill_cycles"] < 1e6
    assert 0 < estimate["decode_ms"] < estimate["prefill_ms"] < 1
    assert estimate["decode_bytes_read"] > (tmp_path / "bundle/portable/weights.data").stat().st_size


@pytest.mark.slow
def test_bench_says_when_a_chip_of_another_architecture_stands_in(model, tmp_path):
    build(model, tmp_path / "bundle", target="SM8650")
    report = cli_json("bench", tmp_path / "bundle")
    assert "no cost model for snapdragon-8-gen-3 (Hexagon v75)" in report["note"]
    assert report["estimate"]["stand_in"] == "qcs9100"
    assert report["estimate"]["decode_cycles"] > 1e4
    assert report["estimate"]["decode_bytes_read"] > 0


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("build", "{model}", "--target", "sm8560", "-o", "out"), "nearest are"),
        (("build", "./nowhere", "--target", "SM8650", "-o", "out"), "neither a folder nor a hub name"),
        (("run", "{bundle}", "--on", "emulator", "--prompt", "x" * 100), "context holds 64"),
        (("verify", "{bundle}", "--text", "missing.txt"), "missing.txt"),
        (("bench", "{model}"), "not a bundle"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(arguments, message, model, bundle, tmp_path):
    done = cli(*(argument.format(model=model, bundle=bundle) for argument in arguments), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    error, next_step = done.stderr.splitlines()
    assert error.startswith("error: ")
    assert message in error
    assert next_step.startswith("next:  ")


def test_an_error_under_json_is_a_document_too():
    assert "nearest" in cli_json("targets", "nothing", status=2)["error"]


def test_help_loads_nothing_heavy():
    program = "import sys, inlay.cli.commands as cli; cli.make_app(with_task_options=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "onnxruntime", "pydantic"} & set(loaded.split())
    assert cli("--version").stdout == f"inlay {inlay.__version__}\n"


def test_each_command_has_a_whole_summary_and_an_example_with_its_own_options():
    listed = cli("--help").stdout
    for name, command in typer.main.get_command(make_app(with_task_options=True)).commands.items():
        assert command.help.partition("\n")[0] in listed
        examples = [line.split() for line in command.epilog.splitlines()[2:]]
        assert {tuple(words[:2]) for words in examples} == {("inlay", name)}
        options = {option for each in command.params for option in each.opts}
        assert {word for words in examples for word in words if word[0] == "-"} <= options


def test_no_figure_is_printed_as_zero():
    assert [size(count) for count in (12, 40_000, 2_500_000)] == ["12 bytes", "40.0 kB", "2.5 MB"]
    assert [duration(ms) for ms in (0.0042, 3.0)] == ["0.0042 ms", "3.00 ms"]
    assert time_taken({"read": 0.5, "compile": 7.2, "total": 7.7}) == "8 s (compile 7 s)"
    assert time_taken({"read": 0.2, "total": 0.3}) == "under a second"
