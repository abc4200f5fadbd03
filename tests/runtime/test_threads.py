"""A session under threads and asyncio, and how it generates."""

import asyncio
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inlay
from inlay.backends.cpu.onnx_session import OnnxSession
from inlay.backends.qnn import machine, provider
from inlay.tasklib.generation.sampling import Sampling, until_stop
from tests.support.commands import cli, cli_json
from tests.support.folders import edit_json
from tests.support.vendors import needs_emulator


@pytest.fixture
def session(built):
    with inlay.Session(built.output, on="cpu", idle_power="power_saver") as opened:
        yield opened


def tokens(generation):
    list(generation)
    return generation.tokens


def test_close_waits_for_a_run_and_frees_the_graphs_at_once(network, monkeypatch):
    (bundle, samples), inside, may_go_on, run = network, threading.Event(), threading.Event(), OnnxSession.run
    session = inlay.Session(bundle, on="cpu")
    graph = weakref.ref(session._graphs[0]._session)
    monkeypatch.setattr(OnnxSession, "run", lambda *arguments: inside.set() or (may_go_on.wait(10) and run(*arguments)))
    with ThreadPoolExecutor(3) as pool:
        running = pool.submit(session.run, samples[0], power="burst")
        assert inside.wait(10)
        assert session.power.wishes == ("burst",)
        closers = [pool.submit(session.close) for _ in range(2)]
        with pytest.raises(TimeoutError):
            closers[0].result(0.2)
        assert graph() is not None
        may_go_on.set()
    assert running.result()
    assert (graph(), session.power.mode) == (None, "balanced")
    with pytest.raises(inlay.InputError, match="closed"):
        session.run(samples[0])


def test_a_failed_run_drops_its_request(network, monkeypatch):
    with inlay.Session(network[0]) as session:
        monkeypatch.setattr(OnnxSession, "run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            session.run(network[1][0], power="burst")
        assert (session.power.mode, session.power.wishes, session.power.changes) == ("balanced", (), 2)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"y": np.zeros((4, 64))}, r'"y".*takes "x0" float32\[4, 64\]'),
        ({"x0": np.zeros(64)}, r"\[64\].*takes"),
        ({"x0": np.full((4, 64), "a")}, "takes float32"),
        ({"x0": [[1.0], []]}, "not arrays by name"),
        (np.zeros((4, 64)), "not arrays by name"),
    ],
)
def test_wrong_inputs(network, inputs, message):
    with inlay.Session(network[0]) as session, pytest.raises(ValueError, match=message):
        session.run(inputs)


def test_asyncio(network, built):
    bundle, samples = network

    async def work():
        async with inlay.Session(bundle) as session, inlay.Session(built.output) as llm:
            outputs = await asyncio.gather(*map(session.run_async, samples))
            np.testing.assert_equal(outputs, list(map(session.run, samples)))
            assert "".join([piece async for piece in llm.generate("a", max_tokens=9)]) == "".join(
                llm.generate("a", max_tokens=9)
            )
            answer = llm.generate("a", power="burst")
            task = asyncio.create_task(anext(answer))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            answer.close()
            assert (answer.stop_reason, llm.power.wishes) == ("cancelled", ())

    asyncio.run(work())


@pytest.mark.parametrize("ending", ["read", "cancel", "drop", "close"])
def test_a_generation_holds_its_mode_until_it_ends(session, ending):
    answer = session.generate("hello", max_tokens=12, power="burst")
    assert session.power.mode == "power_saver"
    next(answer)
    assert session.power.mode == "burst"
    if ending == "read":
        while len(answer.tokens) < 12:
            next(answer)
    elif ending == "cancel":
        answer.cancel()
        assert (list(answer), answer.stop_reason) == ([], "cancelled")
    elif ending == "drop":
        del answer
    else:
        session.close()
        with pytest.raises(inlay.InputError, match="closed"):
            list(answer)
    assert (session.power.mode, session.power.wishes, session.power.changes) == ("power_saver", (), 2)


def test_threads_get_the_answers_that_each_gets_alone(session, built):
    def ask(opened, index):
        return tokens(
            opened.generate("a shared opening " + "xyz"[index % 3] * index, max_tokens=10, temperature=1, seed=index)
        )

    alone = [ask(inlay.Session(built.output), index) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, [session] * 24, list(range(8)) * 3)) == alone * 3
    again = session.generate("a shared opening x", max_tokens=1)
    assert (len(tokens(again)), again.cached_tokens) == (1, 16)


def test_conversations_keep_their_own_caches(session):
    first, second = session.conversation("s"), session.conversation()
    opening = first.generate("one", max_tokens=4)
    assert (len(tokens(opening)), opening.cached_tokens) == (4, 0)
    tokens(second.generate("something else", max_tokens=4))
    reply = first.generate("two", max_tokens=6)
    assert tokens(reply) == tokens(session.generate(first.messages[:-1], max_tokens=6))
    assert reply.cached_tokens >= len(opening.prompt_tokens)
    assert [message["content"] for message in first.messages] == ["s", "one", opening.text, "two", reply.text]

    unfinished = second.generate("go", max_tokens=9)
    piece = next(unfinished)
    second.generate("stop")
    assert (unfinished.stop_reason, second.messages[-1]["content"]) == ("cancelled", piece)


def test_sampling_follows_its_seed(session):
    greedy = tokens(session.generate("a", max_tokens=12))
    draws = [tokens(session.generate("a", max_tokens=12, temperature=2, seed=seed)) for seed in (1, 1, -2)]
    assert greedy != draws[0] == draws[1] != draws[2]
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"temperature": 0, "top_k": 5}):
        assert tokens(session.generate("a", max_tokens=12, **narrow)) == greedy
    for bad in (
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": 0.5},
        {"top_p": 2},
        {"seed": "1"},
        {"stop": [1]},
    ):
        with pytest.raises(ValueError, match=next(iter(bad))):
            session.generate("a", **bad)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_tokens_are_drawn_at_the_right_rates(options, expected):
    choose, logits = Sampling(seed=0, **options).chooser(), np.log(np.array([1, 4, 2, 3], np.float32))
    assert np.allclose(np.bincount([choose(logits) for _ in range(4000)], minlength=4) / 4000, expected, atol=0.025)


def test_stop_strings(session):
    assert list(until_stop(["a<", "b<e", "nd>c"], ["<end>", "c"], lambda: None)) == ["a", "<b"]
    assert list(until_stop(["a<", "e"], ["<end>"], pytest.fail)) == ["a", "<e"]
    whole = "".join(session.generate("a", max_tokens=20))
    stop = whole[-3:-1]
    answer = session.generate("a", max_tokens=20, stop=stop)
    assert ("".join(answer), answer.stop_reason) == (whole[: whole.index(stop)], "stop_string")


@needs_emulator
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["compiled"]["tools"].update(qnn="2.1.0"), r"QNN 2\.1\.0.*\n.*inlay compile"),
        (lambda m: m["target"].update(soc_model=57), r"another chip.*\n.*inlay compile"),
    ],
)
def test_a_binary_for_something_else_is_refused(network, change, message, tmp_path):
    edit_json(shutil.copytree(network[0], tmp_path / "bundle") / "inlay.json", change)
    with pytest.raises(inlay.InputError, match=message):
        inlay.Session(tmp_path / "bundle", on="emulator")


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("Snapdragon(R) X Elite - X1E80100 - Qualcomm(R) Oryon(TM) CPU", "snapdragon-x-elite"),
        ("Snapdragon (TM) 8cx Gen 3 @ 3.0 GHz", "snapdragon-8cx-gen-3"),
        ("Snapdragon(R) X 12-core X1E80100 @ 3.40 GHz", "snapdragon-x-elite"),
        ("Snapdragon(R) X Plus - X1P64100 - Qualcomm(R) Oryon(TM) CPU", "snapdragon-x-elite"),
        ("Snapdragon(R) X Plus - X1P-42-100 - Qualcomm(R) Oryon(TM) CPU", "snapdragon-x-plus-8-core"),
        ("QCS9075", "qcs9075"),
        ("SM8650", "snapdragon-8-gen-3"),
        ("Snapdragon 8 Elite Gen 5", "snapdragon-8-elite-gen-5"),
        ("", None),
    ],
)
def test_the_machines_chip_is_told_by_its_name(name, chip, monkeypatch):
    monkeypatch.setattr(machine, "processor_name", lambda: name)
    assert getattr(machine.this_chip(), "name", None) == chip


def test_a_device_refuses_another_chips_binary(network, monkeypatch):
    monkeypatch.setattr(provider, "has_hardware", lambda _backend: True)
    monkeypatch.setattr(machine, "processor_name", lambda: "SM8650")
    with pytest.raises(inlay.InputError, match=r"for snapdragon-x-elite.*\n.*--target snapdragon-8-gen-3"):
        inlay.Session(network[0])


def test_run_with_no_prompt_is_a_chat(built, session):
    lines = "\ufeffone\r\n\ntwo\n" + "x" * 99 + "\n/reset\none\n/exit\nunread\n"
    done = cli("run", built.output, "--max-tokens", 3, input=lines.encode())
    chat = session.conversation()
    first, second = ("".join(chat.generate(text, max_tokens=3)) for text in ("one", "two"))
    assert (done.returncode, done.stdout) == (2, f"{first}\n{second}\n{first}\n")
    assert "1 of the lines got no answer" in done.stderr
    assert "the bundle's context holds 64" in done.stderr
    assert cli("run", built.output, "--prompt", "a", "--power", "brust").returncode == 2


def test_bench_measures_each_mode(built, network):
    report = cli_json("bench", built.output, "--on", "cpu", "--power", "burst", "--power", "power_saver", "--runs", 1)
    assert (report["ran_on"], [timing["power"] for timing in report["timings"]]) == ("cpu", ["burst", "power_saver"])
    timing = report["timings"][0]
    assert min(timing["first_token_ms"], timing["tokens_per_second"], timing["latency_ms"]["p50"]) > 0
    assert "say nothing about a device" in cli("bench", network[0], "--on", "cpu").stdout


@pytest.mark.compiler
def test_doctor_tries_what_it_reports():
    report = cli_json("doctor")
    can = {ability["name"]: ability["available"] for ability in report["abilities"]}
    assert (can["compile for Hexagon"], can["emulate Hexagon"]) == (True, provider.has_emulator())
    assert (can["run on a Hexagon NPU"], report["packages"]["inlay"]) == (
        provider.has_hardware("npu"),
        inlay.__version__,
    )
    assert report["packages"]["transformers"].startswith("5.")
