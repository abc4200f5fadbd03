"""The cache in the NPU's shared memory, with the real provider and a stub of the driver's library.

The emulator stands in for the device. It cannot map shared memory, so every case ends with the cache being copied.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import inlay
from tests.support.language_models import CONTEXT, build
from tests.support.stored_bundles import STORED
from tests.support.vendors import needs_emulator

PROGRAM = """
import dataclasses, gc, json, sys, warnings
import inlay
from inlay.backends.qnn import provider
from inlay.tasks.speech.hum import hum_in_syllables

provider.has_hardware = lambda processor: True
with warnings.catch_warnings(record=True) as caught, inlay.Session(sys.argv[1], on=sys.argv[2]) as session:
    warnings.simplefilter("always")
    at_first = session.cache.shared
    if "speech" in sys.argv[1]:
        answer = session.predict(hum_in_syllables(16000))["text"]
    else:
        chat = session.conversation()
        answer = "".join(chat.generate("a", max_tokens=4))
said = [str(warning.message) for warning in caught]
print("closed", file=sys.stderr)
chat = None  # Its cache has outlived the session.
gc.collect()
print("dropped", file=sys.stderr)
print("result", json.dumps({"answer": answer, "at_first": at_first, "said": said, **dataclasses.asdict(session.cache)}))
"""


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("the stub of the driver's library needs gcc")
    folder = tmp_path_factory.mktemp("stub")
    source = Path(__file__).with_name("rpcmem_stub.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libcdsprpc.so", source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture(scope="module")
def one_graph(model, tmp_path_factory):
    """The emulator cannot load a binary with shared weights."""
    return build(model, tmp_path_factory.mktemp("one_graph") / "bundle", prefill_length=1).output


@pytest.fixture(scope="module")
def expected(one_graph):
    return answered(one_graph, "emulator")[0]["answer"]


def answered(bundle, on, **variables):
    environment = {**os.environ, **variables, "INLAY_PROVIDER_LOG": "1"}
    done = subprocess.run([sys.executable, "-c", PROGRAM, bundle, on], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(re.search("result (.*)", done.stdout)[1]), done.stderr


def assert_says_why_it_copies(result, cause):
    assert not result["shared"]
    assert cause in result["reason"]
    (warning,) = result["said"]
    assert warning.startswith("The cache is copied to the NPU at every step")
    assert warning.endswith(result["reason"])


@needs_emulator
@pytest.mark.slow
def test_every_state_lies_in_the_drivers_memory_and_qnn_is_asked_to_map_that(one_graph, stub, expected):
    result, log = answered(one_graph, "device", **stub)
    states = json.loads(Path(one_graph, "inlay.json").read_text())["task"]["states"]
    _, heads, _, head_size = states[0]["shape"]
    given = dict(re.findall(r"rpcmem: gave (\w+) of (\d+) bytes", log))
    assert list(given.values()) == [str(heads * CONTEXT * head_size)] * len(states)
    assert re.search(r"Registering QNN mem handle .* \(address: (\w+), offset: 0, fd: 100\d\)", log)[1] in given
    after_closing = log.partition("\nclosed\n")[2].partition("dropped\n")[0]
    assert set(re.findall(r"rpcmem: freed (\w+)", after_closing)) == set(given)

    assert result["at_first"]
    assert_says_why_it_copies(result, "memRegister() failed")
    assert result["answer"] == expected


@needs_emulator
@pytest.mark.slow
def test_when_shared_memory_runs_out_the_session_says_so(one_graph, stub, expected):
    result, _ = answered(one_graph, "device", **stub, RPCMEM_STUB_BLOCKS="1")
    assert_says_why_it_copies(result, "the provider gave no shared memory")
    assert result["answer"] == expected


@needs_emulator
@pytest.mark.slow
def test_without_the_drivers_library_the_session_says_so(one_graph, expected):
    result, _ = answered(one_graph, "device")
    assert not result["at_first"]
    assert_says_why_it_copies(result, "the provider has no allocator of shared memory")
    assert result["answer"] == expected


@needs_emulator
@pytest.mark.slow
def test_whispers_states_lie_there_too(stub):
    result, log = answered(STORED / "format-2/tasks/speech", "device", **stub)
    assert "Registering QNN mem handle" in log
    assert_says_why_it_copies(result, "memRegister() failed")


def test_off_the_npu_the_cache_is_not_shared():
    with inlay.Session(STORED / "format-2/tasks/gpt2", on="cpu") as session:
        assert not session.cache.shared
        assert "NPU" in session.cache.reason
