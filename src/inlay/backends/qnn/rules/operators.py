"""Which operators the HTP has at all, and at which precisions."""

import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
from inlay.graph.operators import BROADCASTS, MOVES_DATA, UNARY, data_tensors
from inlay.graph.values import is_float
from inlay.results import Precision
from inlay.targets.gates import IN_OTHERS, by_repair, gates
from inlay.targets.rule import rule

SUPPORTED = (UNARY | BROADCASTS | MOVES_DATA) - {"Erf", "IsInf"} | {
    *("ArgMax", "ArgMin", "Attention", "AveragePool", "BatchNormalization", "Concat", "Conv", "ConvTranspose"),
    *("CumSum", "DequantizeLinear", "Einsum", "GRU", "Gemm", "GlobalAveragePool", "GridSample", "GroupNormalization"),
    *("InstanceNormalization", "LRN", "LSTM", "LayerNormalization", "LogSoftmax", "LpNormalization", "LpPool"),
    *("MatMul", "Mean", "OneHot", "Pad", "QuantizeLinear", "RMSNormalization", "ReduceL2", "ReduceLogSumExp"),
    *("ReduceMean", "ReduceSum", "Resize", "RoiAlign", "STFT", "ScatterElements", "ScatterND", "Softmax", "Sum"),
}
# The provider has builders for these too, but no test holds them to the emulator.
_UNTRIED = (
    "Bernoulli GatherBlockQuantized GroupQueryAttention If Inverse MatMulNBits MaxRoiPool QLinearConv QLinearMatMul "
    "RandomNormalLike RandomUniformLike"
)


@rule(_UNTRIED, "Inlay has not proved this operator on the NPU.", "export the model in float or QDQ form, without it")
def untried_operator(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    return f"it is {node.op_type}"


@rule((), "The chip's NPU has no floating point.", "quantize the model, with --calibration")
def no_fp16(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if precision == "fp16" and not target.fp16:
        return f"the chip is {target.name}"
    return None


GATES = [*gates(SUPPORTED, "The HTP has no such operator.", [untried_operator]), no_fp16]


@rule(
    "Attention GRU GatherND LSTM LpPool Max Mean Min Mod ReduceL2 RoiAlign STFT ScatterND Selu Sum "
    "ThresholdedRelu TopK",
    "The HTP computes this only in fp16, which the chip lacks.",
    IN_OTHERS,
)
def needs_fp16(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if target.fp16:
        return None
    if node.op_type in ("Max", "Min") and (len(node.inputs) == 2 or not is_float(node.outputs[0])):
        return None
    return f"it is {node.op_type}, and the chip is {target.name}"


@rule(
    "BatchNormalization Einsum GroupNormalization LRN ReduceLogSumExp",
    "The HTP lacks this operator at this precision.",
    IN_OTHERS,
)
def not_quantized(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    has_8_bits = node.op_type in ("BatchNormalization", "Einsum", "LRN")
    if precision == "fp16" or (precision == "w8a8" and has_8_bits):
        return None
    return f"it is {node.op_type} at {precision}"


@rule("Asin Mean OneHot", not_quantized.sentence, "quantize it, with --calibration")
def only_quantized(node: ir.Node, target: Hexagon, precision: Precision) -> str | None:
    if precision == "fp16" and any(is_float(value) for value in data_tensors(node)):
        return f"it is {node.op_type} at fp16"
    return None


BY_PRECISION = [*by_repair(needs_fp16), *by_repair(not_quantized), *by_repair(only_quantized)]
