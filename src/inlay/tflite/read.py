"""A TFLite file becomes a graph. Its integers become QDQ pairs, and each node has the name of its operator's output.

An operator that has no translation becomes an opaque node that carries it, so that it can be written out untouched.
"""

import importlib
import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.tensors import Integers
from inlay.graph.values import HAS_EFFECT, MULTIPLY_ADDS, PASSED_THROUGH, constant
from inlay.tflite.flatbuffer import CONVERT_AGAIN, load
from inlay.tflite.from_tflite import TRANSLATIONS
from inlay.tflite.objects import NPU_OPERATORS, PACKED, RESOURCE, Flatbuffer, Operator, Tensor
from inlay.tflite.reader import DOMAIN, Reader, real_type
from inlay.tflite.state import has_state, time_steps
from inlay.tflite.vocabulary import DETECTION

INTEGERS = "integers"  # in an input's meta: how the file itself takes it
SOURCE_FILE = "source_file"  # in the model's meta: the file, less its arithmetic on shapes


def read_tflite(path: Path, untouched: Collection[str] = ()) -> ir.Model:
    """The operators named as `untouched` become opaque nodes even if they have a translation."""
    file = load_source(path)
    reader = Reader(path.name, file.tensors)
    try:
        for tensor in file.inputs:
            reader.add_input(tensor)
        for operator in file.operators:
            reader.operator = operator
            if operator.origin in untouched or not _translate(operator, reader):
                _pass_through(operator, reader)
            _keep_constant_results(operator, reader, file.outputs)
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
    model = reader.builder.model()
    left = [each for each in file.operators if not each.outputs or any(t.data is None for t in each.outputs)]
    model.meta[SOURCE_FILE] = replace(file, operators=left)
    return model


def load_source(path: Path) -> Flatbuffer:
    """A user's file, which no NPU's compiler has worked on yet."""
    file = load(path)
    _refuse_unusable(file, path)
    for operator in file.operators:
        if operator.is_custom and operator.code == DETECTION:
            _size_detections(operator, path)
    return file


def _refuse_unusable(file: Flatbuffer, path: Path) -> None:
    for operator in file.all_operators():
        if operator.is_for_an_npu:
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
    are_edges_sound = all(each.is_computed and each.dtype != RESOURCE for each in file.inputs)
    if len(set(file.inputs)) < len(file.inputs) or not are_edges_sound:
        raise InputError(f"{path} is damaged: an input is repeated, or is no input.", CONVERT_AGAIN)


def _size_detections(operator: Operator, path: Path) -> None:
    """TensorFlow's exporter leaves these outputs with no shape. LiteRT then works them out, and firmware does not."""
    if len(operator.outputs) != 4 or all(tensor.shape for tensor in operator.outputs):
        return
    try:
        options = importlib.import_module("flatbuffers.flexbuffers").Loads(operator.custom_options)
        count = int(options["max_detections"]) * int(options["max_classes_per_detection"])
    except Exception:  # The decoder raises whatever a stray byte leads it to.
        count = 0
    if not 0 < count <= 2**20:
        raise InputError(f"{path} is damaged: its {DETECTION} has no number of detections.", CONVERT_AGAIN)
    for tensor, shape in zip(operator.outputs, ((1, count, 4), (1, count), (1, count), (1,)), strict=True):
        tensor.shape = shape


def is_translated(operator: Operator) -> bool:
    """Whether the operator and its types have a form in ONNX. Its options may yet have none."""
    if operator.is_custom or operator.code not in TRANSLATIONS or not operator.outputs:
        return False
    types = {tensor.dtype for tensor in (*operator.inputs, *operator.outputs) if tensor}
    is_too_wide = any(tensor.scale is not None and tensor.dtype[-2:] in ("32", "64") for tensor in operator.activations)
    return types.isdisjoint((PACKED, RESOURCE)) and not is_too_wide


def _translate(operator: Operator, reader: Reader) -> bool:
    if not is_translated(operator):
        return False
    try:
        made, first = TRANSLATIONS[operator.code](reader)
    except NotImplementedError:
        return False
    for tensor, value in zip(operator.outputs, [made] if isinstance(made, ir.Value) else made, strict=True):
        reader.define(tensor, value, first=first)
    return True


def _pass_through(operator: Operator, reader: Reader) -> None:
    """A custom operator's own name could be that of one of ONNX's, so its node does not bear it."""
    op_type = "CUSTOM" if operator.is_custom else operator.code
    inputs = map(reader.value, operator.computed_inputs)
    values = reader.multi_op(op_type, max(len(operator.outputs), 1), *inputs, domain=DOMAIN)
    node = values[0].producer()
    assert node is not None
    node.meta.update({PASSED_THROUGH: operator, MULTIPLY_ADDS: _multiply_adds(operator)})
    values[0].meta[HAS_EFFECT] = operator.has_side_effects
    values[0].dtype, values[0].shape = ir.DataType.INT32, ir.Shape(())  # for one that has no result
    for tensor, value in zip(operator.outputs, values, strict=False):
        value.dtype = real_type(tensor)
        value.shape = ir.Shape(tensor.shape)
        reader.define(tensor, value, first=False)


def _multiply_adds(operator: Operator) -> int:
    """A recurrent layer uses each of its weights once a step. Of other operators nothing is known."""
    matrices = [each for each in operator.inputs if each and each.data is not None and len(each.shape) == 2]
    return has_state(operator) * time_steps(operator) * sum(math.prod(matrix.shape) for matrix in matrices)


def _keep_constant_results(operator: Operator, reader: Reader, outputs: Collection[Tensor]) -> None:
    """What the reader has worked out of shapes becomes constant in the file too."""
    for tensor in operator.outputs:
        is_index = tensor.scale is None and tensor.dtype in ("int32", "int64") and len(tensor.shape) < 4
        if is_index and tensor not in outputs and (array := constant(reader.value(tensor))) is not None:
            tensor.data, tensor.shape = array, array.shape


def as_reference(file: Flatbuffer) -> Flatbuffer:
    """The file with float weights wherever the input is float, as LiteRT would otherwise round the input too."""
    return replace(
        file,
        operators=list(map(with_float_weights, file.operators)),
        subgraphs=list(map(as_reference, file.subgraphs)),
    )


def with_float_weights(operator: Operator) -> Operator:
    """A hybrid operator with its weights multiplied out. Any other is returned as it is."""
    is_float = all(tensor.scale is None for tensor in operator.activations)
    if not is_float or operator.code == "DEQUANTIZE" or [t.dtype for t in operator.outputs[:1]] != ["float32"]:
        return operator
    return operator.substituted({tensor: tensor.in_float() for tensor in operator.inputs if tensor and tensor.weight()})
