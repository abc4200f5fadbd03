"""What TFLite calls ONNX's operators, and the numbers that its options hold."""

import math

SAME = 0
VALID = 1
# Beyond this stride, Vela wants the padding as an operator of its own.
LONGEST_PADDED_STRIDE = 3
DETECTION = "TFLite_Detection_PostProcess"
LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
UNARY = {
    "Abs": "ABS",
    "Ceil": "CEIL",
    "Cos": "COS",
    "Elu": "ELU",
    "Exp": "EXP",
    "Floor": "FLOOR",
    "HardSwish": "HARD_SWISH",
    "Log": "LOG",
    "Round": "ROUND",
    "Sigmoid": "LOGISTIC",
    "Sin": "SIN",
    "Sqrt": "SQRT",
    "Tanh": "TANH",
}
BINARY = {"Add": "ADD", "Div": "DIV", "Max": "MAXIMUM", "Min": "MINIMUM", "Mul": "MUL", "PRelu": "PRELU", "Sub": "SUB"}
REDUCTIONS = {"ReduceMax": "REDUCE_MAX", "ReduceMean": "MEAN", "ReduceMin": "REDUCE_MIN", "ReduceSum": "SUM"}
CLAMPS: dict[tuple[float, float], str] = {
    (0, math.inf): "RELU",
    (-1, 1): "RELU_N1_TO_1",
    (0, 6): "RELU6",
    (0, 1): "RELU_0_TO_1",
}
CLAMP_LIMITS = {code: limits for limits, code in CLAMPS.items()}
# These are the numbers that the option `fusedActivationFunction` has for each pair of limits.
FUSED_CLAMPS: dict[tuple[float, float], int] = {(0, math.inf): 1, (-1, 1): 2, (0, 6): 3}
# The first version of each operator that takes int8, where that is not 2.
INT8_VERSIONS = {
    **dict.fromkeys(("DEPTH_TO_SPACE", "ELU", "HARD_SWISH", "LEAKY_RELU", "PRELU", "QUANTIZE", "RELU_0_TO_1"), 1),
    **dict.fromkeys(("CEIL", "COS", "FLOOR", "RELU_N1_TO_1", "RESHAPE", "ROUND", "SIN"), 1),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "MUL", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TILE"), 3),
    "FULLY_CONNECTED": 5,
    "TRANSPOSE_CONV": 3,
}
