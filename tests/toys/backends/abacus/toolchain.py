"""The toy vendor's rules, quantization policy and compiler."""

import zlib

import onnx

from inlay.backends.onnx_toolchain import OnnxToolchain
from inlay.backends.toolchain import Compiled, Estimates
from inlay.bundle.manifest import Compilation, StoredPlacement
from inlay.errors import InputError
from inlay.graph.encodings import Encoding
from inlay.graph.operators import data_inputs
from inlay.graph.values import constant, dims, operand
from inlay.quantize.policy import QuantPolicy
from inlay.quantize.qdq import NodeForms, Scheme
from inlay.quantize.rounding import round_weight
from inlay.results import GraphEstimate
from inlay.targets.gates import gates
from inlay.targets.rule import RuleSet, rule

OPERATORS = {"Add", "MatMul", "Relu", "Reshape", "Transpose"}


@rule("MatMul", "A matrix may have one input for each rod.", "use a larger abacus")
def enough_rods(node, target, precision):
    inputs = dims(operand(node))[-1]
    return f"it has {inputs}, and there are {target.rods}" if inputs > target.rods else None


class Int8Only(QuantPolicy):
    def precisions(self, recipe, *, has_ranges):
        if not has_ranges:
            raise InputError("an abacus counts in whole numbers.", "add --calibration")
        return ("w8a8",)


class Beads(Scheme):
    def __init__(self, plan):
        self._ranges = plan.ranges
        self._on_npu = plan.precisions()

    def forms(self, node, clamp, made_in):
        if node.name not in self._on_npu:
            return NodeForms({}, {})
        reads = {index: self._held(value) for index, value in data_inputs(node)}
        return NodeForms(reads, {0: self._held(node.outputs[0])})

    def _held(self, value):
        array = constant(value)
        return Encoding.unsigned(8, *self._ranges[value.name]) if array is None else round_weight(array, None)


class AbacusToolchain(OnnxToolchain):
    portable_form = "ONNX for an abacus"
    binary_suffix = ".rods"
    policy = Int8Only()

    def __init__(self, chip):
        super().__init__(chip)
        self.rules = RuleSet(
            chip, gates(OPERATORS, "An abacus has no such operator."), [enough_rods], 4, "The bead counter"
        )

    def scheme(self, plan):
        return Beads(plan)

    def compile(self, draft, manifest, feeds):
        for binary, stages in manifest.binaries.items():
            draft.add(binary, "compiled").write_text(" ".join(stage.compiled for stage in stages))
            for stage in stages:
                graph = onnx.load(draft.folder / stage.portable).SerializeToString()
                draft.add(stage.compiled, "compiled").write_bytes(zlib.compress(graph))
        placement = StoredPlacement(npu_nodes=sum(manifest.changes.operators.values()), cpu_nodes=0)
        return Compiled(
            manifest.changed(compiled=Compilation(tools={}, placement=placement, bytes_saved_by_sharing=None))
        )

    def estimate(self, bundle):
        cycles = sum(bundle.manifest.changes.operators.values())
        estimates = dict.fromkeys(bundle.manifest.components, GraphEstimate(None, cycles, None, 0))
        return Estimates(estimates, tuple(bundle.manifest.binaries), "One cycle an operator. Nothing was run.")
