"""TensorFlow spells a dilated convolution as a plain one between SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND.

NPUs have neither of those, and dilate by themselves.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from inlay.graph.arrays import Array
from inlay.tflite.names import UniqueNames
from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.vocabulary import BINARY, CLAMP_LIMITS, UNARY, VALID

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
# Around a 1-D convolution, these add and drop the image's axis of size 1.
_RESHAPES = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")
_ELEMENTWISE = (*UNARY.values(), *BINARY.values(), *CLAMP_LIMITS, "LEAKY_RELU")


def with_dilated_convolutions(file: Flatbuffer) -> Flatbuffer:
    readers: dict[Tensor, list[Operator]] = defaultdict(list)
    for operator in file.operators:
        for tensor in operator.given_inputs:
            readers[tensor].append(operator)
    only_readers = {tensor: found[0] for tensor, found in readers.items() if len(found) == 1}
    for tensor in file.outputs:
        only_readers.pop(tensor, None)

    names = UniqueNames(tensor.name for tensor in file.tensors)
    replacements: dict[Operator, list[Operator]] = {}
    for operator in file.operators:
        if operator.code != "SPACE_TO_BATCH_ND":
            continue
        chain = _chain_from(operator, only_readers)
        if chain and (dilated := _dilated(chain, names)):
            # They all go to the end of the chain, where the last of their weights has been computed.
            replacements |= {link: [] for link in chain[:-1]} | {chain[-1]: dilated}

    operators = []
    for operator in file.operators:
        operators += replacements.get(operator, [operator])
    return replace(file, operators=operators)


def _chain_from(start: Operator, only_readers: Mapping[Tensor, Operator]) -> list[Operator] | None:
    """The operators up to the BATCH_TO_SPACE_ND, if each is the only one to read the result of the one before."""
    chain = [start]
    while chain[-1].code != "BATCH_TO_SPACE_ND":
        if len(chain[-1].outputs) != 1:
            return None
        (result,) = chain[-1].outputs
        reader = only_readers.get(result)
        if reader is None or reader in chain or reader.inputs[0] is not result:
            return None
        chain.append(reader)
    return chain


def _settings(operator: Operator) -> tuple[list[int], Array] | None:
    """The block's sizes, and what is padded or cropped before and after each axis."""
    if len(operator.given_inputs) != 3 or len(operator.outputs) != 1:
        return None
    x, block, amounts = operator.given_inputs
    if block.data is None or amounts.data is None or amounts.shape != (len(x.shape) - 2, 2):
        return None
    return block.data.ravel().tolist(), amounts.data


def _dilated(chain: Sequence[Operator], names: UniqueNames) -> list[Operator] | None:
    first, *middle, last = chain
    working = [operator for operator in middle if operator.code not in _RESHAPES]
    into_batches = _settings(first)
    out_of_batches = _settings(last)
    if not working or into_batches is None or out_of_batches is None or into_batches[0] != out_of_batches[0]:
        return None
    convolution, *after = working
    image_axes = _image_axes(first.outputs[0], convolution)
    if image_axes is None or not _is_plain(convolution) or not all(map(_works_by_channel, after)):
        return None
    if _long_sizes(convolution.outputs[0]) != _long_sizes(last.given_inputs[0]):
        return None

    # TensorFlow pads the end up to a multiple of the block, and crops as much from the result.
    amounts = np.zeros((4, 2), np.int32)
    amounts[image_axes] = into_batches[1] - out_of_batches[1]
    dilations = np.ones(4, int)
    dilations[image_axes] = into_batches[0]
    if amounts.min() < 0:
        return None

    def as_image(tensor: Tensor) -> tuple[int, ...]:
        shape = np.array([tensor.shape[0], 1, 1, tensor.shape[-1]])
        shape[image_axes] = tensor.shape[1:-1]
        return tuple(shape.tolist())

    operators: list[Operator] = []

    def add(operator: Operator, like: Tensor, shape: Sequence[int]) -> Tensor:
        operator.outputs = [replace(like, name=names.claim(like.name), shape=tuple(shape))]
        operators.append(operator)
        return operator.outputs[0]

    def movement(code: str, x: Tensor, setting: Array, origin: str) -> Operator:
        return Operator(code, [x, Tensor.constant(names.claim(f"{origin}/setting"), setting)], [], origin=origin)

    x = first.given_inputs[0]
    result = last.outputs[0]
    if len(x.shape) != 4:
        x = add(movement("RESHAPE", x, np.array(as_image(x), np.int32), first.origin), x, as_image(x))
    if amounts.any():
        x = add(movement("PAD", x, amounts, first.origin), x, (x.shape + amounts.sum(axis=1)).tolist())
    factors = {"dilationHFactor": int(dilations[1]), "dilationWFactor": int(dilations[2])}
    for operator in (replace(convolution, options=convolution.options | factors), *after):
        x = add(replace(operator, inputs=[x, *operator.inputs[1:]]), operator.outputs[0], as_image(result))
    if len(result.shape) != 4:
        operators.append(movement("RESHAPE", x, np.array(result.shape, np.int32), last.origin))
    operators[-1].outputs = [result]
    return operators


def _long_sizes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _image_axes(batches: Tensor, convolution: Operator) -> list[int] | None:
    """The axes of the convolution's image that the spatial axes of the batches have become."""
    image = convolution.given_inputs[0].shape
    if image == batches.shape and len(image) == 4:
        return [1, 2]
    if len(batches.shape) != 3 or len(convolution.given_inputs) < 2:
        return None
    count, length, channels = batches.shape
    kernel = convolution.given_inputs[1].shape
    if image == (count, 1, length, channels) and kernel[1:2] == (1,):
        return [2]
    if image == (count, length, 1, channels) and kernel[2:3] == (1,):
        return [1]
    return None


def _is_plain(convolution: Operator) -> bool:
    steps = ("strideH", "strideW", "dilationHFactor", "dilationWFactor")
    options = convolution.options
    is_unit = all(options.get(name) == 1 for name in steps)
    return convolution.code in _CONVOLUTIONS and options.get("padding") == VALID and is_unit


def _works_by_channel(operator: Operator) -> bool:
    """Whether it treats every pixel alike, as a bias or an activation does."""
    if operator.code not in _ELEMENTWISE or operator.given_inputs[0].shape != operator.outputs[0].shape:
        return False
    return all(len(tensor.shape) < 2 for tensor in operator.given_inputs[1:])
