"""Which operators the HTP has at all, and at which precisions."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from inlay.graph.infer import has_definition, is_known
from inlay.graph.operators import BROADCASTS, MOVES_DATA, UNARY, data_tensors, is_standard, setting_inputs
from inlay.graph.tensors import spelled
from inlay.graph.values import is_float, is_static, operands, results
from inlay.results import Precision
from inlay.targets.rules.rule import Rule, rule
from inlay.targets.spec import Target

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
_REPAIRS = {
    "activations": "Acos Celu Cosh Elu Erf Mish Reciprocal Selu Sinh Softsign Swish ThresholdedRelu",
    "attention": "Attention",
    "average_pool": "LpPool",
    "batch_norm": "BatchNormalization",
    "einsum": "Einsum",
    "norm_axes": "GroupNormalization",
    "recurrence": "GRU LSTM RNN",
    "reductions": "GlobalLpPool ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare",
    "stft": "STFT",
    "trilu": "Trilu",
    "variadic": "Max Mean Min Sum",
}
_FUSED = (
    "BiasAdd BiasGelu BiasSplitGelu EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul Gelu QuickGelu "
    "SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization"
)
_IN_OTHERS = "write it with supported operators before exporting, or cut the model there"


def _by_repair(general: Rule) -> list[Rule]:
    """One rule for each group of operators that a rewrite spells out, and one for the rest."""
    groups = {repair: general.operators & set(names.split()) for repair, names in _REPAIRS.items()}
    rest = general.operators.difference(*groups.values())
    split = [replace(general, repair=repair, operators=names) for repair, names in groups.items() if names]
    return [*split, *([replace(general, operators=rest)] if rest else [])]


@rule((), "Neither the NPU nor ONNX Runtime has this operator.", "export it with standard operators, or cut it out")
def unknown_operator(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return None if is_known(node) else f'it is {node.op_type}, of the domain "{node.domain or "ai.onnx"}"'


@rule((), "The NPU needs every size fixed when it compiles.", "leave it, or give it a fixed length, as TopK has")
def dynamic_shape(node: ir.Node, target: Target, precision: Precision) -> str | None:
    for value in (*operands(node), *results(node)):
        if not is_static(value):
            sizes = None if value.shape is None else [size if isinstance(size, int) else None for size in value.shape]
            return f'"{value.name}" has shape {spelled(sizes)}, which only a run can tell'
    return None


@rule(_FUSED, "ONNX Runtime fused this operator for CPUs and GPUs.", "export without its optimizer", repair="fused")
def fused_operator(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return None if node.op_type == "Gelu" and is_standard(node) else f"it is {node.op_type}"


@rule("Attention MultiHeadAttention", fused_operator.sentence, fused_operator.advice, repair="attention")
def fused_attention(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return None if is_standard(node) else f"it is {node.op_type}"


@rule(_UNTRIED, "Inlay has not proved this operator on the NPU.", "export the model in float or QDQ form, without it")
def untried_operator(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return f"it is {node.op_type}"


@rule(set(" ".join(_REPAIRS.values()).split()) - SUPPORTED, "The HTP has no such operator.", _IN_OTHERS)
def missing_operator(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return f"it is {node.op_type}"


@rule((), missing_operator.sentence, _IN_OTHERS, repair="definition")
def composite_operator(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return f"it is {node.op_type}" if node.op_type not in SUPPORTED and has_definition(node) else None


@rule((), missing_operator.sentence, _IN_OTHERS)
def other_operator(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return None if node.op_type in SUPPORTED and is_standard(node) else f"it is {node.op_type}"


@rule((), "The chip's NPU has no floating point.", "quantize the model, with --calibration")
def no_fp16(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return f"the chip is {target.name}" if precision == "fp16" and not target.fp16 else None


@rule(SUPPORTED - {"Clip"}, "Axes, sizes and other settings must be constants.", "export it with constant settings")
def constant_settings(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return next((f'"{value.name}" is computed' for value in setting_inputs(node) if value.const_value is None), None)


GATES = [
    unknown_operator,
    dynamic_shape,
    fused_operator,
    fused_attention,
    untried_operator,
    *_by_repair(missing_operator),
    composite_operator,
    other_operator,
    no_fp16,
    constant_settings,
]


@rule(
    "Attention GRU GatherND LSTM LpPool Max Mean Min Mod ReduceL2 RoiAlign STFT ScatterND Selu Sum "
    "ThresholdedRelu TopK",
    "The HTP computes this only in fp16, which the chip lacks.",
    _IN_OTHERS,
)
def needs_fp16(node: ir.Node, target: Target, precision: Precision) -> str | None:
    if target.fp16 or (node.op_type in ("Max", "Min") and (len(node.inputs) == 2 or not is_float(node.outputs[0]))):
        return None
    return f"it is {node.op_type}, and the chip is {target.name}"


@rule(
    "BatchNormalization Einsum GroupNormalization LRN ReduceLogSumExp",
    "The HTP lacks this operator at this precision.",
    _IN_OTHERS,
)
def not_quantized(node: ir.Node, target: Target, precision: Precision) -> str | None:
    has_8_bits = node.op_type in ("BatchNormalization", "Einsum", "LRN")
    return (
        None if precision == "fp16" or (precision == "w8a8" and has_8_bits) else f"it is {node.op_type} at {precision}"
    )


@rule("Asin Mean OneHot", not_quantized.sentence, "quantize it, with --calibration")
def only_quantized(node: ir.Node, target: Target, precision: Precision) -> str | None:
    return f"it is {node.op_type} at fp16" if precision == "fp16" and any(map(is_float, data_tensors(node))) else None


BY_PRECISION = [each for general in (needs_fp16, not_quantized, only_quantized) for each in _by_repair(general)]
