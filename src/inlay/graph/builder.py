"""Write a graph one operator at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from inlay.graph.arrays import Floats

# This is the first opset that has RMSNormalization.
OPSET = 23
CONTRIB_DOMAIN = "com.microsoft"
IR_VERSION = 11

Shape = Sequence[int | str]


def constant_value(graph: ir.Graph, name: str, tensor: ir.TensorProtocol | npt.ArrayLike) -> ir.Value:
    """The graph's initializer of this name, added on first use."""
    if name not in graph.initializers:
        if not isinstance(tensor, ir.ExternalTensor):
            tensor = ir.tensor(np.asarray(tensor))
        graph.register_initializer(ir.val(name, const_value=tensor))
    return graph.initializers[name]


def unbound_weights(graph: ir.Graph) -> list[ir.Value]:
    """The weights that the graph names and does not hold."""
    return [value for value in graph.initializers.values() if value.const_value is None]


def bind_weight(weight: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Give an unbound weight its data, whose type and shape it takes."""
    weight.const_value = tensor
    weight.type = ir.TensorType(tensor.dtype)
    weight.shape = ir.Shape(tensor.shape.numpy())


class GraphBuilder:
    """Every tensor gets the name that the caller gives it, so that two graphs can share a table keyed by name."""

    def __init__(self, graph: str | ir.Graph) -> None:
        """Start a graph of this name, or add nodes at the end of one that exists."""
        if isinstance(graph, str):
            graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name=graph)
        self.graph = graph

    def input(self, name: str, shape: Shape, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        value = ir.val(name, dtype, shape)
        self.graph.inputs.append(value)
        return value

    def optional_input(self, name: str, default: npt.ArrayLike) -> ir.Value:
        """An input that has this value unless it is fed."""
        value = self.constant(name, default)
        self.graph.inputs.append(value)
        return value

    def output(self, value: ir.Value, shape: Shape, dtype: ir.DataType = ir.DataType.FLOAT) -> None:
        value.dtype = dtype
        value.shape = ir.Shape(shape)
        self.graph.outputs.append(value)

    def weight(self, name: str, shape: Shape) -> ir.Value:
        """A float weight, by name only. Its data stays in a store, and joins the graph when that is run or saved."""
        if name not in self.graph.initializers:
            self.graph.initializers[name] = ir.val(name, ir.DataType.FLOAT, shape)
        return self.graph.initializers[name]

    def constant(self, name: str, tensor: ir.TensorProtocol | npt.ArrayLike) -> ir.Value:
        return constant_value(self.graph, name, tensor)

    def ints(self, *numbers: int) -> ir.Value:
        name = "ints_" + "_".join(map(str, numbers))
        return self.constant(name, np.array(numbers, np.int64))

    def op(self, op_type: str, name: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.multi_op(op_type, [name], *inputs, **attributes)[0]

    def multi_op(self, op_type: str, names: Sequence[str], *inputs: ir.Value, **attributes: Any) -> Sequence[ir.Value]:
        outputs = [ir.Value(name=name) for name in names]
        self.graph.append(ir.node(op_type, inputs, attributes, outputs=outputs, name=f"{names[0]}/{op_type}"))
        return outputs

    def contrib_op(self, op_type: str, name: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        """Add one of ONNX Runtime's own operators."""
        output = self.op(op_type, name, *inputs, **attributes)
        self.graph[-1].domain = CONTRIB_DOMAIN
        self.graph.opset_imports[CONTRIB_DOMAIN] = 1
        return output

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name and the readers of `old`, and drop the node that made that."""
        new.name = old.name
        new.type = old.type
        new.shape = old.shape
        is_read = bool(old.uses())
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        producer = old.producer()
        assert producer is not None
        self.graph.remove(producer, safe=True)
        if is_read:
            self.graph.sort()

    def model(self) -> ir.Model:
        return ir.Model(self.graph, ir_version=IR_VERSION, producer_name="inlay")


def tiny_model() -> tuple[ir.Model, Floats]:
    """A model of y = |x| and an input for it, to try a tool with."""
    x = np.arange(-4, 4, dtype=np.float32)[None]
    builder = GraphBuilder("tiny")
    y = builder.op("Abs", "y", builder.input("x", x.shape))
    builder.output(y, x.shape)
    return builder.model(), x
