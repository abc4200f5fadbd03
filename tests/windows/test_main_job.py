"""The commands, from `check` to `export`, as a user gives them, in a folder with a space and Chinese in its name."""

import contextlib
import json
import os
import subprocess

import numpy as np
import pytest

import inlay
from inlay.pipeline.bench import bench
from inlay.pipeline.export import export
from inlay.report.summaries import summary
from tests.support import networks, text_models, tiny
from tests.support.clients import post
from tests.support.commands import INLAY, cli, cli_json
from tests.support.language_models import CONTEXT, PREFILL

pytestmark = pytest.mark.compiler
TARGET = ("--target", "snapdragon-x-elite")
QUESTION = "你好"


@pytest.fixture(scope="module")
def cnn(home):
    (home / "我的 模型").mkdir()
    return networks.saved(networks.small_cnn, home / "我的 模型", "分类器")


@pytest.fixture(scope="module")
def cnn_build(cnn):
    return cli_json("build", cnn, *TARGET, "--calibration", cnn.with_suffix(".npz"), "-o", cnn.with_name("网络 包"))


@pytest.fixture(scope="module")
def llama_build(home):
    model = tiny.write_model(home / "语言 模型")
    lengths = ("--context-length", CONTEXT, "--prefill-length", PREFILL, "--draft-length", 0)
    return cli_json("build", model, *TARGET, *lengths, "-o", home / "聊天 包")


@pytest.fixture(scope="module")
def answer(llama_build):
    with inlay.Session(llama_build["output"]) as session:
        return "".join(session.generate(QUESTION, max_tokens=8, temperature=0))


def test_check_asks_the_compiler_and_prints_any_script_into_a_pipe(cnn):
    done = cli("check", cnn, *TARGET, "--ask-compiler", "--html", cnn.with_name("报告.html"))
    assert done.returncode == 0, done.stderr
    assert "分类器" in done.stdout
    assert "分类器" in cnn.with_name("报告.html").read_text(encoding="utf-8")


def test_a_network_is_built_and_verified_on_the_emulator(cnn, cnn_build):
    assert (cnn_build["verdict"], cnn_build["compiled"]) == ("good", True)
    assert "emulator" in cnn_build["verdict_reason"]
    verified = cli_json("verify", cnn_build["output"], "--input", cnn.with_suffix(".npz"), "--on", "emulator")
    assert (verified["verdict"], verified["ran_on"]) == ("good", "emulator")


def test_the_compiler_counts_bytes_but_no_cycles_and_no_speed_is_made_up(cnn_build):
    assert cnn_build["on_chip"] is None
    result = bench(cnn_build["output"])
    (estimate,) = result.details.graphs.values()
    assert (estimate.cycles, estimate.ms, result.on_chip) == (None, None, None)
    assert estimate.bytes_read > 0
    assert "no cycles" in summary(result)


def test_a_networks_export_runs_from_its_binary(cnn, cnn_build):
    exported, results = cnn.with_name("应用 程序"), cnn.with_name("结果.npz")
    cli_json("export", cnn_build["output"], "-o", exported, "--for", "device")
    cli_json("run", exported, "--input", cnn.with_suffix(".npz"), "--on", "emulator", "-o", results)
    with inlay.Session(cnn_build["output"], on="cpu") as session, np.load(results) as emulated:
        for name, expected in session.run(networks.first_sample(cnn)).items():
            np.testing.assert_allclose(emulated[name][0], expected, atol=0.05 * abs(expected).max())


def test_an_embedder_is_exported_with_its_task(home):
    model = text_models.write_modules(text_models.write_model(home / "文本 模型"))
    built = inlay.build(model, target="snapdragon-x-elite", output=home / "文本 包")
    assert built.verdict == "good"
    exported = export(built.output, home / "文本 应用", "device")
    assert "task.onnx" in exported.files
    assert exported.warnings == ()


def test_a_network_becomes_firmware(cnn):
    bundle, kit = cnn.with_name("单片机 包"), cnn.with_name("固件")
    options = ("--target", "ethos-u85-256", "--precision", "w8a8", "--calibration", cnn.with_suffix(".npz"))
    built = cli_json("build", cnn, *options, "-o", bundle)
    assert (built["verdict"], built["compiled"]) == ("good", True)
    cli_json("export", bundle, "-o", kit, "--for", "device")
    assert len(list(kit.glob("*_test.cc"))) == 1


def test_a_language_model_is_built_and_verified_on_the_emulator(llama_build):
    assert (llama_build["verdict"], llama_build["compiled"]) == ("good", True)
    verified = cli_json("verify", llama_build["output"], "--on", "emulator", "--tokens", CONTEXT)
    assert (verified["verdict"], verified["ran_on"]) == ("good", "emulator")


def test_a_chat_is_read_and_written_as_utf_8(llama_build, answer):
    assert not answer.isascii()
    done = cli("run", llama_build["output"], "--max-tokens", 8, "--temperature", 0, input=f"{QUESTION}\r\n".encode())
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"{answer}\n".replace("\n", os.linesep)


def test_the_server_gives_the_same_answer(llama_build, answer):
    command = [*INLAY, "serve", llama_build["output"], "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        port = int(server.stdout.readline().rpartition(":")[2].removesuffix("/v1\n"))
        messages = [{"role": "user", "content": QUESTION}]
        status, reply = post(port, {"model": "聊天 包", "messages": messages, "max_tokens": 8, "temperature": 0})
    assert (status, reply["choices"][0]["message"]["content"]) == (200, answer)


def test_a_language_model_is_exported_over_its_earlier_export(llama_build, home):
    for purpose in ("cpu", "device"):
        exported = cli_json("export", llama_build["output"], "-o", home / "聊天 应用", "--for", purpose)
    assert "genai_config.json" in exported["files"]
    assert json.loads((home / "聊天 应用/inlay.json").read_bytes())["compiled"]


def test_the_commands_have_left_no_lock_and_no_temporary_file(cnn_build, llama_build, home):
    assert [*home.rglob(".*.inlay-*"), *(home / "临时").glob("inlay-*")] == []
