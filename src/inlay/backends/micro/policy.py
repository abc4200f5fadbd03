"""How a graph is quantized for a microcontroller: int8 weights, and activations of 8 bits or, on some chips, 16."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from inlay.backends.micro.encodings import (
    Constraints,
    NoRangeError,
    Operands,
    as_int8,
    centred_copies,
    choose_encodings,
)
from inlay.backends.micro.layers import float_layer, is_layer, round_layer
from inlay.backends.micro.widths import node_widths, variables_of
from inlay.component import Component
from inlay.errors import InputError
from inlay.graph.encodings import Encoding
from inlay.graph.layout import is_fully_connected
from inlay.graph.parts import joining_nodes
from inlay.graph.quantized import Int8Parameters
from inlay.graph.values import is_passed_through, name_of, operand, operands, origin
from inlay.load.recipe import Recipe
from inlay.place.logarithms import leave_wide_logarithms_to_the_cpu, logarithms_open_to_samples
from inlay.place.plan import Plan
from inlay.quantize.compensation import compensate
from inlay.quantize.policy import GIVE_DATA, QuantPolicy
from inlay.quantize.wide_ranges import ONE_SCALE, joins_of_unlike_parts, joins_open_to_samples
from inlay.results import Precision
from inlay.targets.rule import Objection
from inlay.targets.spec import Chip
from inlay.tflite.kept import has_integers, is_quantized_throughout, layer_types
from inlay.tflite.state import Variable
from inlay.tflite.write import WrittenTflite, write_tflite
from inlay.tflite.writer import IN_FLOAT


@dataclass(frozen=True)
class Int8Policy(QuantPolicy):
    keeps_given_integers = True

    chip: Chip
    # The result of each of these operators must have its operand's encoding, though TFLite itself does not ask that.
    tied_operators: frozenset[str] = frozenset()
    # Both sides of a product of two activations need a zero point of 0.
    centres_products: bool = False
    # These operators can have int16 activations.
    with_16_bits: frozenset[str] = frozenset()
    # The NPU takes the layers of a quantized file in these types.
    layer_types: frozenset[str] = frozenset({"int8"})
    # The operators on the CPU then run on LiteRT, and not on TensorFlow Lite Micro, which has far fewer kernels.
    runs_linux: bool = False

    def precisions(self, recipe: Recipe, *, has_ranges: bool) -> tuple[Precision, ...]:
        if not self.with_16_bits and (recipe.precision not in ("auto", "w8a8") or recipe.min_sqnr is not None):
            raise InputError(f"{self.chip.name} is built for at w8a8 only.", "leave out --precision and --min-sqnr")
        if recipe.precision not in ("auto", "w8a8", "w8a16"):
            raise InputError(f"{self.chip.name} is built for at w8a8 or w8a16 only.", "leave out --precision")
        if recipe.nodes or recipe.cut.at:
            raise InputError(
                f"the compiler of {self.chip.name} takes one int8 file, and places each operator itself.",
                'leave [[nodes]] and the cut\'s "at" out of the recipe',
            )
        if recipe.precision == "auto" and self.with_16_bits:
            return ("w8a16", "w8a8")  # The last holds, for any node to which `auto` gives no other.
        if recipe.precision == "w8a16":
            return ("w8a16",)
        return ("w8a8",)

    def has_higher_precision(self, used: Collection[str]) -> bool:
        # Where any node has 16 bits, those that still have 8 need no more, or can have no more.
        return bool(self.with_16_bits) and "w8a16" not in used

    def types_for(self, plan: Plan) -> frozenset[str]:
        """Those of `layer_types` that the build's precision allows."""
        if "w8a16" in plan.requests.default:
            return self.layer_types
        return self.layer_types - {"int16"}

    def can_keep(self, component: Component, types: frozenset[str]) -> bool:
        """Whether the component is a whole TFLite file that came quantized, and to those types."""
        file = component.tflite
        if file is None or not component.is_whole:
            return False
        return has_integers(file) and layer_types(file) <= {*types, "float32"}

    def keeps(self, component: Component, types: frozenset[str]) -> bool:
        """Whether it goes to the compiler with its own operators, as there is nothing left to quantize."""
        file = component.tflite
        return file is not None and self.can_keep(component, types) and is_quantized_throughout(file)

    def needs_ranges(self, plan: Plan) -> bool:
        return not self.keeps(plan.component, self.types_for(plan))

    def settle(self, plan: Plan, *, has_data: bool) -> None:
        """An output that joins unlike parts is joined in float, so that each part keeps a scale of its own."""
        if self.needs_ranges(plan):
            leave_wide_logarithms_to_the_cpu(plan)
        joins: set[ir.Node] = set()
        for output in plan.graph.outputs:
            joins.update(joining_nodes(output))
        unlike_joins = joins.intersection(joins_of_unlike_parts(plan.graph, plan.ranges, ()))
        without_encodings = [node for node in unlike_joins if node.outputs[0].name not in plan.component.encodings]
        if without_encodings:
            plan.keep_on_the_cpu(without_encodings, Objection(ONE_SCALE, ""))
            plan.decide()

    def open_to_samples(self, plan: Plan) -> list[ir.Node]:
        if not self.needs_ranges(plan):
            return []
        return logarithms_open_to_samples(plan) + joins_open_to_samples(plan)

    def unmet_by(self, graph: ir.Graph, given: Mapping[str, Encoding]) -> Iterator[str]:
        for node in graph:
            if is_layer(node) and name_of(operand(node)) in given:
                dtype = given[name_of(operand(node))].zero_point.dtype.name
                if dtype not in self.layer_types:
                    yield f"a layer cannot have {dtype} activations"
            elif node.op_type in self.tied_operators:
                if given.get(name_of(operand(node))) != given.get(name_of(node.outputs[0])):
                    yield f"the result of a {node.op_type} must have its operand's scale and zero point"
            elif self.centres_products and _multiplies_activations(node) and _has_an_uncentred_side(node, given):
                yield "both sides of a product of two activations need a zero point of 0"

    def fit_weights(self, plans: Sequence[Plan]) -> None:
        compensate(plans)

    def quantized(self, plan: Plan) -> WrittenTflite:
        return write_tflite(plan.graph, self._parameters(plan), plan.component.tflite)

    def _parameters(self, plan: Plan) -> Int8Parameters:
        if "int16" in self.types_for(plan):
            widths = node_widths(plan, self.with_16_bits)
            given: Mapping[str, Encoding] = plan.component.encodings
        else:
            widths = node_widths(plan, ())
            given = _given_encodings_for_8_bits(plan)
        centred = self._centred_operands(plan.graph)
        in_float = {node for node, bits in widths.items() if bits == IN_FLOAT}
        constraints = Constraints(given, self.tied_operators, _values_by_variable(plan), centred, in_float)

        encodings = {}
        try:
            for bits in {8, *widths.values()} - {IN_FLOAT}:
                encodings[bits] = choose_encodings(plan.graph, plan.ranges_for(bits), constraints, bits)
        except NoRangeError as error:
            raise NoRangeError(f"{self.chip.name} computes in int8, and {error.cause}", GIVE_DATA) from None

        layers = {}
        for node in plan.graph:
            if is_layer(node) and node in in_float:
                layers[name_of(node)] = float_layer(node)
            elif is_layer(node):
                bits = widths[node]
                input_scale = float(encodings[bits][name_of(operand(node))].scale)
                output_scale = float(encodings[bits][name_of(node.outputs[0])].scale)
                layers[name_of(node)] = round_layer(node, input_scale, output_scale, bits)

        bits_by_node = {name_of(node): bits for node, bits in widths.items()}
        parameters = {}
        for bits, by_tensor in encodings.items():
            parameters[bits] = {name: encoding.parameters for name, encoding in by_tensor.items()}
        operand_copies = {}
        if not plan.component.came_quantized:
            operand_copies = centred_copies(centred, encodings[8])
        return Int8Parameters(bits_by_node, parameters, layers, operand_copies)

    def _centred_operands(self, graph: ir.Graph) -> Operands:
        """The operands that need a zero point of 0."""
        if not self.centres_products:
            return []
        centred = []
        for node in graph:
            if _multiplies_activations(node):
                centred += [(node, 0), (node, 1)]
        return centred


def _multiplies_activations(node: ir.Node) -> bool:
    return node.op_type == "MatMul" and not is_fully_connected(node)


def _has_an_uncentred_side(product: ir.Node, given: Mapping[str, Encoding]) -> bool:
    for value in operands(product):
        encoding = given.get(name_of(value))
        if encoding is not None and as_int8(encoding).zero_point != 0:
            return True
    return False


def _given_encodings_for_8_bits(plan: Plan) -> dict[str, Encoding]:
    """The model's own encodings, but for wider ones whose tensors have been measured.

    A 16-bit range is usually far wider than its values, which 8 bits cannot afford.
    """
    encodings = {}
    for name, encoding in plan.component.encodings.items():
        if encoding.bits == 8 or name not in plan.ranges:
            encodings[name] = encoding
    return encodings


def _values_by_variable(plan: Plan) -> list[list[ir.Value]]:
    """For each variable that is quantized, the values of the nodes that read or assign it."""
    variables = variables_of(plan)
    values: dict[Variable, list[ir.Value]] = defaultdict(list)
    for node in plan.graph:
        if is_passed_through(node) and origin(node) in variables:
            values[variables[origin(node)]] += [*operands(node), *node.outputs]
    return list(values.values())
