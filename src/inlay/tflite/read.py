"""A TFLite file becomes a graph. Its integers become QDQ pairs, and each node has the name of its operator's output."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.tensors import Integers
from inlay.tflite.flatbuffer import CONVERT_AGAIN, NPU_OPERATORS, Flatbuffer, Operator, Tensor, load
from inlay.tflite.from_tflite import TRANSLATIONS
from inlay.tflite.reader import DOMAIN, Reader, real_type

INTEGERS = "integers"  # in an input's meta: how the file itself takes it


def read_tflite(path: Path) -> ir.Model:
    file = load(path)
    _refuse_unusable(file, path)
    reader = Reader(path.name, file.tensors)
    try:
        for tensor in file.inputs:
            reader.add_input(tensor)
        for operator in file.operators:
            reader.operator = operator
            _translate(operator, reader)
        for tensor in dict.fromkeys(file.outputs):
            reader.add_output(tensor)
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        made = "".join(f' "{tensor.name}"' for tensor in reader.operator.outputs[:1])
        why = error.cause if isinstance(error, InputError) else str(error)
        raise InputError(
            f"{path} is damaged, at the {reader.operator.code}{made}: {why[:240].rstrip('.')}.", CONVERT_AGAIN
        ) from None
    for tensor, value in zip(file.inputs, reader.builder.graph.inputs, strict=True):
        if tensor.scale is not None and tensor.zero_point is not None:
            value.meta[INTEGERS] = Integers(tensor.dtype, tensor.scale.item(), tensor.zero_point.item())
    return reader.builder.model()


def _refuse_unusable(file: Flatbuffer, path: Path) -> None:
    for operator in file.operators:
        if operator.is_custom and operator.code in NPU_OPERATORS:
            raise InputError(
                f'{path} is already compiled for an NPU, by {NPU_OPERATORS[operator.code]} ("{operator.code}").',
                "name the float or int8 file that went into that compiler",
            )
    for tensor in file.inputs:
        if any(tensor.open_axes):
            raise InputError(
                f'input "{tensor.name}" of {path} has a dynamic size on axis {max(tensor.open_axes)}.',
                "convert the model with a fixed input shape; only the batch may be left open",
            )
    if not file.outputs or len(set(file.inputs)) < len(file.inputs) or not all(op.outputs for op in file.operators):
        raise InputError(f"{path} is damaged: an input is repeated, or an output is missing.", CONVERT_AGAIN)


def _translate(operator: Operator, reader: Reader) -> None:
    try:
        if operator.is_custom or operator.code not in TRANSLATIONS:
            raise NotImplementedError
        made, first = TRANSLATIONS[operator.code](reader)
    except NotImplementedError:
        made = _as_unknown(operator, reader)
        first = False
    for tensor, value in zip(operator.outputs, [made] if isinstance(made, ir.Value) else made, strict=True):
        reader.define(tensor, value, first=first)


def _as_unknown(operator: Operator, reader: Reader) -> Sequence[ir.Value]:
    """Read an operator as an opaque node, less any state, so that `check` can explain the rest of the model."""
    inputs = [reader.value(tensor) for tensor in operator.inputs if tensor and reader.knows(tensor)]
    values = reader.multi_op(operator.code, len(operator.outputs), *inputs, domain=DOMAIN)
    for tensor, value in zip(operator.outputs, values, strict=True):
        value.dtype = real_type(tensor)
        value.shape = ir.Shape(tensor.shape)
    return values


def as_reference(file: Flatbuffer) -> Flatbuffer:
    """The file with float weights wherever the input is float, as LiteRT would otherwise round the input too."""

    def restored(tensor: Tensor | None) -> Tensor | None:
        weight = tensor and tensor.weight()
        return Tensor(tensor.name, "float32", tensor.shape, weight.real()) if tensor and weight else tensor

    operators = [
        replace(each, inputs=list(map(restored, each.inputs)))
        if each.code != "DEQUANTIZE" and each.outputs[0].dtype == "float32"
        else each
        for each in file.operators
    ]
    return replace(file, operators=operators)
