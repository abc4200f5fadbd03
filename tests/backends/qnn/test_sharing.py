"""Which graphs share a binary, and the provider's real code for sharing one between sessions."""

import json
import subprocess
import sys

import onnx
import pytest

import inlay
from tests.support import networks, shared_binaries
from tests.support.commands import cli, cli_json
from tests.support.places import ROOT
from tests.support.provider_log import provider_log
from tests.support.vendors import needs_emulator

pytestmark = needs_emulator


@pytest.fixture(scope="module")
def two_bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    return [shared_binaries.make_bundle(folder / str(seed), seed) for seed in range(2)]


def graph_names(bundle):
    return {node.name for path in bundle.glob("npu_*.onnx") for node in onnx.load(path).graph.node}


def binaries(bundle):
    components = json.loads((bundle / "inlay.json").read_text())["components"]
    return {name: [stage["binary"] for stage in each["stages"] if stage["binary"]] for name, each in components.items()}


@pytest.mark.slow
def test_two_bundles_give_their_own_results_however_they_are_opened_and_closed(two_bundles):
    assert graph_names(two_bundles[0]) == graph_names(two_bundles[1])
    command = [sys.executable, "-m", shared_binaries.__name__, *two_bundles]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    assert subprocess.run([*command, "--unguarded"], cwd=ROOT, capture_output=True).returncode != 0


POWER = """
def run(number, **power):
    session.run({f"x{number}": numpy.zeros((4, 16))}, **power)
with inlay.Session(sys.argv[1], on="emulator", rpc_latency=200) as session:
    for number in range(3):
        mark(f"graph{number}"); run(number, power="burst")
    with session._governor.holding(None, 10):
        mark(f"own_{session.power.rpc_latency_applied}"); run(1)
    mark(f"sessions_{session.power.rpc_latency_applied}")
"""


@pytest.mark.slow
def test_power_reaches_each_graph_through_the_one_that_loaded_the_binary(two_bundles):
    assert provider_log(POWER, two_bundles[0]) == (
        "Create 200 balanced graph0 burst balanced graph1 burst balanced graph2 burst balanced "
        "own_False sessions_True Destroy"
    )


@pytest.mark.slow
def test_bench_reads_the_memory_from_a_binary_that_the_manifest_is_silent_on(two_bundles):
    memory = cli_json("bench", two_bundles[0])["memory"]
    assert memory["inputs_and_outputs"] >= 3 * 2 * 4 * 16 * 2
    assert memory["total"] == memory["weights"] + memory["inputs_and_outputs"] + memory["spill"]


@pytest.mark.compiler
def test_new_bundles_have_graph_names_of_their_own(tmp_path):
    names = []
    for number, seed in enumerate((0, 1, 0)):
        model = networks.saved(networks.perceptron, tmp_path, seed=seed)
        networks.build(model, output=tmp_path / str(number))
        names.append(graph_names(tmp_path / str(number)))
    assert names[0] == names[2] != names[1]


@pytest.mark.slow
def test_only_graphs_with_weights_in_common_share_a_binary(tmp_path):
    models = [
        networks.saved(lambda s: networks.perceptron(s, rows=4), tmp_path, "few"),
        networks.saved(networks.with_cpu_middle, tmp_path, "staged"),
        networks.saved(lambda s: networks.perceptron(s, rows=8), tmp_path, "many"),
    ]
    at_another_shape = onnx.load(models[2])
    del at_another_shape.graph.initializer[:]
    at_another_shape.graph.initializer.extend(onnx.load(models[0]).graph.initializer)
    onnx.save(at_another_shape, models[2])
    inlay.build(models, target="x-elite", precision="fp16", output=tmp_path / "new")
    assert binaries(tmp_path / "new") == {
        "few": ["npu_qnn.bin"],
        "staged": ["npu_staged.0_qnn.bin", "npu_staged.2_qnn.bin"],
        "many": ["npu_qnn.bin"],
    }
    assert cli("compile", tmp_path / "new", "--target", "snapdragon-8-gen-1").returncode == 0
    assert binaries(tmp_path / "new")["many"] == ["npu_many_qnn.bin"]  # v69 cannot share
    assert "the bundle's context binaries" in inlay.verify(tmp_path / "new", on="emulator").ran
