"""One table of encodings and one store of integer weights, which all the graphs of a decoder share."""

import itertools
from collections.abc import Collection, Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.builder import GraphBuilder, bind_weight, unbound_weights
from inlay.graph.encodings import Encoding
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.store import WeightStore
from inlay.graph.values import dims, is_float, name_of, operand, operands
from inlay.models import interface
from inlay.models.config import DecoderConfig
from inlay.models.decoder import HEAD_BASIS, HEAD_WEIGHT, IN_HEAD_BASIS
from inlay.models.layer import matrix_name
from inlay.quantize.budget import WIDE, Candidate, bits_spent, widened
from inlay.quantize.qdq import Form, NodeForms, Scheme, StoredIntegers, use_integer_edges, write_qdq
from inlay.quantize.quantized_layer import QuantizedLayer
from inlay.quantize.sensitivity import head_piece, head_ranges


class DecoderTable(Scheme):
    """A tensor named "a#b" is a piece of "a", and takes its encoding. An Identity stands for a change of encoding."""

    def __init__(self, config: DecoderConfig, store: WeightStore) -> None:
        self.encodings: dict[str, Encoding] = {}
        self.mask_depth = 0.0
        self._config = config
        self._store = store
        self._narrow: set[str] = set()
        self._head_pieces: list[range] = []
        self._weights: set[ir.Value] = set()  # of the graph that is being quantized

    def spend(self, budget: float, losses: Mapping[str, float], *, has_basis: bool = False) -> float:
        """Choose each matrix's width. Returns the bits a weight that they come to."""
        config = self._config
        shapes = {
            matrix_name(index, projection): shape
            for index in range(config.layers)
            for projection, shape in config.projection_shapes().items()
        }
        for index, outputs in enumerate(head_ranges(config.vocab_size)):
            shapes[head_piece(index)] = len(outputs), config.hidden_size
        candidates = {name: Candidate(rows, columns, losses[name]) for name, (rows, columns) in shapes.items()}
        basis = Candidate(config.hidden_size, config.hidden_size, 0).bits(WIDE) * has_basis
        for_basis = basis / sum(rows * columns for rows, columns in shapes.values())
        wide = widened(candidates, budget - for_basis)
        self._narrow = set(candidates) - wide
        return bits_spent(candidates, wide) + for_basis

    def add(self, layer: QuantizedLayer) -> None:
        self.mask_depth = min(self.mask_depth, layer.mask_depth)
        masks = (interface.numbered(interface.MASK, number) for number in range(len(self._config.windows)))
        self.encodings |= layer.encodings | dict.fromkeys(masks, Encoding.uint16(self.mask_depth, 0.0))
        for name, vector in layer.vectors.items():  # They meet 16-bit activations.
            self.add_vector(name, vector, Encoding.uint16(float(vector.min()), float(vector.max())))
        for name in layer.wide:
            if name == HEAD_WEIGHT:
                self._add_head(layer)
            else:
                self._add_matrix(
                    name, (layer.narrow if name in self._narrow else layer.wide)[name], name in self._narrow
                )

    def add_vector(self, name: str, vector: Floats, encoding: Encoding) -> None:
        self.encodings[name] = encoding
        self._store.add(name, encoding.quantize(vector))

    def quantize_graph(self, model: ir.Model, keep_float: Collection[str] = ()) -> None:
        """Quantize every tensor that the table has. Inputs and outputs become integers, as converting them at the edge
        of every graph would cost more than some of the layers do."""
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
        reads: dict[int, Form | StoredIntegers] = {}
        for index, value in enumerate(operands(node)):
            if value in self._weights:
                reads[index] = self._stored(value)
            elif value.is_graph_input() and is_float(value) and value.name in self.encodings:
                reads[index] = self.encodings[name_of(value)]
        wholes = (name_of(value).partition("#")[0] for value in node.outputs)
        return NodeForms(reads, {i: self.encodings[name] for i, name in enumerate(wholes) if name in self.encodings})

    def _stored(self, weight: ir.Value) -> StoredIntegers:
        if weight.name in self.encodings:
            return StoredIntegers([np.asarray(each) for each in self.encodings[name_of(weight)].parameters])
        # Without a zero point of their own type, a compiler may store 4-bit weights at 8 bits, and not say so.
        zero_points = [np.zeros(dims(weight)[1], ml_dtypes.int4)] if weight.dtype == ir.DataType.INT4 else []
        return StoredIntegers([self._store[f"{weight.name}/scale"], *zero_points], axis=1)

    def _add_head(self, layer: QuantizedLayer) -> None:
        """Store the head as one matrix for each run of neighbouring ranges that have the same width."""
        ranges = enumerate(head_ranges(self._config.vocab_size))
        runs = itertools.groupby(ranges, lambda each: head_piece(each[0]) in self._narrow)
        grouped = [(is_narrow, [outputs for _, outputs in run]) for is_narrow, run in runs]
        for index, (is_narrow, members) in enumerate(grouped):
            self._head_pieces.append(range(members[0].start, members[-1].stop))
            piece = (layer.narrow if is_narrow else layer.wide)[HEAD_WEIGHT].columns(self._head_pieces[-1])
            self._add_matrix(head_piece(index) if len(grouped) > 1 else HEAD_WEIGHT, piece, is_narrow)

    def _add_matrix(self, name: str, weight: QuantizedWeight, is_narrow: bool) -> None:
        self._store.add(name, weight.integers.astype(ml_dtypes.int4) if is_narrow else weight.integers)
        self._store.add(f"{name}/scale", weight.scale)

    def _rebase_head(self, graph: GraphBuilder) -> None:
        weight = graph.graph.initializers[HEAD_WEIGHT]
        (head,) = weight.consumers()
        basis = graph.weight(HEAD_BASIS, [self._config.hidden_size] * 2)
        rebased = graph.op("MatMul", IN_HEAD_BASIS, operand(head), basis)
        graph.replace(head.outputs[0], graph.op("MatMul", "rebased_logits", rebased, weight))

    def _split_head(self, graph: GraphBuilder) -> None:
        (head,) = graph.graph.initializers.pop(HEAD_WEIGHT).consumers()
        whole = name_of(head.outputs[0]).partition("#")[0]
        pieces = []
        for index, outputs in enumerate(self._head_pieces):
            weight = graph.weight(head_piece(index), [self._config.hidden_size, len(outputs)])
            pieces.append(graph.op("MatMul", f"{whole}#{index}", operand(head), weight))
        graph.replace(head.outputs[0], graph.op("Concat", "joined", *pieces, axis=2))
