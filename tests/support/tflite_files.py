"""Small float TFLite files, operator by operator, as TensorFlow's converter would write them."""

import numpy as np

from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.objects import Flatbuffer, Operator, Tensor


class FileSketch:
    def __init__(self, seed=0):
        self.rng, self.file, self.samples = np.random.default_rng(seed), Flatbuffer([], [], []), {}

    def input(self, *shape, low=-1.0):
        name = f"in{len(self.samples)}"
        self.samples[name] = self.rng.uniform(low, 1, (8, *shape)).astype(np.float32)
        self.file.inputs.append(Tensor(name, "float32", shape))
        return self.file.inputs[-1]

    def weight(self, *shape):
        return self.rng.normal(0, 0.4, shape).astype(np.float32)

    def op(self, code, *inputs, kind=None, outputs=1, dtype="float32", shape=(1,), **options):
        """LiteRT works out the shapes."""
        number = len(self.file.operators)
        arrays = (np.array(each, np.int32) if isinstance(each, int | list) else each for each in inputs)
        tensors = [
            Tensor(f"c{number}_{index}", each.dtype.name, each.shape, each) if isinstance(each, np.ndarray) else each
            for index, each in enumerate(arrays)
        ]
        self.file.outputs = [Tensor(f"model/{code.lower()}_{number}:{i}", dtype, shape) for i in range(outputs)]
        self.file.operators.append(Operator(code, tensors, self.file.outputs, kind and f"{kind}Options", options))
        results = LiteRtSession("draft", to_bytes(self.file)).run({k: v[0] for k, v in self.samples.items()})
        for tensor in self.file.outputs:
            tensor.shape = results[tensor.name].shape
        return self.file.outputs[0]

    def conv(self, x, channels=4, size=3, stride=1, padding=0, activation=0, **options):
        weights = self.weight(channels, size, size, x.shape[3]), self.weight(channels)
        options |= {"strideH": stride, "strideW": stride, "padding": padding, "fusedActivationFunction": activation}
        return self.op("CONV_2D", x, *weights, kind="Conv2D", **options)

    def image(self, channels=4):
        """One that the reader holds with its channels first."""
        return self.conv(self.input(1, 6, 8, 3), channels)

    def save(self, path):
        path.write_bytes(to_bytes(self.file))
        np.savez(path.with_suffix(".npz"), **self.samples)
        return path


def window(size=2, stride=2, padding=0):
    return {
        "kind": "Pool2D",
        "filterHeight": size,
        "filterWidth": size,
        "strideH": stride,
        "strideW": stride,
        "padding": padding,
    }


def classifier(d):
    y = d.conv(d.input(1, 12, 12, 3), 6, stride=2, activation=1)
    options = {"strideH": 1, "strideW": 1, "depthMultiplier": 1, "fusedActivationFunction": 3}
    z = d.op("DEPTHWISE_CONV_2D", y, d.weight(1, 3, 3, 6), d.weight(6), kind="DepthwiseConv2D", **options)
    y = d.op("MAX_POOL_2D", d.op("ADD", y, z, kind="Add", fusedActivationFunction=1), **window())
    y = d.op("FULLY_CONNECTED", d.op("RESHAPE", y, [-1, 54]), d.weight(5, 54) / 4, d.weight(5), kind="FullyConnected")
    return d.op("SOFTMAX", y, kind="Softmax", beta=1.0)


def keras_flatten(d):
    x = d.image()
    batch = d.op(
        "STRIDED_SLICE",
        d.op("SHAPE", x, kind="Shape", outType=2, dtype="int32"),
        [0],
        [1],
        [1],
        kind="StridedSlice",
        shrinkAxisMask=1,
        dtype="int32",
    )
    return d.op("RESHAPE", x, d.op("PACK", batch, 192, kind="Pack", valuesCount=2, dtype="int32"))


def transposed(d, stride, size, padding, output):
    options = {"kind": "TransposeConv", "strideH": stride, "strideW": stride, "padding": padding}
    return d.op("TRANSPOSE_CONV", [1, *output, 2], d.weight(2, size, size, 4), d.image(), d.weight(2), **options)


def quotient(d):
    """No U55 or U65 divides."""
    return d.op("DIV", d.image(), d.input(1, 6, 8, 4, low=0.5), kind="Div")


def resized(d, code, size, **options):
    return d.op(code, d.image(), size, kind=code.title().replace("_", ""), **options)


_UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG ROUND SIN SQUARE TANH"
_CLAMPS = "RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1"
_PADS = [[0, 0], [1, 2], [0, 1], [0, 0]]
DRAFTS = {
    **{code: lambda d, code=code: d.op(code, d.image()) for code in f"{_UNARY} {_CLAMPS}".split()},
    **{code: lambda d, code=code: d.op(code, d.input(3, 5, low=0.2)) for code in ("LOG", "RSQRT", "SQRT")},
    **{
        code: lambda d, code=code: d.op(code, d.image(), d.weight(4) + 2, kind=code.title() if len(code) == 3 else None)
        for code in ("ADD", "DIV", "MAXIMUM", "MINIMUM", "MUL", "PRELU", "SQUARED_DIFFERENCE", "SUB")
    },
    **{
        f"{code} {axes} {keeps}": lambda d, code=code, axes=axes, keeps=keeps: d.op(
            code, d.image(), axes, kind="Reducer", keepDims=keeps
        )
        for code, axes, keeps in [
            ("MEAN", [1, 2], False),
            ("MEAN", [2], True),
            ("SUM", [-1], False),
            ("REDUCE_MAX", [1], False),
            ("REDUCE_MIN", [3], True),
            ("REDUCE_PROD", [3], False),
        ]
    },
    "classifier": classifier,
    "keras flatten": keras_flatten,
    "dilated": lambda d: d.conv(d.input(1, 9, 9, 2), dilationHFactor=2, dilationWFactor=2, activation=2),
    "valid": lambda d: d.conv(d.input(2, 9, 7, 1), size=4, stride=2, padding=1),
    "long stride": lambda d: d.conv(d.input(1, 13, 14, 3), size=5, stride=4),
    "multiplier": lambda d: d.op(
        "DEPTHWISE_CONV_2D",
        d.image(),
        d.weight(1, 2, 3, 8),
        d.weight(8),
        kind="DepthwiseConv2D",
        strideH=2,
        strideW=1,
        depthMultiplier=2,
    ),
    "same transposed": lambda d: transposed(d, 2, 3, 0, [12, 16]),
    "valid transposed": lambda d: transposed(d, 2, 3, 1, [13, 17]),
    "sparse transposed": lambda d: transposed(d, 2, 1, 0, [12, 16]),
    "average": lambda d: d.op("AVERAGE_POOL_2D", d.image(), **window(3, 2), fusedActivationFunction=1),
    "rows": lambda d: d.op(
        "FULLY_CONNECTED", d.input(2, 3, 5), d.weight(4, 5), None, kind="FullyConnected", keepNumDims=True
    ),
    "product": lambda d: d.op(
        "BATCH_MATMUL", d.input(2, 5, 3), d.input(2, 4, 5), kind="BatchMatMul", adjX=True, adjY=True
    ),
    "warm softmax": lambda d: d.op("SOFTMAX", d.image(), kind="Softmax", beta=0.5),
    "length": lambda d: d.op("L2_NORMALIZATION", d.image(), kind="L2Norm"),
    "leaky": lambda d: d.op("LEAKY_RELU", d.image(), kind="LeakyRelu", alpha=0.2),
    "gelu": lambda d: d.op("GELU", d.image(), kind="Gelu", approximate=True),
    "power": lambda d: d.op("POW", d.input(4, 3), np.array(2, np.float32)),
    "sum": lambda d: d.op("ADD_N", d.image(), d.image(), d.image()),
    "lower rank": lambda d: d.op("MUL", d.image(), d.input(8, 4), kind="Mul"),
    "largest": lambda d: d.op("ARG_MAX", d.image(), 3, kind="ArgMax", outputType=2, dtype="int32"),
    "joined": lambda d: d.op("CONCATENATION", d.image(), d.input(1, 6, 8, 2), kind="Concatenation", axis=-1),
    "stacked": lambda d: d.op("PACK", d.input(2, 3), d.input(2, 3), kind="Pack", valuesCount=2, axis=1),
    "unstacked": lambda d: d.op("UNPACK", d.image(), kind="Unpack", num=4, axis=3, outputs=4),
    "halves": lambda d: d.op("SPLIT", 2, d.image(), kind="Split", numSplits=2, outputs=2),
    "parts": lambda d: d.op("SPLIT_V", d.image(), [1, -1], 3, kind="SplitV", numSplits=2, outputs=2),
    "zeros": lambda d: d.op("PAD", d.image(), _PADS),
    "filled": lambda d: d.op("PADV2", d.image(), _PADS, np.array(0.5, np.float32)),
    "mirrored": lambda d: d.op("MIRROR_PAD", d.image(), _PADS, kind="MirrorPad"),
    "slice": lambda d: d.op("SLICE", d.image(), [0, 1, 2, 1], [1, -1, 3, 2], shape=(1, 5, 3, 2)),
    "strided": lambda d: d.op(
        "STRIDED_SLICE",
        d.image(),
        [0, 1, 0, 0],
        [0, 5, 0, 3],
        [1, 2, -1, 1],
        kind="StridedSlice",
        beginMask=5,
        endMask=5,
    ),
    "masked": lambda d: d.op(
        "STRIDED_SLICE",
        d.image(),
        [0, 0, -1],
        [0, 0, 0],
        [1, 1, 1],
        kind="StridedSlice",
        ellipsisMask=1,
        newAxisMask=2,
        shrinkAxisMask=4,
    ),
    "squeezed": lambda d: d.op("SQUEEZE", d.op("EXPAND_DIMS", d.input(1, 3, 2), -1), kind="Squeeze", squeezeDims=[0]),
    "transposed": lambda d: d.op("TRANSPOSE", d.image(), [0, 2, 3, 1]),
    "gathered": lambda d: d.op("GATHER", d.image(), [2, 0], kind="Gather", axis=3),
    "tiled": lambda d: d.op("TILE", d.image(), [1, 2, 1, 3]),
    "to space": lambda d: d.op("DEPTH_TO_SPACE", d.image(8), kind="DepthToSpace", blockSize=2),
    "to depth": lambda d: d.op("SPACE_TO_DEPTH", d.image(), kind="SpaceToDepth", blockSize=2),
    **{
        f"{code} {option}": lambda d, code=code, option=option: resized(
            d, code, [9, 16], **dict.fromkeys(option.split(), True)
        )
        for code in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for option in ("", "alignCorners", "halfPixelCenters")
    },
}


def saved(make, folder, name="model"):
    make(sketch := FileSketch())
    return sketch.save(folder / f"{name}.tflite")
