"""A TFLite file becomes a graph. Its integers become QDQ pairs, and each node has the name of its operator's output.

An operator that has no translation becomes an opaque node that carries it, so that it can be written out untouched.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.tensors import Integers
from inlay.graph.values import HAS_EFFECT, MULTIPLY_ADDS, PASSED_THROUGH, constant
from inlay.tflite.detection import DetectionOptions, is_detection
from inlay.tflite.dilation import with_dilated_convolutions
from inlay.tflite.flatbuffer import CONVERT_AGAIN, load
from inlay.tflite.from_tflite import READ_ONLY, TRANSLATIONS
from inlay.tflite.from_tflite.detection import detection
from inlay.tflite.mediapipe import with_builtin_operators
from inlay.tflite.objects import NPU_OPERATORS, PACKED, RESOURCE, Flatbuffer, Operator, Tensor
from inlay.tflite.reader import DOMAIN, Reader, Translated, real_type
from inlay.tflite.state import has_state, time_steps
from inlay.tflite.vocabulary import DETECTION

# The key in an input's meta for the integers in which the file itself takes that input.
INTEGERS = "integers"
# The key in the model's meta for the file, less its arithmetic on shapes.
SOURCE_FILE = "source_file"


def read_tflite(path: Path, untouched: Collection[str] = (), signature: str | None = None) -> ir.Model:
    """The operators named as `untouched` become opaque nodes even if they have a translation."""
    file = with_dilated_convolutions(load_source(path, signature))
    reader = Reader(path.name, file.tensors)
    try:
        _read_graph(file, reader, untouched)
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        raise _damaged_at(path, reader.operator, error) from None

    for tensor, value in zip(file.inputs, reader.builder.graph.inputs, strict=True):
        if tensor.scale is not None and tensor.zero_point is not None:
            value.meta[INTEGERS] = Integers(tensor.dtype, tensor.scale.item(), tensor.zero_point.item())
    model = reader.builder.model()
    remaining = [operator for operator in file.operators if not _is_folded(operator)]
    model.meta[SOURCE_FILE] = replace(file, operators=remaining)
    return model


def _read_graph(file: Flatbuffer, reader: Reader, untouched: Collection[str]) -> None:
    for tensor in file.inputs:
        reader.add_input(tensor)
    for operator in file.operators:
        reader.operator = operator
        if operator.origin in untouched or not _try_to_translate(operator, reader):
            _pass_through(operator, reader)
        _keep_constant_results(operator, reader, file.outputs)
    for tensor in dict.fromkeys(file.outputs):
        reader.add_output(tensor)


def _damaged_at(path: Path, operator: Operator, error: Exception) -> InputError:
    where = operator.code
    if operator.outputs:
        where += f' "{operator.outputs[0].name}"'
    if isinstance(error, InputError):
        why = error.cause
    else:
        why = str(error)
    return InputError(f"{path} is damaged, at the {where}: {why[:240].rstrip('.')}.", CONVERT_AGAIN)


def _is_folded(operator: Operator) -> bool:
    """Whether all of its results have become constants."""
    return bool(operator.outputs) and all(tensor.data is not None for tensor in operator.outputs)


def load_source(path: Path, signature: str | None = None) -> Flatbuffer:
    """A user's file, which no NPU's compiler has worked on yet, in operators that LiteRT's own kernels run."""
    file = load(path, signature)
    _refuse_unusable(file, path)
    file = with_builtin_operators(_without_densify(file))
    for operator in file.operators:
        if is_detection(operator):
            _size_detections(operator, path)
    return file


def _without_densify(file: Flatbuffer) -> Flatbuffer:
    """Sparse constants are dense once they are parsed, so the operator that would make them so only copies."""
    dense: dict[Tensor, Tensor] = {}
    operators = []
    for operator in file.operators:
        sources = operator.given_inputs
        is_densify = operator.code == "DENSIFY" and len(sources) == len(operator.outputs) == 1
        if is_densify and sources[0].data is not None and operator.outputs[0] not in file.outputs:
            dense[operator.outputs[0]] = sources[0]
        else:
            operators.append(operator.substituted(dense))
    return replace(file, operators=operators)


def _refuse_unusable(file: Flatbuffer, path: Path) -> None:
    for operator in file.all_operators():
        if operator.is_for_an_npu:
            raise InputError(
                f'{path} is already compiled for an NPU, by {NPU_OPERATORS[operator.code]} ("{operator.code}").',
                "name the float or int8 file that went into that compiler",
            )
    for tensor in file.inputs:
        if any(axis > 0 for axis in tensor.open_axes):
            raise InputError(
                f'input "{tensor.name}" of {path} has a dynamic size on axis {max(tensor.open_axes)}.',
                "convert the model with a fixed input shape; only the batch may be left open",
            )
    has_repeats = len(set(file.inputs)) < len(file.inputs)
    can_be_fed = all(tensor.is_computed and tensor.dtype != RESOURCE for tensor in file.inputs)
    if has_repeats or not can_be_fed:
        raise InputError(f"{path} is damaged: an input is repeated, or is no input.", CONVERT_AGAIN)


def _size_detections(operator: Operator, path: Path) -> None:
    """TensorFlow's exporter leaves these outputs with no shape. LiteRT then works them out, and firmware does not."""
    options = DetectionOptions.of(operator)
    if options is None:
        raise InputError(f"{path} is damaged: its {DETECTION} lacks an option, or has a wrong one.", CONVERT_AGAIN)
    if all(tensor.shape for tensor in operator.outputs):
        return
    count = options.rows
    boxes, classes, scores, number_found = operator.outputs
    boxes.shape = (1, count, 4)
    classes.shape = (1, count)
    scores.shape = (1, count)
    number_found.shape = (1,)


def is_translated(operator: Operator) -> bool:
    """Whether Inlay reads the operator and can write it again. Its options may yet have no form in ONNX."""
    return operator.code not in READ_ONLY and _has_a_translation(operator)


def _has_a_translation(operator: Operator) -> bool:
    if operator.is_custom or operator.code not in TRANSLATIONS or not operator.outputs:
        return False
    for tensor in (*operator.given_inputs, *operator.outputs):
        if tensor.dtype in (PACKED, RESOURCE):
            return False
    for tensor in operator.activations:
        if tensor.scale is not None and tensor.dtype.endswith(("32", "64")):
            return False
    return True


def _try_to_translate(operator: Operator, reader: Reader) -> bool:
    """Add the operator's nodes, and say whether it has any."""
    translate: Callable[[Reader], Translated]
    if is_detection(operator):
        translate = detection
    elif _has_a_translation(operator):
        translate = TRANSLATIONS[operator.code]
    else:
        return False
    try:
        translated = translate(reader)
    except NotImplementedError:
        return False
    for tensor, value in zip(operator.outputs, translated.results, strict=True):
        reader.define(tensor, value, channels_first=translated.channels_first)
    return True


def _pass_through(operator: Operator, reader: Reader) -> None:
    op_type = operator.code
    if operator.is_custom:  # Its own name could be that of one of ONNX's operators.
        op_type = "CUSTOM"
    inputs = [reader.value(tensor) for tensor in operator.computed_inputs]
    values = reader.multi_op(op_type, max(len(operator.outputs), 1), *inputs, domain=DOMAIN)
    node = values[0].producer()
    assert node is not None
    node.meta[PASSED_THROUGH] = operator
    node.meta[MULTIPLY_ADDS] = _multiply_adds(operator)
    values[0].meta[HAS_EFFECT] = operator.has_side_effects

    # A node needs an output, so an operator that has no result gets a scalar that nothing reads.
    values[0].dtype = ir.DataType.INT32
    values[0].shape = ir.Shape(())
    for tensor, value in zip(operator.outputs, values, strict=False):
        value.dtype = real_type(tensor)
        value.shape = ir.Shape(tensor.shape)
        reader.define(tensor, value, channels_first=False)


def _multiply_adds(operator: Operator) -> int:
    """A recurrent layer uses each of its weights once a step. Of other operators nothing is known."""
    if not has_state(operator):
        return 0
    weights = 0
    for tensor in operator.given_inputs:
        if tensor.data is not None and len(tensor.shape) == 2:
            weights += math.prod(tensor.shape)
    return time_steps(operator) * weights


def _keep_constant_results(operator: Operator, reader: Reader, outputs: Collection[Tensor]) -> None:
    """What the reader has worked out of shapes becomes constant in the file too."""
    for tensor in operator.outputs:
        is_index = tensor.scale is None and tensor.dtype in ("int32", "int64") and len(tensor.shape) < 4
        if not is_index or tensor in outputs:
            continue
        array = constant(reader.value(tensor))
        if array is not None:
            tensor.data = array
            tensor.shape = array.shape


def as_reference(file: Flatbuffer) -> Flatbuffer:
    """The file with float weights wherever the input is float, as LiteRT would otherwise round the input too."""
    operators = [with_float_weights(operator) for operator in file.operators]
    subgraphs = [as_reference(subgraph) for subgraph in file.subgraphs]
    return replace(file, operators=operators, subgraphs=subgraphs)


def with_float_weights(operator: Operator) -> Operator:
    """A hybrid operator with its weights dequantized. Any other is returned as it is."""
    if operator.code == "DEQUANTIZE" or not operator.outputs or operator.outputs[0].dtype != "float32":
        return operator
    if any(tensor.scale is not None for tensor in operator.activations):
        return operator
    float_weights = {}
    for tensor in operator.given_inputs:
        if tensor.weight():
            float_weights[tensor] = tensor.in_float()
    return operator.substituted(float_weights)
