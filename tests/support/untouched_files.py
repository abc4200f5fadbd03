"""Small TFLite files with what Inlay passes through: state, control flow, custom operators, and uint8."""

import numpy as np
from flatbuffers import flexbuffers

from inlay.tflite.objects import RESOURCE, Flatbuffer, Operator, Tensor


def floats(name, *shape, **options):
    return Tensor(name, "float32", shape, **options)


def added(d, code, inputs, outputs, kind=None, **options):
    """An operator whose shapes are given, as LiteRT cannot run the draft before its state is complete."""
    number = len(d.file.operators)
    tensors = [
        Tensor.constant(f"c{number}_{index}", each) if isinstance(each, np.ndarray) else each
        for index, each in enumerate(inputs)
    ]
    d.file.operators.append(Operator(code, tensors, outputs, kind and f"{kind}Options", options))
    d.file.outputs = outputs or d.file.outputs
    return outputs and outputs[0]


def dense(d, x, outputs=4):
    return d.op("FULLY_CONNECTED", x, d.weight(outputs, x.shape[-1]), d.weight(outputs), kind="FullyConnected")


def lstm(d, steps=5, peepholes=False, cell_clip=10.0):
    inputs = [d.input(1, steps, 6), *(d.weight(8, width) for width in (6, 8) for _ in range(4))]
    inputs += [d.weight(8) if peepholes else None for _ in range(3)]
    inputs += [d.weight(8), d.weight(8) + 2, d.weight(8), d.weight(8), None, None]  # It forgets slowly.
    inputs += [floats(name, 1, 8, is_variable=True) for name in ("hidden", "cell")] + [None] * 4
    options = {"fusedActivationFunction": 4, "cellClip": cell_clip}
    result = floats("lstm", 1, steps, 8)
    return dense(d, added(d, "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [result], "UnidirectionalSequenceLSTM", **options))


def svdf(d, activation=1):
    inputs = d.input(1, 6), d.weight(16, 6), d.weight(16, 4), d.weight(8), floats("memory", 1, 64, is_variable=True)
    return dense(
        d, added(d, "SVDF", inputs, [floats("svdf", 1, 8)], "SVDF", rank=2, fusedActivationFunction=activation)
    )


def streaming(d):
    """A convolution over the last four frames, of which a variable holds three. It does not start from zeros."""

    def handle(name):
        return Operator("VAR_HANDLE", [], [Tensor(name, RESOURCE, ())], "VarHandleOptions", {"sharedName": b"frames"})

    first, own = handle("first handle"), handle("handle")
    start = Tensor.constant("start", np.full((1, 3, 1, 4), 0.75, np.float32))
    d.file.subgraphs = [Flatbuffer([], [], [first, Operator("ASSIGN_VARIABLE", [*first.outputs, start], [])])]
    x = d.input(1, 1, 1, 4)
    added(d, "CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    d.file.operators.append(own)
    earlier = added(d, "READ_VARIABLE", own.outputs, [floats("earlier", 1, 3, 1, 4)])
    frames = d.op("CONCATENATION", earlier, x, kind="Concatenation", axis=1)
    added(
        d, "ASSIGN_VARIABLE", [*own.outputs, d.op("SLICE", frames, [0, 1, 0, 0], [1, 3, 1, 4], shape=(1, 3, 1, 4))], []
    )
    options = {"kind": "Conv2D", "strideH": 1, "strideW": 1, "padding": 1}
    return d.op("CONV_2D", frames, d.weight(5, 4, 1, 4), d.weight(5), **options)


def loop(d):
    """A layer, three halvings in a WHILE, and a layer."""

    def state():
        return [Tensor("count", "int32", (1,)), floats("value", 1, 4)]

    def number(value, dtype):
        return Tensor.constant(f"number {value}", np.array([value], dtype))

    tested, go_on = state(), Tensor("go on", "bool", (1,))
    before, after = state(), [Tensor("counted", "int32", (1,)), floats("halved", 1, 4)]
    steps = [
        Operator("ADD", [before[0], number(1, "int32")], after[:1], "AddOptions"),
        Operator("MUL", [before[1], number(0.5, "float32")], after[1:], "MulOptions"),
    ]
    condition = Flatbuffer(tested, [go_on], [Operator("LESS", [tested[0], number(3, "int32")], [go_on])])
    inputs, results = [np.zeros(1, np.int32), dense(d, d.input(1, 6))], state()
    d.file.subgraphs = [condition, Flatbuffer(before, after, steps)]
    added(d, "WHILE", inputs, results, "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    return dense(d, results[1])


def custom(d, code, inputs, outputs, options):
    d.file.operators.append(Operator(code, inputs, outputs, is_custom=True, custom_options=bytes(options)))
    d.file.outputs = outputs


def detector(d):
    """Its outputs have no shapes, as TensorFlow's exporter leaves them."""
    x = d.input(1, 2, 2, 3)
    boxes = d.op("RESHAPE", d.conv(x, 4), [1, 4, 4])
    scores = d.op("LOGISTIC", d.op("RESHAPE", d.conv(x, 2), [1, 4, 2]))
    anchors = Tensor.constant("anchors", np.float32([[row, column, 0.3, 0.3] for row in (0, 1) for column in (0, 1)]))
    options = {"max_detections": 2, "max_classes_per_detection": 1, "num_classes": 1, "nms_score_threshold": 0.0}
    options |= {"nms_iou_threshold": 0.5, "x_scale": 10.0, "y_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    outputs = [floats(name) for name in ("boxes", "classes", "scores", "count")]
    custom(d, "TFLite_Detection_PostProcess", [boxes, scores, anchors], outputs, flexbuffers.Dumps(options))


def uint8_network(d, last=None):
    """As TensorFlow 1 quantized them, with a zero point for the weights too."""

    def tensor(name, shape, scale, zero_point, values=None):
        return Tensor.encoded(name, shape, (np.float32(scale), np.uint8(zero_point)), values)

    d.input(1, 4, 4, 3)
    d.file.inputs = [tensor("in0", (1, 4, 4, 3), 1 / 128, 128)]
    weights = tensor("weights", (8, 3, 3, 3), 0.01, 110, d.weight(8, 3, 3, 3))
    weights.data[0, 0, 0, 0] = 250  # Symmetric int8 cannot hold this in the same steps.
    bias = Tensor.encoded("bias", [8], (np.float32(0.01 / 128), np.int32(0)), d.weight(8))
    options = {"strideH": 1, "strideW": 1}
    y = added(
        d, "CONV_2D", [*d.file.inputs, weights, bias], [tensor("y", (1, 4, 4, 8), 0.04, 120)], "Conv2D", **options
    )
    if last:
        added(d, last, [y], [tensor("z", (1, 8, 8, 2), 0.04, 120)], "DepthToSpace", blockSize=2)
