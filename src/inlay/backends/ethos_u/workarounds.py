"""Faults of Vela 5.2, which are worked around in the file that it gets and in the one that it gives."""

from dataclasses import replace
from urllib.parse import quote

import numpy as np

from inlay.tflite.flatbuffer import from_bytes, to_bytes
from inlay.tflite.objects import Flatbuffer, Operator
from inlay.tflite.schema import codes_in, packed, schema, unpacked
from inlay.tflite.vocabulary import LONGEST_PADDED_STRIDE

# This ends the name of each boolean tensor that Vela is given as int8.
_WAS_BOOL = "/was bool"


def for_a_u55_or_u65(content: bytes) -> bytes:
    file = from_bytes(content, "the int8 file")
    has_added_copies = _keep_padding_apart(file)
    has_disguised_booleans = _disguise_booleans(file)
    if has_added_copies or has_disguised_booleans:
        return to_bytes(file)
    return content


def mended(compiled: bytes) -> bytes:
    """Vela's output, with its booleans back, and its variables set before they are read.

    It moves CALL_ONCE, which gives them their first values, behind their first reads. That has no tensors, so moving
    it back leaves the planned memory as it is.
    """
    codes = [code for code, _ in codes_in(compiled)]
    marker = _WAS_BOOL.encode()
    if "CALL_ONCE" not in codes and marker not in compiled:
        return compiled
    model = unpacked(compiled)
    # The sort is stable, so the other operators keep their order.
    model.subgraphs[0].operators.sort(key=lambda operator: codes[operator.opcodeIndex] != "CALL_ONCE")
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            if tensor.name and tensor.name.endswith(marker):
                tensor.name = tensor.name.removesuffix(marker)
                tensor.type = schema().TensorType.BOOL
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
    """Turn booleans into int8, and say whether there were any.

    Vela fails on a subgraph that gives a boolean, as every loop's condition does. These cores compute with none.
    """
    booleans = [tensor for tensor in file.all_tensors() if tensor.dtype == "bool"]
    for tensor in booleans:
        tensor.name += _WAS_BOOL
        tensor.dtype = "int8"
        if tensor.data is not None:
            tensor.data = tensor.data.astype(np.int8)
    return bool(booleans)


def _keep_padding_apart(file: Flatbuffer) -> bool:
    """Put a copy between each PAD and a window with a long stride, and say whether there were any.

    Vela would otherwise fold the PAD into the window, and then fail as the stride is too long for a padded one.
    """
    padded = {operator.outputs[0] for operator in file.operators if operator.code in ("PAD", "PADV2")}
    operators = []
    for operator in file.operators:
        stride = max(operator.options.get("strideH", 1), operator.options.get("strideW", 1))
        if stride > LONGEST_PADDED_STRIDE:
            x = operator.inputs[0]
            if x is not None and x in padded and x.encoding:
                copy = replace(x, name=f"{operator.label}/copy")
                operators.append(Operator("MAXIMUM", [x, x], [copy], "MaximumMinimumOptions", version=2))
                operator = operator.substituted({x: copy})
        operators.append(operator)
    is_changed = len(operators) > len(file.operators)
    file.operators = operators
    return is_changed
