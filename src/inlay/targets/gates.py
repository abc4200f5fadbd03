"""The first questions for any chip: whether a node can be judged at all, and whether its operator is there."""

from collections.abc import Sequence, Set
from dataclasses import replace

import onnx_ir as ir

from inlay.graph.builder import OPSET
from inlay.graph.infer import has_definition, is_known
from inlay.graph.operators import is_standard, setting_inputs
from inlay.graph.opsets import newer_than
from inlay.graph.tensors import spelled
from inlay.graph.values import is_static, operands, results
from inlay.results import Precision
from inlay.targets.rule import Rule, rule
from inlay.targets.spec import Chip

_REPAIRS = {
    "activations": "Acos Celu Cosh Elu Erf HardSigmoid Mish Reciprocal Selu Sinh Softplus Softsign Swish "
    "ThresholdedRelu",
    "attention": "Attention",
    "average_pool": "LpPool",
    "batch_norm": "BatchNormalization",
    "cumsum": "CumSum",
    "einsum": "Einsum",
    "gather_nd": "GatherND",
    "norm_axes": "GroupNormalization InstanceNormalization",
    "rank": "Expand",
    "recurrence": "GRU LSTM RNN",
    "reductions": "GlobalLpPool LogSoftmax LpNormalization ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
    "ReduceProd ReduceSumSquare",
    "spelled_norm": "LayerNormalization RMSNormalization",
    "stft": "STFT",
    "trilu": "Trilu",
    "variadic": "Max Mean Min Sum",
}
_ALSO = {"Sigmoid": "activations", "HardSwish": "activations", "AveragePool": "average_pool", "Resize": "resize"}
_FUSED = (
    "BiasAdd BiasGelu BiasSplitGelu EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul Gelu QuickGelu "
    "SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization"
)
IN_OTHERS = "write it with supported operators before exporting, or cut the model there"


def equivalent_form(op_type: str) -> str | None:
    """The repair that writes this operator with others, if there is one."""
    return next((repair for repair, names in _REPAIRS.items() if op_type in names.split()), _ALSO.get(op_type))


def by_repair(general: Rule) -> list[Rule]:
    """One rule for each group of operators that a rewrite spells out, and one for the rest."""
    groups = {repair: general.operators & set(names.split()) for repair, names in _REPAIRS.items()}
    rest = general.operators.difference(*groups.values())
    split = [replace(general, repair=repair, operators=names) for repair, names in groups.items() if names]
    return [*split, *([replace(general, operators=rest)] if rest else [])]


@rule((), "Inlay does not know this operator.", "export it with standard operators, or cut it out")
def unknown_operator(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    return None if is_known(node) else f'it is {node.op_type}, of the domain "{node.domain or "ai.onnx"}"'


@rule((), "The NPU needs every size fixed when it compiles.", "leave it, or give it a fixed length, as TopK has")
def dynamic_shape(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    for value in (*operands(node), *results(node)):
        if not is_static(value):
            sizes = None if value.shape is None else [size if isinstance(size, int) else None for size in value.shape]
            return f'"{value.name}" has shape {spelled(sizes)}, which only a run can tell'
    return None


@rule(_FUSED, "ONNX Runtime fused this operator for CPUs and GPUs.", "export without its optimizer", repair="fused")
def fused_operator(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    return None if node.op_type == "Gelu" and is_standard(node) else f"it is {node.op_type}"


@rule("Attention MultiHeadAttention", fused_operator.sentence, fused_operator.advice, repair="attention")
def fused_attention(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    return None if is_standard(node) else f"it is {node.op_type}"


@rule((), f"Inlay knows this operator as opset {OPSET} defines it.", f"export the model with opset {OPSET}")
def newer_form(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    opset = node.graph.opset_imports.get("", OPSET) if node.graph else OPSET
    return newer_than(node, OPSET, opset) if opset > OPSET and is_standard(node) else None


@rule("Attention", newer_form.sentence, newer_form.advice, repair="attention")
def newer_attention(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    return newer_form.test(node, target, precision)


@rule((), "Axes, sizes and other settings must be constants.", "export it with constant settings")
def constant_settings(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    settings = () if node.op_type == "Clip" else setting_inputs(node)  # Its limits have a repair.
    return next((f'"{value.name}" is computed' for value in settings if value.const_value is None), None)


def gates(supported: Set[str], sentence: str, untried: Sequence[Rule] = ()) -> list[Rule]:
    """The gates of a chip. `sentence` says that an operator is not among the `supported`."""

    @rule(set(" ".join(_REPAIRS.values()).split()) - supported, sentence, IN_OTHERS)
    def missing_operator(node: ir.Node, target: Chip, precision: Precision) -> str | None:
        return f"it is {node.op_type}"

    @rule((), sentence, IN_OTHERS, repair="definition")
    def composite_operator(node: ir.Node, target: Chip, precision: Precision) -> str | None:
        return f"it is {node.op_type}" if node.op_type not in supported and has_definition(node) else None

    @rule((), sentence, IN_OTHERS)
    def other_operator(node: ir.Node, target: Chip, precision: Precision) -> str | None:
        return None if node.op_type in supported and is_standard(node) else f"it is {node.op_type}"

    first = unknown_operator, dynamic_shape, fused_operator, fused_attention, *untried
    return [
        *first,
        *by_repair(missing_operator),
        composite_operator,
        other_operator,
        newer_attention,
        newer_form,
        constant_settings,
    ]
