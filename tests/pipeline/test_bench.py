"""Where the estimated cycles go, and bundles side by side."""

import pytest

import inlay
from inlay.backends.qnn.timeline import Kernel, shared_cycles
from tests.support import networks, tflite_files
from tests.support.commands import cli, cli_json
from tests.support.vendors import needs_micro


def test_a_moment_is_shared_among_the_layers_that_run_in_it():
    kernels = [
        Kernel("", node, "", start, cycles)
        for node, start, cycles in (("a", 0, 100), ("a", 0, 100), ("b", 60, 60), ("b", 130, 10))
    ]
    cycles = shared_cycles(kernels, {"a": ("a", "Conv"), "b": ("b", "Add")})
    assert (cycles["a", "Conv"], cycles["b", "Add"], cycles.total()) == (80, 50, 140)


@needs_micro
@pytest.mark.slow
def test_velas_layers_have_the_users_names(tmp_path):
    model = tflite_files.saved(tflite_files.classifier, tmp_path, "classifier")
    bundle = networks.build(model, target="ethos-u55-128", precision=None).output
    report = cli_json("bench", bundle, "--layers")
    assert {each["name"] for each in report["layers"]} <= {
        node.name for node in inlay.check(model, target="ethos-u55-128").nodes
    }
    assert sum(each["cycles"] for each in report["layers"]) == pytest.approx(report["estimate"]["cycles"], rel=0.05)
    assert "CONV_2D" in cli("bench", bundle, "--layers").stdout


@pytest.mark.slow
def test_bundles_side_by_side(network, built, tmp_path):
    model = networks.saved(networks.perceptron, tmp_path)
    other = networks.build(model, target="SM8650", precision="w8a8").output
    wide, narrow, llm = cli_json("bench", network[0], other, built.output)["bundles"]
    assert (narrow["precision"], narrow["metric"], narrow["stand_in"]) == ("w8a8", "SQNR in dB", "qcs9100")
    assert narrow["value"] < wide["value"]
    assert wide["cycles"] == cli_json("bench", network[0])["estimate"]["cycles"]
    assert (llm["task"], llm["device_bytes"]) == ("text-generation", built.bytes.device)
    assert "nearest chip that has one, qcs9100" in cli("bench", network[0], other).stdout
    assert "--layers takes one bundle" in cli("bench", network[0], other, "--layers").stderr
