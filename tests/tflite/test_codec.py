"""Reading and writing TFLite, with LiteRT as the judge."""

import random
from dataclasses import replace

import numpy as np
import pytest

import inlay
from inlay.tflite.flatbuffer import load, to_bytes
from inlay.tflite.objects import Operator, Tensor
from inlay.tflite.read import read_tflite
from inlay.tflite.schema import ALIGNMENT
from tests.support import untouched_files
from tests.support.commands import cli
from tests.support.differential import describe, sqnr
from tests.support.instances import instance, run
from tests.support.micro_differential import on_litert, sqnr_on_litert, written
from tests.support.networks import saved as saved_onnx
from tests.support.networks import small_cnn
from tests.support.operator_instances import draws
from tests.support.tflite_files import DRAFTS, classifier, saved
from tests.support.vendors import needs_micro

pytestmark = needs_micro
NEUTRON = inlay.Target.load("imxrt700")
TOO_WIDE_FOR_INT8 = ("LpNormalization", "ReduceProd")  # Their small values round to 0.
STEPWISE = ("Ceil", "Floor", "Round")  # Rounding their input can move a result by a whole step.


def build(model, output="bundle", **options):
    result = inlay.build(model, output=model.with_name(output), **{"target": "imxrt700", **options})
    return next(model.with_name(output).glob("portable/*.tflite")), result


def samples_of(model):
    return dict(np.load(model.with_suffix(".npz")))


@pytest.mark.compiler
@pytest.mark.slow_after(3)
@pytest.mark.parametrize("name", DRAFTS)
def test_each_operator_is_read_quantized_and_kept_bit_for_bit(name, monkeypatch, tmp_path):
    model = saved(DRAFTS[name], tmp_path)
    samples = samples_of(model)
    expected, read = on_litert(model, samples), run(read_tflite(model), samples)
    assert [array.shape for array in read] == [array.shape for array in expected]
    assert sqnr(read, expected) > 90
    int8, _ = build(model, calibration=model.with_suffix(".npz"))
    assert {tensor.dtype for tensor in load(int8).tensors} <= {"int8", "int32"}
    assert sqnr(on_litert(int8, samples), expected) > 20
    # A trial starts two processes, which is too slow to do for every operator.
    monkeypatch.setattr("inlay.backends.tflite_runtimes.trial.run_module", lambda *_: "")
    again, result = build(int8, "again")
    np.testing.assert_equal(on_litert(again, samples), on_litert(int8, samples))
    assert not any("bit for bit" in warning for warning in result.warnings)


@pytest.mark.slow
def test_drawn_onnx_operators_keep_their_values(tmp_path):
    coarse, count = [], 0
    for kind, seed in draws(0, 2):
        model, samples = instance(kind, seed)
        if kind not in TOO_WIDE_FOR_INT8 + STEPWISE and (
            file := written(model, samples, inlay.Target.load("imx93"), tmp_path)
        ):
            count += 1
            coarse += [describe(model)] * (sqnr_on_litert(file, model, samples) < 20)
    assert count > 150
    assert not coarse


@pytest.mark.compiler
def test_a_plain_network_is_channels_last_with_no_transpose_and_aligned_weights(tmp_path):
    def flattened(s):
        y = s.op("Relu", s.op("Conv", s.input([1, 3, 8, 10]), s.weight(4, 3, 3, 3), pads=[1] * 4, strides=[2, 2]))
        return s.op("Gemm", s.op("Flatten", s.op("MaxPool", y, kernel_shape=[2, 2])), s.weight(48, 5))

    for make, shape in ((small_cnn, (1, 16, 16, 3)), (flattened, (1, 8, 10, 3))):
        model = saved_onnx(make, tmp_path)
        int8, result = build(model, calibration=model.with_suffix(".npz"))
        file, content = load(int8), int8.read_bytes()
        assert file.inputs[0].shape == shape
        assert not {"TRANSPOSE", "RELU", "QUANTIZE"} & {operator.code for operator in file.operators}
        assert result.sample.outputs[0].sqnr_db > 28
        weights = [tensor.data for tensor in file.tensors if tensor.data is not None and tensor.data.size > 40]
        assert {content.index(array.tobytes()) % ALIGNMENT for array in weights} == {0}


@pytest.mark.slow
def test_a_hybrid_file_keeps_its_int8_weights(tmp_path):
    model = saved(classifier, tmp_path)
    file = load(model)
    weight = file.operators[0].inputs[1]
    weight.scale, weight.zero_point, weight.dtype = np.float32([abs(weight.data).max() / 100]), np.int8([0]), "int8"
    weight.data = np.rint(weight.data / weight.scale).astype(np.int8)
    model.write_bytes(to_bytes(file))
    int8, result = build(model, calibration=model.with_suffix(".npz"))
    kept = load(int8).operators[0].inputs[1]
    np.testing.assert_equal((kept.data, kept.scale), (weight.data, weight.scale))
    assert not result.warnings[:-1]


@pytest.mark.slow
def test_an_unreadable_operator_is_explained_and_can_be_cut_off(tmp_path):
    int8, _ = build(saved(classifier, tmp_path), calibration=tmp_path / "model.npz")
    file, model = load(int8), tmp_path / "custom.tflite"
    custom = Operator("Detect", [*file.outputs], [Tensor("boxes", "float32", (1, 4))], is_custom=True)
    model.write_bytes(to_bytes(replace(file, outputs=custom.outputs, operators=[*file.operators, custom])))
    assert [(n.name, n.op) for n in inlay.check(model, target="imxrt700").nodes if n.place == "cpu"] == [
        ("boxes", "Detect")
    ]
    with pytest.raises(inlay.InputError, match=r'"boxes" of custom\.tflite is a Detect'):
        build(model, "cut", target="x-elite")
    (tmp_path / "recipe.toml").write_text(f'[cut]\noutputs = "{file.outputs[0].name}"')
    cut, _ = build(model, "cut", recipe=tmp_path / "recipe.toml")
    samples = samples_of(tmp_path / "model.tflite")
    np.testing.assert_equal(on_litert(cut, samples), on_litert(int8, samples))


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], "is truncated or damaged"),
        (lambda content: content[:4] + b"ET12" + content[8:], "an ExecuTorch program"),
        (
            lambda content: content[:4] + b"XY01" + content[8:],
            'not a TFLite file; it is a flatbuffer of the kind "XY01"',
        ),
        (lambda content: b"", "it is empty"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_file_is_named(damage, message, tmp_path):
    model = saved(classifier, tmp_path)
    model.write_bytes(damage(model.read_bytes()))
    done = cli("build", model, "--target", "imx93", "-o", tmp_path / "bundle")
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
def test_scales_on_which_litert_aborts_are_refused(tmp_path):
    int8, _ = build(model := saved(classifier, tmp_path), calibration=tmp_path / "model.npz")
    file = load(int8)
    file.operators[-1].inputs[0].scale[:] = 1e-30
    model.write_bytes(to_bytes(file))
    with pytest.raises(inlay.InputError, match="its scales do not fit together"):
        build(model)


@pytest.mark.compiler
def test_a_compiled_file_is_refused(tmp_path):
    build(saved(classifier, tmp_path), target="imx93", calibration=tmp_path / "model.npz")
    with pytest.raises(inlay.InputError, match="already compiled for an NPU, by Vela"):
        inlay.check(tmp_path / "bundle/npu_model.tflite", target="imx93")


@pytest.mark.slow
def test_fuzzed_files_are_read_or_refused(tmp_path):
    model, dice, refused = saved(classifier, tmp_path), random.Random(0), 0
    originals = [model.read_bytes(), build(model, calibration=tmp_path / "model.npz")[0].read_bytes()]
    originals += [saved(DRAFTS[name], tmp_path).read_bytes() for name in ("masked", "keras flatten", "parts")]
    untouched = untouched_files.lstm, untouched_files.svdf, untouched_files.streaming, untouched_files.loop
    originals += [saved(make, tmp_path).read_bytes() for make in (*untouched, untouched_files.detector)]
    for turn in range(600):
        content = bytearray(originals[turn % len(originals)])
        for _ in range(dice.choice((1, 1, 2, 6))):
            content[dice.randrange(len(content) // 4) * 4 + dice.choice((0, 0, 0, 3))] = dice.choice(
                (0, 1, 2, 255, dice.randrange(256))
            )
        model.write_bytes(content[: dice.choice((None,) * 9 + (dice.randrange(len(content)),))])
        try:
            inlay.check(model, target=NEUTRON)
        except inlay.InputError:
            refused += 1
    assert 100 < refused < 550
