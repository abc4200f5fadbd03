"""Faults of Vela 5.2, which are worked around in the file that it gets and in the one that it gives."""

from dataclasses import replace
from urllib.parse import quote

import numpy as np

from inlay.tflite.flatbuffer import from_bytes, to_bytes
from inlay.tflite.objects import Flatbuffer, Operator
from inlay.tflite.schema import codes_in, packed, schema, unpacked
from inlay.tflite.vocabulary import LONGEST_PADDED_STRIDE

_WAS_BOOL = "/was bool"


def for_a_u55_or_u65(content: bytes) -> bytes:
    file = from_bytes(content, "the int8 file")
    changes = [_keep_padding_apart(file), _disguise_booleans(file)]
    return to_bytes(file) if any(changes) else content


def mended(compiled: bytes) -> bytes:
    """Vela's output, with its booleans back, and its variables set before they are read.

    It moves CALL_ONCE, which gives them their first values, behind their first reads. That has no tensors, so moving
    it back leaves the planned memory as it is.
    """
    codes = [code for code, _ in codes_in(compiled)]
    if "CALL_ONCE" not in codes and _WAS_BOOL.encode() not in compiled:
        return compiled
    model = unpacked(compiled)
    model.subgraphs[0].operators.sort(key=lambda operator: codes[operator.opcodeIndex] != "CALL_ONCE")
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
        if (tensor.name or b"").endswith(_WAS_BOOL.encode()):
            tensor.name, tensor.type = tensor.name.removesuffix(_WAS_BOOL.encode()), schema().TensorType.BOOL
    return packed(model, len(compiled))


def with_escaped_names(content: bytes) -> bytes:
    """The file with its tensors' names escaped as in a URL.

    Vela writes names into its table of layers as they are, so a comma, a quote or a line break would spoil the table.
    """
    model = unpacked(content)
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            tensor.name = quote(tensor.name or b"").encode()
    return packed(model, len(content))


def _disguise_booleans(file: Flatbuffer) -> bool:
    """It fails on a subgraph that gives a boolean, as every loop's condition does. These cores compute with none."""
    tensors = [tensor for graph in file.graphs for tensor in graph.tensors if tensor.dtype == "bool"]
    for tensor in tensors:
        tensor.name += _WAS_BOOL
        tensor.dtype = "int8"
        tensor.data = None if tensor.data is None else tensor.data.astype(np.int8)
    return bool(tensors)


def _keep_padding_apart(file: Flatbuffer) -> bool:
    """It folds a PAD into the window after it, and then fails if the stride is too long for a padded one. A copy
    between the two prevents that."""
    padded = {each.outputs[0] for each in file.operators if each.code in ("PAD", "PADV2")}
    operators = []
    for operator in file.operators:
        stride = max(operator.options.get("strideH", 1), operator.options.get("strideW", 1))
        if stride > LONGEST_PADDED_STRIDE and (x := operator.inputs[0]) in padded and x and x.encoding:
            copy = replace(x, name=f"{operator.label}/copy")
            operators.append(Operator("MAXIMUM", [x, x], [copy], "MaximumMinimumOptions", version=2))
            operator = operator.substituted({x: copy})
        operators.append(operator)
    is_changed = len(operators) > len(file.operators)
    file.operators = operators
    return is_changed
