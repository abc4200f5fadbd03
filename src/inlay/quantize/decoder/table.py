"""One table of encodings and one store of integer weights, which all the graphs of a decoder share."""

from collections.abc import Collection, Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.builder import GraphBuilder, bind_weight, unbound_weights
from inlay.graph.encodings import Encoding
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.store import WeightStore
from inlay.graph.values import constant, dims, is_float, name_of, operand, operands
from inlay.models import interface
from inlay.models.config import DecoderConfig
from inlay.models.decoder import HEAD_BASIS, HEAD_WEIGHT, IN_HEAD_BASIS
from inlay.models.layer import matrix_name
from inlay.quantize.decoder.budget import NARROW, WIDE, Candidate, widened
from inlay.quantize.decoder.leveled_graph import apply_leveling
from inlay.quantize.decoder.leveling import Leveling
from inlay.quantize.decoder.names import (
    equalized_product,
    head_piece,
    head_ranges,
    output_factors,
    residual_of,
    whole_of,
)
from inlay.quantize.decoder.quantized_layer import QuantizedLayer
from inlay.quantize.decoder.wide_operands import split_wide_operands
from inlay.quantize.qdq import Form, NodeForms, Scheme, StoredIntegers, use_integer_edges, write_qdq


class DecoderTable(Scheme):
    """A tensor named "a#b" is a piece of "a", and takes its encoding. An Identity stands for a change of encoding."""

    def __init__(self, config: DecoderConfig, store: WeightStore) -> None:
        self.encodings: dict[str, Encoding] = {}
        self.mask_depth = 0.0
        self.leveling = Leveling()
        # These matrices have a second one for their residual, and so 16 bits.
        self.doubled: set[str] = set()
        self._config = config
        self._store = store
        self._narrow: set[str] = set()
        self._head_pieces: list[range] = []
        # These are the weights of the graph that is being quantized.
        self._weights: set[ir.Value] = set()
        self._basis_bits = 0
        # This has [outputs, inputs] of all that can have a width of its own. A budget cuts the head into pieces.
        self._shapes = {HEAD_WEIGHT: (config.vocab_size, config.hidden_size)}
        for spec in config.specs:
            for projection, shape in spec.projection_shapes().items():
                self._shapes[matrix_name(spec.index, projection)] = shape

    def spend(self, budget: float, losses: Mapping[str, float], *, has_basis: bool = False) -> None:
        """Choose each matrix's width."""
        config = self._config
        del self._shapes[HEAD_WEIGHT]
        for index, outputs in enumerate(head_ranges(config.vocab_size)):
            self._shapes[head_piece(index)] = len(outputs), config.hidden_size
        candidates = {name: Candidate(*shape, losses[name]) for name, shape in self._shapes.items()}
        if has_basis:
            self._basis_bits = Candidate(config.hidden_size, config.hidden_size, 0).bits(WIDE)
        budget_left = budget - self._basis_bits / self._weight_count
        self._narrow = set(candidates) - widened(candidates, budget_left)

    def raise_bits(self, times: Mapping[str, int]) -> None:
        """Double the bits of these matrices so many times."""
        for name, count in times.items():
            beyond_8_bits = count
            if name in self._narrow:
                self._narrow.remove(name)
                beyond_8_bits -= 1
            if beyond_8_bits > 0:
                self.doubled.add(name)

    def extra_bytes(self) -> dict[str, int]:
        """What doubling its bits would cost, for each matrix that can have more."""
        extra = {}
        for name, (outputs, inputs) in self._shapes.items():
            is_a_piece = name.startswith(f"{HEAD_WEIGHT}#")
            if name in self._narrow:
                extra[name] = outputs * inputs // 2
            elif name not in self.doubled and not is_a_piece:
                extra[name] = outputs * inputs
        return extra

    @property
    def bits_per_weight(self) -> float:
        """The scales and the head's basis count too."""
        bits = self._basis_bits
        for name, shape in self._shapes.items():
            matrix = Candidate(*shape, loss=0)
            if name in self._narrow:
                bits += matrix.bits(NARROW)
            elif name in self.doubled:
                bits += 2 * matrix.bits(WIDE)
            else:
                bits += matrix.bits(WIDE)
        return bits / self._weight_count

    @property
    def _weight_count(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self._shapes.values())

    def level(self, leveling: Leveling) -> None:
        self.leveling = leveling
        self.encodings |= leveling.encodings

    def finer_under(self, other: Leveling) -> list[str]:
        """The tensors whose steps another leveling would at least halve."""
        finer = []
        for name, encoding in other.encodings.items():
            if name in self.encodings and 2 * encoding.scale <= self.encodings[name].scale:
                finer.append(name)
        return finer

    def add(self, layer: QuantizedLayer) -> None:
        self.encodings |= layer.encodings
        self.mask_depth = min(self.mask_depth, layer.mask_depth)
        for number in range(len(self._config.masks)):
            self.encodings[interface.numbered(interface.MASK, number)] = Encoding.uint16(self.mask_depth, 0.0)
        # The vectors meet 16-bit activations.
        for name, vector in layer.vectors.items():
            self.add_vector(name, vector, Encoding.uint16(float(vector.min()), float(vector.max())))
        for name in layer.wide:
            if name == HEAD_WEIGHT:
                self._add_head(layer)
            elif name in self._narrow:
                self._add_matrix(name, layer.narrow[name], NARROW)
            else:
                self._add_matrix(name, layer.wide[name], WIDE)

    def add_vector(self, name: str, vector: Floats, encoding: Encoding) -> None:
        self.encodings[name] = encoding
        self._store.add(name, encoding.quantize(vector))

    def quantize_graph(self, model: ir.Model, keep_float: Collection[str] = ()) -> None:
        """Quantize every tensor that the table has. Inputs and outputs become integers, as converting them at the edge
        of every graph would cost more than some of the layers do."""
        apply_leveling(model.graph, self.leveling)
        split_wide_operands(model.graph, self.encodings)
        for name in list(model.graph.initializers):
            if output_factors(name) in self.encodings:
                _multiply_outputs(GraphBuilder(model.graph), name)
            if name in self.doubled:
                _add_residual(GraphBuilder(model.graph), name)
        if HEAD_WEIGHT in model.graph.initializers and IN_HEAD_BASIS in self.encodings:
            self._rebase_head(GraphBuilder(model.graph))
        if HEAD_WEIGHT in model.graph.initializers and len(self._head_pieces) > 1:
            self._split_head(GraphBuilder(model.graph))
        self._weights = set(unbound_weights(model.graph))
        for weight in self._weights:
            bind_weight(weight, self._store[name_of(weight)])
        write_qdq(model, self)
        use_integer_edges(model.graph, keep_float)

    def forms(self, node: ir.Node, clamp: ir.Node | None, made_in: Mapping[ir.Value, Form]) -> NodeForms:
        reads: dict[int, Form | QuantizedWeight | StoredIntegers] = {}
        for index, value in enumerate(operands(node)):
            if value in self._weights:
                reads[index] = self._stored(value)
                continue
            encoding = self.encodings.get(name_of(value)) or self.encodings.get(whole_of(name_of(value)))
            if encoding is None:
                continue
            if value.is_graph_input() and is_float(value):
                reads[index] = encoding
                continue
            array = constant(value)
            if array is not None:
                scale = np.asarray(encoding.scale)
                reads[index] = QuantizedWeight(encoding.quantize(array), scale, np.asarray(encoding.zero_point))
        results: dict[int, Form] = {}
        for index, value in enumerate(node.outputs):
            whole = whole_of(name_of(value))
            holds_integers = value.dtype is not None and not is_float(value)
            if whole in self.encodings and not holds_integers:
                results[index] = self.encodings[whole]
        return NodeForms(reads, results)

    def _stored(self, weight: ir.Value) -> StoredIntegers:
        if weight.name in self.encodings:
            encoding = self.encodings[name_of(weight)]
            return StoredIntegers([np.asarray(encoding.scale), np.asarray(encoding.zero_point)])
        scales = self._store[f"{weight.name}/scale"]
        if weight.dtype != ir.DataType.INT4:
            return StoredIntegers([scales], axis=1)
        # Without a zero point of their own type, a compiler may store 4-bit weights at 8 bits, and not say so.
        return StoredIntegers([scales, np.zeros(dims(weight)[1], ml_dtypes.int4)], axis=1)

    def _add_head(self, layer: QuantizedLayer) -> None:
        """Store the head as one matrix for each run of neighbouring ranges that have the same width."""
        pieces = self._head_pieces
        widths: list[int] = []
        for number, outputs in enumerate(head_ranges(self._config.vocab_size)):
            width = NARROW if head_piece(number) in self._narrow else WIDE
            if widths and widths[-1] == width:
                pieces[-1] = range(pieces[-1].start, outputs.stop)
            else:
                pieces.append(outputs)
                widths.append(width)
        by_width = {NARROW: layer.narrow, WIDE: layer.wide}
        for number, (outputs, width) in enumerate(zip(pieces, widths, strict=True)):
            name = HEAD_WEIGHT
            if len(pieces) > 1:
                name = head_piece(number)
            self._add_matrix(name, by_width[width][HEAD_WEIGHT].columns(outputs), width)

    def _add_matrix(self, name: str, weight: QuantizedWeight, width: int) -> None:
        integers = weight.integers
        if width == NARROW:
            integers = integers.astype(ml_dtypes.int4)
        self._store.add(name, integers)
        self._store.add(f"{name}/scale", weight.scale)

    def _rebase_head(self, graph: GraphBuilder) -> None:
        weight = graph.graph.initializers[HEAD_WEIGHT]
        (head,) = weight.consumers()
        basis = graph.weight(HEAD_BASIS, [self._config.hidden_size] * 2)
        rebased = graph.op("MatMul", IN_HEAD_BASIS, operand(head), basis)
        graph.replace(head.outputs[0], graph.op("MatMul", "rebased_logits", rebased, weight))

    def _split_head(self, graph: GraphBuilder) -> None:
        (head,) = graph.graph.initializers.pop(HEAD_WEIGHT).consumers()
        whole = whole_of(name_of(head.outputs[0]))
        pieces = []
        for index, outputs in enumerate(self._head_pieces):
            weight = graph.weight(head_piece(index), [self._config.hidden_size, len(outputs)])
            pieces.append(graph.op("MatMul", f"{whole}#{index}", operand(head), weight))
        graph.replace(head.outputs[0], graph.op("Concat", "joined", *pieces, axis=2))


def _multiply_outputs(graph: GraphBuilder, name: str) -> None:
    """Undo the division of a matrix's outputs."""
    weight = graph.graph.initializers[name]
    (product,) = weight.consumers()
    equalized = graph.op("MatMul", equalized_product(name_of(product.outputs[0])), operand(product), weight)
    factors = graph.weight(output_factors(name), dims(weight)[1:])
    graph.replace(product.outputs[0], graph.op("Mul", f"{equalized.name}.restored", equalized, factors))


def _add_residual(graph: GraphBuilder, name: str) -> None:
    """Give a matrix 16 bits as the sum of two products with 8, which any chip can compute."""
    weight = graph.graph.initializers[name]
    (product,) = weight.consumers()
    whole = whole_of(name_of(product.outputs[0]))
    residual = graph.weight(residual_of(name), dims(weight))
    coarse = graph.op("MatMul", f"{whole}#coarse", operand(product), weight)
    fine = graph.op("MatMul", residual_of(whole), operand(product), residual)
    graph.replace(product.outputs[0], graph.op("Add", f"{whole}#sum", coarse, fine))
