"""How a graph is quantized for a microcontroller: int8 weights, and activations of 8 bits or, on some chips, 16."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from inlay import progress
from inlay.backends.micro.encodings import Constraints, NoRangeError, as_int8, centred_copies, choose_encodings
from inlay.backends.micro.layers import is_layer, round_layer
from inlay.backends.micro.widths import node_widths
from inlay.backends.tflite_runtimes.choice import open_tflite
from inlay.backends.tflite_runtimes.session import MissingKernelError
from inlay.errors import InputError
from inlay.graph.encodings import Encoding
from inlay.graph.layout import is_fully_connected
from inlay.graph.parts import joining_nodes
from inlay.graph.quantized import Int8Parameters
from inlay.graph.tensors import fed_as
from inlay.graph.values import is_passed_through, name_of, operand, operands, origin
from inlay.load.recipe import Recipe
from inlay.measures import Tally
from inlay.place.plan import ON_THE_CPU, Plan
from inlay.program import Component
from inlay.quantize.compare import Scorer
from inlay.quantize.compensation import compensate
from inlay.quantize.judge import judge
from inlay.quantize.policy import GIVE_DATA, QuantPolicy
from inlay.quantize.wide_ranges import ONE_SCALE, joins_of_unlike_parts
from inlay.results import Precision
from inlay.targets.rule import Objection
from inlay.targets.spec import Chip
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.for_tflm import for_tflm
from inlay.tflite.kept import has_integers, is_quantized_throughout, layer_types
from inlay.tflite.state import Variable, quantizable_variables
from inlay.tflite.write import WrittenTflite, write_tflite
from inlay.tflite.writer import IN_FLOAT

_WORTH_16_BITS_DB = 3.0  # They cost about twice the cycles and the SRAM.


@dataclass(frozen=True)
class Int8Policy(QuantPolicy):
    keeps_given_integers = True

    chip: Chip
    tied_operators: frozenset[str] = frozenset()  # beyond TFLite's own, whose result must have its operand's encoding
    centres_products: bool = False  # Both sides of a product of two activations need a zero point of 0.
    with_16_bits: frozenset[str] = frozenset()  # the operators that can have int16 activations
    layer_types: frozenset[str] = frozenset({"int8"})  # in which the NPU takes the layers of a quantized file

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
            return ("w8a16", "w8a8")  # The last holds, unless `choose_widths` finds it too coarse.
        return ("w8a16",) if recipe.precision == "w8a16" else ("w8a8",)

    def has_higher_precision(self, used: Collection[str]) -> bool:
        # A model gets 16 bits as a whole, so any node that still has 8 can have no more.
        return bool(self.with_16_bits) and "w8a16" not in used

    def types_for(self, plan: Plan) -> frozenset[str]:
        """Those of `layer_types` that the build's precision allows."""
        return self.layer_types if "w8a16" in plan.requests.default else self.layer_types - {"int16"}

    def can_keep(self, component: Component, types: frozenset[str]) -> bool:
        """Whether the component is a whole TFLite file that came quantized, and to those types."""
        file = component.tflite
        return bool(file and component.is_whole and has_integers(file) and layer_types(file) <= {*types, "float32"})

    def keeps(self, component: Component, types: frozenset[str]) -> bool:
        """Whether it goes to the compiler with its own operators, as there is nothing left to quantize."""
        return bool(component.tflite and self.can_keep(component, types) and is_quantized_throughout(component.tflite))

    def needs_ranges(self, plan: Plan) -> bool:
        return not self.keeps(plan.component, self.types_for(plan))

    def settle(self, plan: Plan, *, has_data: bool) -> None:
        """An output that joins unlike parts is joined in float, so that each part keeps a scale of its own."""
        joins = {node for output in plan.graph.outputs for node in joining_nodes(output)}
        unlike = joins.intersection(joins_of_unlike_parts(plan.graph, plan.ranges, ()))
        if free := [node for node in unlike if node.outputs[0].name not in plan.component.encodings]:
            plan.keep_on_the_cpu(free, Objection(ONE_SCALE, ""))
            plan.decide()

    def unmet_by(self, graph: ir.Graph, given: Mapping[str, Encoding]) -> Iterator[str]:
        for node in graph:
            if is_layer(node) and (own := given.get(name_of(operand(node)))):
                if own.zero_point.dtype.name not in self.layer_types:
                    yield f"a layer cannot have {own.zero_point.dtype.name} activations"
            elif node.op_type in self.tied_operators:
                if given.get(name_of(operand(node))) != given.get(name_of(node.outputs[0])):
                    yield f"the result of a {node.op_type} must have its operand's scale and zero point"
            elif self.centres_products and node.op_type == "MatMul" and not is_fully_connected(node):
                sides = (given.get(name_of(operand(node, index))) for index in (0, 1))
                if any(side and as_int8(side).zero_point for side in sides):
                    yield "both sides of a product of two activations need a zero point of 0"

    def choose_widths(self, plans: Sequence[Plan], goal_db: float | None) -> list[str]:
        """Take 16 bits where 8 give a poor verdict, or miss the goal, and 16 do clearly better."""
        warnings = []
        compensate([plan for plan in plans if plan.requests.default == ("w8a16",)])
        for plan in plans:
            component = plan.component
            if len(plan.requests.default) == 1 or not component.samples or component.encodings:
                continue
            wide = replace(plan, widths=dict.fromkeys(map(name_of, plan.graph), "w8a16"))
            with progress.step("try each precision"):
                try:
                    is_poor, decibels = self._tried(plan, goal_db)
                except MissingKernelError:
                    continue
                if is_poor:
                    compensate([wide])
                if is_poor and (wide_decibels := self._tried(wide, goal_db)[1]) >= decibels + _WORTH_16_BITS_DB:
                    plan.widths = wide.widths
                    warnings.append(
                        f"{component.name} has 16-bit activations, at {wide_decibels:.1f} dB, as 8 bits gave only "
                        f"{decibels:.1f} dB. Firmware must feed it int16; --precision w8a8 keeps to 8 bits."
                    )
                    decibels = wide_decibels
            if goal_db is not None and decibels < goal_db:
                warnings.append(f"{component.name} falls short of the {goal_db:g} dB wanted: it has {decibels:.1f} dB.")
        return warnings

    def _tried(self, plan: Plan, goal_db: float | None) -> tuple[bool, float]:
        """Whether the planned file does poorly on the samples that will close the build, and its least SQNR."""
        component = plan.component
        assert component.samples is not None
        assert component.survey is not None
        original = component.open_reference()
        written = self.quantized(plan)
        session = open_tflite(
            component.name, to_bytes(for_tflm(written.file)), written.channels_last, component.outputs
        )
        scorer = Scorer(component)
        tally = Tally(component.measure) if component.measure else None
        samples = plan.affordable_samples(component.samples, *ON_THE_CPU)
        for sample in samples:
            expected = original(sample)
            run = session.run(fed_as(session.input_shapes, sample))
            ours = {spec.name: spec.shaped(run[spec.name]) for spec in component.outputs}
            scorer.add(sample, ours, expected)
            if tally:
                tally.add(sample, ours, expected)
        scores = scorer.scores()
        decibels = min(score.sqnr_db for score in scores)
        if goal_db is not None:
            return decibels < goal_db, decibels
        return judge(scores, "cpu", len(samples), component.survey, "", tally).is_a_fault, decibels

    def quantized(self, plan: Plan) -> WrittenTflite:
        return write_tflite(plan.graph, self._parameters(plan), plan.component.tflite)

    def _parameters(self, plan: Plan) -> Int8Parameters:
        graph = plan.graph
        given = plan.component.encodings
        has_16_bits = "int16" in self.types_for(plan)
        widths = node_widths(plan, self.with_16_bits if has_16_bits else ())
        if not has_16_bits:  # A 16-bit range is usually far wider than its values, which 8 bits cannot afford.
            given = {name: each for name, each in given.items() if each.bits == 8 or name not in plan.ranges}
        products = [node for node in graph if node.op_type == "MatMul" and not is_fully_connected(node)]
        centred = [(node, index) for node in products for index in (0, 1) if self.centres_products]
        in_float = {node for node, bits in widths.items() if bits == IN_FLOAT}
        rules = Constraints(given, self.tied_operators, _values_of_each_variable(plan), centred, in_float)
        try:
            encodings = {
                bits: choose_encodings(graph, plan.ranges, rules, bits) for bits in {8, *widths.values()} - {IN_FLOAT}
            }
        except NoRangeError as error:
            raise NoRangeError(f"{self.chip.name} computes in int8, and {error.cause}", GIVE_DATA) from None
        layers = {}
        for node in filter(is_layer, graph):
            before, after = (float(encodings[widths[node]][name_of(v)].scale) for v in (operand(node), node.outputs[0]))
            layers[name_of(node)] = round_layer(node, before, after, widths[node])
        return Int8Parameters(
            {name_of(node): bits for node, bits in widths.items()},
            {bits: {name: each.parameters for name, each in found.items()} for bits, found in encodings.items()},
            layers,
            {} if given else centred_copies(centred, encodings[8]),
        )


def _values_of_each_variable(plan: Plan) -> list[list[ir.Value]]:
    variables = quantizable_variables(plan.component.tflite) if plan.component.tflite else {}
    values: dict[Variable, list[ir.Value]] = defaultdict(list)
    for node in filter(is_passed_through, plan.graph):
        if variable := variables.get(origin(node)):
            values[variable] += [*operands(node), *node.outputs]
    return list(values.values())
