"""The arena: the one block of RAM in which TensorFlow Lite Micro keeps a model's tensors, state and bookkeeping."""

import itertools

from inlay.tflite.objects import Flatbuffer
from inlay.tflite.schema import code_entry, code_of, packed, unpacked
from inlay.tflite.state import accesses
from inlay.tflite.tflm_kernels import CUSTOM_METHODS
from inlay.tflite.vocabulary import LAYERS

# These are bytes of bookkeeping, as its allocator reports them for a 64-bit machine, rounded up.
_FOR_THE_MODEL = 2048
_FOR_A_TENSOR = 48
_FOR_AN_OPERATOR = 256
# Each output channel of a layer on the CPU has a multiplier and a shift.
_FOR_A_CHANNEL = 8
# The NPU's kernel hands the address and the size of each operand to the driver.
_FOR_AN_NPU_OPERAND = 16

_LARGEST_ARENA = 2**31 - 1


def peak_of_activations(graph: Flatbuffer) -> int:
    """The most bytes that are alive at once, if the operators run one by one."""
    end = len(graph.operators)
    first_steps = dict.fromkeys(graph.inputs, 0)
    last_steps = {}
    for step, operator in enumerate(graph.operators):
        for tensor in operator.outputs:
            first_steps[tensor] = step
        for tensor in operator.given_inputs:
            last_steps[tensor] = step
    for tensor in graph.outputs:
        last_steps[tensor] = end

    growth_by_step = [0] * (end + 2)
    for tensor, first_step in first_steps.items():
        last_step = max(last_steps.get(tensor, first_step), first_step)
        growth_by_step[first_step] += tensor.bytes
        growth_by_step[last_step + 1] -= tensor.bytes
    return max(itertools.accumulate(growth_by_step))


def estimated_arena(file: Flatbuffer) -> int:
    return _activation_bytes(file) + _state_bytes(file) + _bookkeeping_bytes(file) + npu_kernels_share(file)


def _activation_bytes(file: Flatbuffer) -> int:
    size = sum(peak_of_activations(graph) for graph in file.graphs)
    # Vela places the activations itself, all within one tensor that its operator reads and nothing makes.
    for operator in file.all_operators():
        if operator.is_for_an_npu:
            for tensor in operator.computed_inputs:
                size = max(size, tensor.bytes)
    return size


def _state_bytes(file: Flatbuffer) -> int:
    variable_sizes = {}
    for variable, operator in accesses(file):
        if operator.outputs:
            variable_sizes[variable] = sum(tensor.bytes for tensor in operator.outputs)
    size = sum(variable_sizes.values())
    for tensor in file.all_tensors():
        if tensor.is_variable:
            size += tensor.bytes
    return size


def _bookkeeping_bytes(file: Flatbuffer) -> int:
    size = _FOR_THE_MODEL
    for graph in file.graphs:
        size += _FOR_A_TENSOR * len(graph.tensors)
        size += _FOR_AN_OPERATOR * len(graph.operators)
    for operator in file.all_operators():
        if operator.code not in LAYERS:
            continue
        for tensor in operator.outputs:
            if tensor.shape:
                size += _FOR_A_CHANNEL * tensor.shape[-1]
    return size


def ample_arena(file: Flatbuffer) -> int:
    """A size that is surely enough, for a machine where memory is no concern."""
    largest_tensor = 0
    for tensor in file.all_tensors():
        if tensor.data is None:
            largest_tensor = max(largest_tensor, tensor.bytes)
    return min(4 * estimated_arena(file) + 16 * largest_tensor + 2**20, _LARGEST_ARENA)


def npu_kernels_share(file: Flatbuffer) -> int:
    """The bytes that the kernels of the NPU's operators ask for."""
    size = 0
    for operator in file.all_operators():
        if operator.is_for_an_npu:
            operands = len(operator.inputs) + len(operator.outputs)
            size += _FOR_AN_NPU_OPERAND * (operands + 4)
    return size


def allocatable(content: bytes) -> bytes:
    """A copy whose tensors can be allocated, though not computed, without the NPU's kernel or the user's own.

    Those operators become LOGICAL_AND, whose kernel checks nothing and asks for nothing.
    """
    model = unpacked(content)
    replaced = set()
    for index, entry in enumerate(model.operatorCodes):
        code, is_custom = code_of(entry)
        if is_custom and code not in CUSTOM_METHODS:
            model.operatorCodes[index] = code_entry("LOGICAL_AND")
            replaced.add(index)
    for graph in model.subgraphs:
        for operator in graph.operators:
            if operator.opcodeIndex in replaced:
                operator.customOptions = None
    return packed(model, len(content))
