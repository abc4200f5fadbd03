"""The forms in which TensorFlow's converter and MediaPipe write TFLite files, with LiteRT as the judge."""

import numpy as np
import pytest

import inlay
from inlay.tflite.flatbuffer import load
from inlay.tflite.objects import Operator, Tensor
from inlay.tflite.read import read_tflite
from inlay.tflite.schema import packed, schema, unpacked
from inlay.tflite.vocabulary import VALID
from tests.support.differential import sqnr
from tests.support.instances import run
from tests.support.micro_differential import on_litert
from tests.support.networks import all_samples, build
from tests.support.tflite_files import FileSketch, saved
from tests.support.vendors import needs_micro

pytestmark = needs_micro
TARGETS = ["qcs6490", "ethos-u55-128"]


def assert_read_as_litert_runs(model, expected=None):
    samples = dict(np.load(model.with_suffix(".npz")))
    graph = read_tflite(model)
    expected = expected or on_litert(model, samples)
    ours = run(graph, samples)
    assert [(array.shape, array.dtype) for array in ours] == [(array.shape, array.dtype) for array in expected]
    assert sqnr(ours, [array[:3] for array in expected]) > 90
    return [node.op_type for node in graph.graph]


def assert_wholly_on_the_npu(model, target):
    built = build(model, target=target, precision="auto")
    assert (built.verdict, built.placement.fallbacks) == ("good", ())


def on_xnnpack(model):
    """LiteRT's default delegate has MediaPipe's operators by itself."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model))
    interpreter.allocate_tensors()
    runs = []
    for sample in all_samples(model)[:3]:
        for details in interpreter.get_input_details():
            interpreter.set_tensor(details["index"], sample[details["name"]])
        interpreter.invoke()
        runs.append([interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()])
    return [np.stack(arrays) for arrays in zip(*runs, strict=True)]


def sparse_file(folder, block=None, spoil=None):
    """A convolution whose float16 weights are sparse: element by element, or in blocks of the two channel axes."""
    d = FileSketch()
    weights = d.weight(8, 1, 1, 4).astype(np.float16)
    rows, columns = block or (1, 1)
    is_kept = d.rng.random((8 // rows, 4 // columns)) < 0.6
    dense = d.op("DEQUANTIZE", weights, shape=weights.shape)
    d.op("CONV_2D", d.input(1, 5, 5, 4), dense, d.weight(8), kind="Conv2D", strideH=1, strideW=1)
    stored = d.file.operators[0].inputs[0]
    d.file.operators[0].inputs = [Tensor("dense", "float16", stored.shape)]
    d.file.operators.insert(0, Operator("DENSIFY", [stored], d.file.operators[0].inputs, "DensifyOptions"))
    model = d.save(folder / "model.tflite")

    def level(size):
        return schema().DimensionMetadataT(denseSize=size)

    sparse_level = schema().DimensionMetadataT(
        format=1,
        arraySegmentsType=schema().SparseIndexVector.Int32Vector,
        arraySegments=schema().Int32VectorT(np.array([0, *is_kept.sum(axis=1).cumsum()], np.int32)),
        arrayIndicesType=schema().SparseIndexVector.Uint8Vector,
        arrayIndices=schema().Uint8VectorT(is_kept.nonzero()[1].astype(np.uint8)),
    )
    levels = [level(8 // rows), level(1), level(1), sparse_level, *map(level, block or ())]
    sparsity = schema().SparsityParametersT(list(range(len(levels))), [0, 3] if block else None, levels)
    values = weights.reshape(8 // rows, rows, 4 // columns, columns).transpose(0, 2, 1, 3)[is_kept]
    content = unpacked(model.read_bytes())
    (tensor,) = [tensor for tensor in content.subgraphs[0].tensors if tensor.name == stored.name.encode()]
    tensor.sparsity = sparsity
    content.buffers[tensor.buffer] = schema().BufferT(values.view(np.uint8).ravel())
    if spoil:
        spoil(tensor)
    model.write_bytes(packed(content, 4096))
    return model


@pytest.mark.parametrize("block", [None, (2, 2), (1, 4)])
def test_sparse_weights(block, tmp_path):
    assert_read_as_litert_runs(sparse_file(tmp_path, block))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda tensor: tensor.sparsity.dimMetadata[3].arrayIndices.values.fill(9), "do not fit it"),
        (lambda tensor: tensor.sparsity.dimMetadata[3].arraySegments.values.fill(2**30), "do not fit it"),
        (lambda tensor: setattr(tensor.sparsity.dimMetadata[0], "denseSize", 2**30), "do not fit it"),
        (lambda tensor: setattr(tensor, "shape", [2**15, 1, 1, 2**15]), "limit of 1 GiB"),
    ],
)
def test_sparse_weights_that_are_damaged(spoil, words, tmp_path):
    with pytest.raises(inlay.InputError, match=words):
        load(sparse_file(tmp_path, spoil=spoil))


def dilated_image(d, crops=((0, 1), (0, 2))):
    x = d.op("SPACE_TO_BATCH_ND", d.input(1, 9, 10, 3), [2, 3], [[2, 3], [3, 5]])
    x = d.op("RELU", d.op("ADD", d.conv(x, 8, padding=VALID), d.weight(8), kind="Add"))
    return d.op("BATCH_TO_SPACE_ND", x, [2, 3], [list(pair) for pair in crops])


def dilated_signal(d):
    x = d.op("EXPAND_DIMS", d.op("SPACE_TO_BATCH_ND", d.input(1, 16, 4), [4], [[8, 0]]), 1)
    options = {"strideH": 1, "strideW": 1, "padding": VALID, "depthMultiplier": 1}
    x = d.op("DEPTHWISE_CONV_2D", x, d.weight(1, 1, 3, 4), d.weight(4), kind="DepthwiseConv2D", **options)
    return d.op("BATCH_TO_SPACE_ND", d.op("SQUEEZE", x, kind="Squeeze", squeezeDims=[1]), [4], [[0, 0]])


def pooled_batches(d):
    x = d.op("SPACE_TO_BATCH_ND", d.input(2, 7, 8, 3), [2, 2], [[1, 0], [0, 0]])
    x = d.op("MAX_POOL_2D", x, kind="Pool2D", filterHeight=2, filterWidth=2, strideH=1, strideW=1)
    return d.op("BATCH_TO_SPACE_ND", x, [2, 2], [[1, 0], [0, 1]])


@pytest.mark.parametrize("make", [dilated_image, dilated_signal])
def test_dilation_as_batches_becomes_a_dilated_kernel(make, tmp_path):
    model = saved(make, tmp_path)
    assert_read_as_litert_runs(model)
    (conv,) = [node for node in read_tflite(model).graph if node.op_type == "Conv"]
    assert max(conv.attributes["dilations"].value) > 1


@pytest.mark.parametrize("make", [pooled_batches, lambda d: dilated_image(d, crops=((3, 0), (0, 0)))])
def test_other_blocks_in_the_batch(make, tmp_path):
    assert "Slice" in assert_read_as_litert_runs(saved(make, tmp_path))


def custom(d, code, inputs, shapes, *numbers):
    outputs = [Tensor(f"{code}{index}", "float32", shape) for index, shape in enumerate(shapes)]
    tensors = [each if isinstance(each, Tensor) else Tensor.constant(f"w{each.size}", each) for each in inputs]
    options = np.array(numbers, "<i4").tobytes()
    d.file.operators.append(Operator(code, tensors, outputs, is_custom=True, custom_options=options))
    d.file.outputs = outputs[:1]
    return outputs


def upsampler(d, size=4, padding=1, output=(12, 16)):
    inputs = d.image(), d.weight(2, size, size, 4), d.weight(2)
    return custom(d, "Convolution2DTransposeBias", inputs, [(1, *output, 2)], padding, 2, 2)


def unpooling(d):
    window = [2, 2, 2, 2, 2, 0, 0, 0, 0, 0]
    # After a Relu many windows have several maxima.
    x = d.conv(d.input(1, 6, 8, 3), activation=1)
    maxima, indices = custom(d, "MaxPoolingWithArgmax2D", [x], [(1, 3, 4, 4)] * 2, *window)
    shifted = Tensor("shifted", "float32", maxima.shape)
    d.file.operators.append(Operator("ADD", [maxima, Tensor.constant("one", np.ones(1, np.float32))], [shifted]))
    return custom(d, "MaxUnpooling2D", [shifted, indices], [x.shape], *window)


@pytest.mark.parametrize("make", [upsampler, lambda d: upsampler(d, 3, 2, (13, 17)), unpooling])
def test_mediapipe_s_operators(make, tmp_path):
    model = saved(make, tmp_path)
    assert "CUSTOM" not in assert_read_as_litert_runs(model, on_xnnpack(model))


def clip(d):
    options = {"strideD": 1, "strideH": 2, "strideW": 1, "fusedActivationFunction": 1}
    return d.op("CONV_3D", d.input(1, 4, 7, 6, 2), d.weight(3, 3, 2, 2, 4), d.weight(4), kind="Conv3D", **options)


def whole_numbers(d):
    return d.op("CAST", d.op("MUL", d.input(4, 6), np.array([20], np.float32), kind="Mul"), dtype="int32")


def chosen(d, code):
    x, y = d.image(), d.image()
    return d.op("SELECT_V2", d.op(code, d.op("ROUND", x), d.op("ROUND", y), dtype="bool"), x, y)


def picked(d):
    places = d.op("ARG_MAX", d.input(3, 2, 4), 2, kind="ArgMax", outputType=2, dtype="int32")
    return d.op("GATHER_ND", d.input(4, 4, 5), places)


def both(d, code):
    sides = [d.op("LESS", d.input(3, 5), d.input(3, 5), dtype="bool") for _ in range(2)]
    is_chosen = d.op("LOGICAL_NOT", d.op(code, *sides, dtype="bool"), dtype="bool")
    return d.op("SELECT", is_chosen, d.input(3, 5), d.input(3, 5))


def largest(d):
    d.file.outputs = [Tensor("values", "float32", (3, 4)), Tensor("places", "int32", (3, 4))]
    count = Tensor.constant("count", np.array(4, np.int32))
    d.file.operators.append(Operator("TOPK_V2", [d.input(3, 9), count], d.file.outputs))


def spread(d):
    d.file.outputs = [Tensor("spread", "float32", (2, 3, 4))]
    shape = Tensor.constant("shape", np.array([2, 3, 4], np.int32))
    d.file.operators.append(Operator("BROADCAST_TO", [d.input(3, 1), shape], d.file.outputs, version=2))


READ = {
    **{
        code: lambda d, code=code: chosen(d, code)
        for code in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    },
    **{code: lambda d, code=code: both(d, code) for code in ("LOGICAL_AND", "LOGICAL_OR")},
    **{
        code: lambda d, code=code: d.op(code, whole_numbers(d), -3, dtype="int32")
        for code in ("FLOOR_DIV", "FLOOR_MOD")
    },
    "float quotient": lambda d: d.op("FLOOR_DIV", d.image(), np.array([0.3], np.float32)),
    "float remainder": lambda d: d.op("FLOOR_MOD", d.image(), np.array([-0.3], np.float32)),
    "picked": picked,
    "largest": largest,
    "signs": lambda d: d.op("SIGN", d.image()),
    "running sum": lambda d: d.op("CUMSUM", d.image(), 2, kind="Cumsum", exclusive=True, reverse=True),
    "spread": spread,
    "reversed": lambda d: d.op("REVERSE_V2", d.image(), [-2]),
    "clip": clip,
}


@pytest.mark.parametrize("name", READ)
def test_further_operators_are_read(name, tmp_path):
    model = saved(READ[name], tmp_path)
    assert_read_as_litert_runs(model)
    assert inlay.check(model, target="x-elite").after_build.refusal is None


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("make", [upsampler, dilated_image, dilated_signal, clip, None])
def test_each_form_runs_wholly_on_the_npu(make, target, tmp_path):
    assert_wholly_on_the_npu(saved(make, tmp_path) if make else sparse_file(tmp_path), target)
