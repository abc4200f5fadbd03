"""Quantize a planned graph, and write it as int8 TFLite."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from inlay.backends.micro.encodings import NoRangeError, as_int8, centred_copies, choose_encodings
from inlay.backends.micro.layers import is_layer, kept_weight, round_layer
from inlay.backends.micro.loader import Int8Layout
from inlay.errors import InputError
from inlay.graph.encodings import Encoding
from inlay.graph.layout import is_fully_connected
from inlay.graph.quantized import Int8Parameters
from inlay.graph.values import GIVEN_WEIGHT, name_of, operand, origin
from inlay.load.recipe import Recipe
from inlay.place.plan import Plan
from inlay.place.stages import count_partitions
from inlay.quantize.policy import GIVE_DATA, QuantPolicy
from inlay.results import Placement, Precision
from inlay.targets.spec import Chip
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.write import write_tflite


@dataclass(frozen=True)
class Int8Policy(QuantPolicy):
    keeps_given_integers = True

    chip: Chip
    tied_operators: frozenset[str] = frozenset()  # beyond TFLite's own, whose result must have its operand's encoding
    centres_products: bool = False  # Both sides of a product of two activations need a zero point of 0.

    def precisions(self, recipe: Recipe, *, has_ranges: bool) -> tuple[Precision, ...]:
        if recipe.precision not in ("auto", "w8a8") or recipe.min_sqnr is not None:
            raise InputError(f"{self.chip.name} is built for at w8a8 only.", "leave out --precision and --min-sqnr")
        if recipe.nodes or recipe.cut.at:
            raise InputError(
                f"the compiler of {self.chip.name} takes one int8 file, and places each operator itself.",
                'leave [[nodes]] and the cut\'s "at" out of the recipe',
            )
        return ("w8a8",)

    def unmet_by(self, graph: ir.Graph, given: Mapping[str, Encoding]) -> Iterator[str]:
        for node in graph:
            if node.op_type in self.tied_operators:
                if given.get(name_of(operand(node))) != given.get(name_of(node.outputs[0])):
                    yield f"the result of a {node.op_type} must have its operand's scale and zero point"
            elif self.centres_products and node.op_type == "MatMul" and not is_fully_connected(node):
                sides = (given.get(name_of(operand(node, index))) for index in (0, 1))
                if any(side and as_int8(side).zero_point for side in sides):
                    yield "both sides of a product of two activations need a zero point of 0"

    def parameters(self, plan: Plan) -> Int8Parameters:
        graph = plan.graph
        given = plan.component.encodings
        products = [node for node in graph if node.op_type == "MatMul" and not is_fully_connected(node)]
        centred = [(node, index) for node in products for index in (0, 1) if self.centres_products]
        try:
            encodings = choose_encodings(graph, plan.ranges, given, self.tied_operators, centred)
        except NoRangeError as error:
            raise InputError(f"{self.chip.name} computes in int8, and {error.cause}", GIVE_DATA) from None
        layers = {}
        for node in filter(is_layer, graph):
            scales = (float(encodings[name_of(value)].scale) for value in (operand(node), node.outputs[0]))
            layers[name_of(node)] = round_layer(node, *scales)
        by_tensor = {name: encoding.parameters for name, encoding in encodings.items()}
        return Int8Parameters(by_tensor, layers, {} if given else centred_copies(centred, encodings))


def write_int8_file(plan: Plan, policy: Int8Policy, path: Path) -> tuple[Int8Layout, Placement]:
    """Write the file. Its placement is the rules', until a compiler has spoken."""
    written = write_tflite(plan.graph, policy.parameters(plan), keeps_edges=plan.component.is_tflite)
    path.write_bytes(to_bytes(written.file))
    origins = {
        operator.outputs[0].name: (origin(node), plan.component.operators.get(origin(node), node.op_type))
        for operator, node in written.nodes.items()
    }
    on_npu = sum(bool(plan.decisions[node].precisions) for node in written.nodes.values())
    fallbacks = tuple(plan.fallbacks())
    placement = Placement(on_npu, len(fallbacks), count_partitions(plan.stages()), fallbacks)
    return Int8Layout(channels_last=written.channels_last, origins=origins), placement


def requantized(plan: Plan) -> Iterator[str]:
    """Warnings for a model that came quantized in a way that int8 TFLite cannot hold."""
    if wide := [name for name, encoding in plan.component.encodings.items() if encoding.bits > 8]:
        yield f'{len(wide):,} tensors, such as "{wide[0]}", had 16 bits. They keep their ranges, at 8 bits.'
    given = [node for node in filter(is_layer, plan.graph) if operand(node, 1).meta.get(GIVEN_WEIGHT)]
    if changed := [origin(node) for node in given if kept_weight(node) is None]:
        yield f'{len(changed):,} layers, such as "{changed[0]}", had no symmetric int8 weights, and were rounded again.'
