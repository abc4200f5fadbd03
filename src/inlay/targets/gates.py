"""The first questions for any chip: whether a node can be judged at all, and whether its operator is there."""

from collections.abc import Sequence, Set
from dataclasses import replace

import onnx_ir as ir

from inlay.graph.builder import OPSET
from inlay.graph.infer import has_definition, is_known
from inlay.graph.operators import is_standard, setting_inputs
from inlay.graph.opsets import newer_than
from inlay.graph.tensors import spelled
from inlay.graph.values import is_static, known_sizes, operands, results
from inlay.results import Precision
from inlay.targets.rule import Rule, rule
from inlay.targets.spec import Chip

# Each of these repairs spells out these operators for a chip that lacks them.
_REPAIRS = {
    "activations": "Acos Celu Cosh Elu Erf HardSigmoid Mish Reciprocal Selu Sinh Softplus Softsign Swish "
    "ThresholdedRelu",
    "attention": "Attention",
    "average_pool": "LpPool",
    "batch_norm": "BatchNormalization",
    "col2im": "Col2Im",
    "cumsum": "CumSum",
    "einsum": "Einsum",
    "gather_nd": "GatherND",
    "norm_axes": "GroupNormalization InstanceNormalization",
    "pixel_shuffle": "DepthToSpace SpaceToDepth",
    "rank": "Expand",
    "recurrence": "GRU LSTM RNN",
    "reductions": "GlobalLpPool LogSoftmax LpNormalization ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
    "ReduceProd ReduceSumSquare",
    "scatter": "ScatterElements ScatterND",
    "spelled_norm": "LayerNormalization RMSNormalization",
    "stft": "STFT",
    "trilu": "Trilu",
    "variadic": "Max Mean Min Sum",
}
# These operators have an equivalent form too, which is tried when the emulator computes one of them wrongly.
_OTHER_FORMS = {
    "Sigmoid": "activations",
    "HardSwish": "activations",
    "AveragePool": "average_pool",
    "Resize": "resize",
}
_FUSED = (
    "BiasAdd BiasGelu BiasSplitGelu EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul Gelu QuickGelu "
    "SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization "
    "ExpandDims GridSample TransposeMatMul"
)
IN_OTHERS = "write it with supported operators before exporting, or cut the model there"


def equivalent_form(op_type: str) -> str | None:
    """The repair that writes this operator with others, if there is one."""
    for repair, names in _REPAIRS.items():
        if op_type in names.split():
            return repair
    return _OTHER_FORMS.get(op_type)


def by_repair(general: Rule) -> list[Rule]:
    """One rule for each group of operators that a rewrite spells out, and one for the rest."""
    rules = []
    rest = general.operators
    for repair, names in _REPAIRS.items():
        operators = general.operators & set(names.split())
        if operators:
            rules.append(replace(general, repair=repair, operators=operators))
            rest -= operators
    if rest:
        rules.append(replace(general, operators=rest))
    return rules


@rule((), "Inlay does not know this operator.", "export it with standard operators, or cut it out")
def unknown_operator(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if is_known(node):
        return None
    domain = node.domain or "ai.onnx"
    return f'it is {node.op_type}, of the domain "{domain}"'


@rule((), "The NPU needs every size fixed when it compiles.", "leave it, or give it a fixed length, as TopK has")
def dynamic_shape(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    for value in (*operands(node), *results(node)):
        if not is_static(value):
            return f'"{value.name}" has shape {spelled(known_sizes(value))}, which only a run can tell'
    return None


@rule(_FUSED, "ONNX Runtime fused this operator for CPUs and GPUs.", "export without its optimizer", repair="fused")
def fused_operator(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if node.op_type in ("Gelu", "GridSample") and is_standard(node):
        return None
    return f"it is {node.op_type}"


@rule("Attention MultiHeadAttention", fused_operator.sentence, fused_operator.advice, repair="attention")
def fused_attention(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if is_standard(node):
        return None
    return f"it is {node.op_type}"


@rule("RotaryEmbedding", fused_operator.sentence, fused_operator.advice, repair="rotary")
def fused_rotary(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    return fused_attention.test(node, target, precision)


@rule((), f"Inlay knows this operator as opset {OPSET} defines it.", f"export the model with opset {OPSET}")
def newer_form(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    if node.graph is None or not is_standard(node):
        return None
    opset = node.graph.opset_imports.get("", OPSET)
    if opset <= OPSET:
        return None
    return newer_than(node, OPSET, opset)


@rule("Attention", newer_form.sentence, newer_form.advice, repair="attention")
def newer_attention(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    return newer_form.test(node, target, precision)


@rule((), "Axes, sizes and other settings must be constants.", "export it with constant settings")
def constant_settings(node: ir.Node, target: Chip, precision: Precision) -> str | None:
    # A Clip whose limits are computed has a repair.
    if node.op_type == "Clip":
        return None
    for value in setting_inputs(node):
        if value.const_value is None:
            return f'"{value.name}" is computed'
    return None


def gates(supported: Set[str], sentence: str, untried: Sequence[Rule] = ()) -> list[Rule]:
    """The gates of a chip, in the order in which they are asked.

    `sentence` says that an operator is not among the `supported`. The chip's own `untried` rules come before the
    gates that say so.
    """
    repairable: set[str] = set()
    for names in _REPAIRS.values():
        repairable.update(names.split())

    @rule(repairable - supported, sentence, IN_OTHERS)
    def missing_operator(node: ir.Node, target: Chip, precision: Precision) -> str | None:
        return f"it is {node.op_type}"

    @rule((), sentence, IN_OTHERS, repair="definition")
    def composite_operator(node: ir.Node, target: Chip, precision: Precision) -> str | None:
        if node.op_type in supported or not has_definition(node):
            return None
        return f"it is {node.op_type}"

    @rule((), sentence, IN_OTHERS)
    def other_operator(node: ir.Node, target: Chip, precision: Precision) -> str | None:
        if node.op_type in supported and is_standard(node):
            return None
        return f"it is {node.op_type}"

    return [
        unknown_operator,
        dynamic_shape,
        fused_operator,
        fused_attention,
        fused_rotary,
        *untried,
        *by_repair(missing_operator),
        composite_operator,
        other_operator,
        newer_attention,
        newer_form,
        constant_settings,
    ]
