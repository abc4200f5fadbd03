"""TensorFlow Lite Micro, which runs on the boards, as the judge of the files and of their sizes."""

import re
from dataclasses import replace

import numpy as np
import pytest

import inlay
from inlay.backends.micro import tflm_check
from inlay.backends.micro.tflm_runs import TflmJob, run_on_tflm
from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
from inlay.backends.tflite_runtimes.session import RunError
from inlay.pipeline.compile import compile_bundle
from inlay.tflite import tflm_kernels
from inlay.tflite.arena import estimated_arena
from inlay.tflite.flatbuffer import load, to_bytes
from inlay.tflite.for_tflm import for_tflm
from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.schema import names_in
from tests.support import networks, operator_instances, untouched_files
from tests.support.commands import cli_json
from tests.support.cortex_m55 import RESOLVER_HEADER, needs_source
from tests.support.differential import describe
from tests.support.instances import instance
from tests.support.micro_differential import TflmTrials, one_by_one, written
from tests.support.tflite_files import DRAFTS, classifier, quotient, saved
from tests.support.vendors import MOST_STEPS, needs_micro, needs_tflm

pytestmark = [needs_micro, needs_tflm]
U55 = "ethos-u55-128"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "precision", "count"),
    [
        ("imxrt700", "w8a8", 1),
        pytest.param("ethos-u65-256", "w8a8", 4, marks=pytest.mark.slow),
        pytest.param(U55, "w8a16", 4, marks=pytest.mark.slow),
    ],
)
def test_drawn_operators_run_as_on_litert_and_the_table_of_kernels_is_right(target, precision, count, tmp_path):
    trials, as_they_are, with_wide_root = TflmTrials(), {}, set()
    for kind, seed in operator_instances.draws(50, count):
        model, samples = instance(kind, seed)
        if drawn := written(model, samples, inlay.Target.load(target), tmp_path, precision=precision):
            try:
                trials.add(describe(model), drawn.path, samples, drawn.layout.channels_last)
            except RunError:  # A divisor has rounded to 0, for which a build is refused.
                assert kind == "LpNormalization"
                continue
            file = load(drawn.path)
            if precision == "w8a16" and "RSQRT" in (each.code for each in file.operators):
                with_wide_root.add(describe(model))
            if lacking := next(filter(None, map(tflm_kernels.what_is_lacking, file.operators)), None):
                as_they_are[lacking] = TflmJob.of(file, [[np.ones(each.shape, each.dtype) for each in file.inputs]])
    steps = trials.steps()
    assert len(steps) > 80 * count
    assert [found for found in steps.values() if isinstance(found, str)] == []
    # For int16 its RSQRT is another approximation than LiteRT's table. An Ethos-U runs that operator itself.
    far = {label: found for label, found in steps.items() if found > MOST_STEPS}
    assert {label: found for label, found in far.items() if label not in with_wide_root or found > 64} == {}
    assert len(as_they_are) >= 3
    results = zip(as_they_are, run_on_tflm(list(as_they_are.values())), strict=True)
    assert [lacking for lacking, result in results if result.outputs] == []


def test_the_table_has_just_the_operators_that_the_library_resolves():
    codes = sorted({*names_in("BuiltinOperator").values()} - {"CUSTOM"})
    x, y = (Tensor(name, "float32", (1,)) for name in "xy")
    # The second is never found, so the first is looked up and nothing is prepared.
    operators = [Operator(code, [x], [y]) for code in codes]
    handle = operators[codes.index("VAR_HANDLE")]
    handle.options_name, handle.options = "VarHandleOptions", {"sharedName": b"name"}
    operators += [Operator(code, [x], [y], is_custom=True) for code in tflm_kernels.CUSTOM_METHODS]
    files = [Flatbuffer([x], [y], [each, Operator("MATRIX_DIAG", [x], [y])]) for each in operators]
    results = run_on_tflm([TflmJob.of(file, ()) for file in files])
    found = {each.code for each, result in zip(operators, results, strict=True) if "MATRIX_DIAG" in result.complaint}
    assert found - {"MATRIX_DIAG"} == {*tflm_kernels.QUANTIZED_TYPES, *tflm_kernels.CUSTOM_METHODS}


@needs_source
def test_each_resolver_method_is_in_the_librarys_header_and_registers_that_operator():
    bodies = dict(re.findall(r"TfLiteStatus (Add\w+)\((.*?)\n  }", RESOLVER_HEADER.read_text(), re.DOTALL))
    for code in tflm_kernels.QUANTIZED_TYPES:
        assert re.search(rf"BuiltinOperator_{code}\b", bodies[tflm_kernels.resolver_method(code, is_custom=False)])
    for code, method in tflm_kernels.CUSTOM_METHODS.items():
        assert f'"{code}"' in bodies[method]
    assert "AddEthosU" in bodies


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["EXP", "LOG", "gelu", "RELU_0_TO_1", "RELU_N1_TO_1", "tiled", "many", "many tiles"])
def test_what_it_lacks_is_rewritten_and_keeps_its_values(name, tmp_path):
    makers = DRAFTS | {
        "RELU_N1_TO_1": lambda d: d.op("RELU_N1_TO_1", d.op("ABS", d.image())),
        "many": lambda d: d.op("CONCATENATION", *[d.input(1, 2), d.input(1, 3)] * 56, kind="Concatenation", axis=1),
        "many tiles": lambda d: d.op("TILE", d.input(2, 3), [1, 23]),
    }
    model = saved(makers[name], tmp_path)
    inlay.build(model, target=U55, precision="w8a8", calibration=tmp_path / "model.npz", output=tmp_path / "bundle")
    for_npu = load(tmp_path / "bundle/portable/model.tflite")
    for_cpu = for_tflm(for_npu)
    assert [any(map(tflm_kernels.what_is_lacking, each.operators)) for each in (for_npu, for_cpu)] == [True, False]
    session = LiteRtSession(name, to_bytes(for_npu))
    feeds = [session.stored_inputs(sample) for sample in one_by_one(dict(np.load(tmp_path / "model.npz")))]
    (result,) = run_on_tflm([TflmJob.of(for_cpu, feeds)])
    np.testing.assert_allclose(np.int32(result.outputs), np.int32(list(map(session.run_stored, feeds))), atol=1)


@pytest.mark.slow
def test_what_vela_leaves_against_the_rules_is_rewritten_too(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "inlay.backends.ethos_u.toolchain.VelaToolchain._ask_compiler", lambda _, file: {"model/exp_1:0"}
    )
    built = networks.build(saved(DRAFTS["EXP"], tmp_path), target=U55, precision=None)
    assert [each.code for each in load(tmp_path / "bundle/portable/model.tflite").operators][-1] == "GATHER"
    assert (built.verdict, [each.op for each in built.placement.fallbacks]) == ("good", ["EXP"])


@pytest.mark.slow
def test_a_kernel_that_computes_otherwise_is_in_the_verdict(monkeypatch, tmp_path):
    model = saved(quotient, tmp_path)
    assert networks.build(model, target=U55, precision=None).verdict_reason.endswith("whole file, as LiteRT does.")

    def reversed_outputs(jobs):
        return [replace(each, outputs=each.outputs[::-1]) for each in run_on_tflm(jobs)]

    monkeypatch.setattr(tflm_check, "run_on_tflm", reversed_outputs)
    built = networks.build(model, target=U55, precision=None)
    assert (built.verdict, "the operators on the CPU are up to" in built.verdict_reason) == ("doubtful", True)
    monkeypatch.undo()
    built = networks.build(model, target=U55, precision=None)
    monkeypatch.setattr(tflm_check, "MOST_STEPS", -1)
    assert compile_bundle(built.output).verdict == "doubtful"


def gru(s):
    return s.op("GRU", s.input([12, 1, 8]), s.weight(1, 48, 8), s.weight(1, 48, 16), s.weight(1, 96), hidden_size=16)


@pytest.mark.slow
def test_flash_is_the_size_of_the_linked_file_in_check_too(tmp_path):
    model = networks.saved(gru, tmp_path)
    built = networks.build(model, target=U55, precision="w8a8")
    size = (tmp_path / "bundle/npu_model.tflite").stat().st_size
    assert built.estimate.flash_bytes == size
    # Gates whose ranges are clipped alike share one table, which only samples can show.
    assert 0.95 * size <= inlay.check(model, target=U55).after_build.estimate.flash_bytes <= 1.07 * size
    small = inlay.Target.load(U55).model_copy(update={"flash_kb": size // 1024 - 4})
    assert "too large" in inlay.check(model, target=small).warnings[0]


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("make", [classifier, untouched_files.detector])
def test_the_arena_is_the_least_that_will_do(make, tmp_path):
    """A small model needs more while its tensors are placed than they take in the end."""
    built = networks.build(saved(make, tmp_path), target="imxrt700", precision=None)
    arena, content = built.estimate.arena_bytes, (tmp_path / "bundle/portable/model.tflite").read_bytes()
    assert (built.estimate.arena_measured, built.estimate.sram_bytes) == (True, arena)
    results = run_on_tflm([TflmJob(content, arena), TflmJob(content, arena - 128)])
    assert [each.outputs is not None for each in results] == [True, False]
    assert arena <= estimated_arena(load(tmp_path / "bundle/portable/model.tflite")) <= 2 * arena
    assert inlay.check(tmp_path / "model.tflite", target="imxrt700").after_build.estimate.arena_measured is False


@pytest.mark.compiler
def test_a_chip_that_runs_linux_needs_only_litert_s_kernels(tmp_path):
    model = saved(lambda d: d.op("SIGN", d.image()), tmp_path)
    assert "has no SIGN" in inlay.check(model, target="ethos-u65-256").after_build.refusal
    built = networks.build(model, target="imx93", precision="w8a8")
    assert [node.op for node in built.placement.fallbacks] == ["SIGN"]
    assert "TensorFlow Lite Micro" not in built.verdict_reason + " ".join(built.warnings)
    exported = cli_json("export", built.output, "-o", tmp_path / "out", "--for", "device")
    assert "no kernel for SIGN; the firmware must bring one" in exported["warnings"][-1]
    assert exported["next"].startswith("follow README.md")
