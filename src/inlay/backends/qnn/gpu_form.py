"""The form that Qualcomm's GPU takes: fp16 activations, and weights in fp16 or in 4-bit blocks."""

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import BlockMatrix, pack_nibbles
from inlay.graph.builder import CONTRIB_DOMAIN, bind_weight, constant_value, unbound_weights
from inlay.graph.store import WeightStore
from inlay.quantize.gptq import Gptq, round_blocks
from inlay.quantize.qdq import LARGEST_HALF

BITS = 4
BLOCK_SIZE = 32
_ZERO_POINT = 8
_HALF = ir.DataType.FLOAT16


def why_not_for_gpu(matrix: BlockMatrix) -> str | None:
    """How the matrix differs from the one form of MatMulNBits that the GPU takes, if it does."""
    if matrix.bits != BITS:
        return f"{matrix.bits}-bit weights"
    if matrix.block_size != BLOCK_SIZE:
        return f"blocks of {matrix.block_size}"
    if (matrix.zero_points != _ZERO_POINT).any():
        return "asymmetric zero points"
    if matrix.columns % BLOCK_SIZE:
        return f"{matrix.columns} inputs, which do not fill whole blocks"
    return None


def round_in_blocks(matrix: Floats, gptq: Gptq) -> BlockMatrix:
    """Round to the GPU's 4-bit form. The columns must fill whole blocks."""
    signed, scales = round_blocks(matrix, gptq, BLOCK_SIZE)
    codes = (signed + _ZERO_POINT).view(np.uint8).reshape(len(matrix), -1, BLOCK_SIZE)
    return BlockMatrix(codes, scales, np.full(scales.shape, _ZERO_POINT, np.uint8), BITS, matrix.shape[1])


def stored_arrays(name: str, weight: Floats | BlockMatrix) -> dict[str, Array]:
    if isinstance(weight, BlockMatrix):
        return {name: pack_nibbles(weight.codes), f"{name}/scale": _in_half(name, weight.scales)}
    return {name: _in_half(name, weight)}


def _in_half(name: str, floats: Floats) -> Array:
    peak = float(max(floats.max(), -floats.min()))
    if peak > LARGEST_HALF:
        raise beyond_half(name, peak)
    return floats.astype(np.float16)


def beyond_half(name: str, peak: float) -> InputError:
    return InputError(
        f'tensor "{name}" reaches {peak:,.0f}, and the GPU\'s fp16 ends at {LARGEST_HALF:,.0f}.',
        "build for the NPU, whose ranges follow the model's",
    )


def convert_to_half(model: ir.Model, store: WeightStore) -> None:
    """Make a float graph fp16, and bind each weight to its `stored_arrays`."""
    graph = model.graph
    for value in (*graph.inputs, *graph.outputs):
        if value.dtype == ir.DataType.FLOAT:
            value.dtype = _HALF
    for value in graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype == ir.DataType.FLOAT:
            bind_weight(value, ir.tensor(_in_half(str(value.name), value.const_value.numpy())))
    for weight in unbound_weights(graph):
        bind_weight(weight, store[str(weight.name)])
        if weight.dtype == ir.DataType.UINT8:
            _multiply_in_blocks(graph, weight, store)
    for node in list(graph):
        # An Identity marks a change of encoding, and fp16 has none.
        if node.op_type == "Identity":
            _replace(graph, node, [], node.inputs[0])


def cast_outputs_to_half(model: ir.Model) -> None:
    graph = model.graph
    for index, value in enumerate(list(graph.outputs)):
        if value.dtype == ir.DataType.FLOAT:
            name = value.name
            value.name = f"{value.name}/exact"
            half = ir.val(name, _HALF, value.shape)
            graph.append(ir.node("Cast", [value], {"to": _HALF}, outputs=[half], name=f"{name}/to_half"))
            graph.outputs[index] = half


def _multiply_in_blocks(graph: ir.Graph, weight: ir.Value, store: WeightStore) -> None:
    rows, blocks, _ = store[str(weight.name)].shape.numpy()
    scales = constant_value(graph, f"{weight.name}/scale", store[f"{weight.name}/scale"])
    attributes = {"K": blocks * BLOCK_SIZE, "N": rows, "bits": BITS, "block_size": BLOCK_SIZE}
    graph.opset_imports[CONTRIB_DOMAIN] = 1
    for matmul in weight.consumers():
        inputs = [matmul.inputs[0], weight, scales]
        node = ir.node("MatMulNBits", inputs, attributes, domain=CONTRIB_DOMAIN, name=f"{matmul.name}NBits")
        _replace(graph, matmul, [node], node.outputs[0])


def _replace(graph: ir.Graph, old: ir.Node, new: list[ir.Node], output: ir.Value | None) -> None:
    """Replace a node by the `new` ones. `output` takes over its readers, and its output's name and type."""
    assert output is not None
    ir.convenience.replace_nodes_and_values(graph, old, [old], new, old.outputs, [output])
