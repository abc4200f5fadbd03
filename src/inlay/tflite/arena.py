"""The arena: the one block of RAM in which TensorFlow Lite Micro keeps a model's tensors, state and bookkeeping."""

import itertools

from inlay.tflite.objects import Flatbuffer
from inlay.tflite.schema import code_entry, code_of, packed, unpacked
from inlay.tflite.state import accesses
from inlay.tflite.tflm_kernels import CUSTOM_METHODS
from inlay.tflite.vocabulary import LAYERS

# Bytes of bookkeeping, as its allocator reports them for a 64-bit machine, rounded up.
_FOR_THE_MODEL = 2048
_FOR_A_TENSOR = 48
_FOR_AN_OPERATOR = 256
_FOR_A_CHANNEL = 8  # of a layer on the CPU: its multiplier and its shift
_FOR_AN_NPU_OPERAND = 16  # its address and its size, which the NPU's kernel hands to the driver


def peak_of_activations(graph: Flatbuffer) -> int:
    """The most bytes that are alive at once, if the operators run one by one."""
    end = len(graph.operators)
    born = dict.fromkeys(graph.inputs, 0) | {t: at for at, each in enumerate(graph.operators) for t in each.outputs}
    last = {t: at for at, each in enumerate(graph.operators) for t in each.inputs} | dict.fromkeys(graph.outputs, end)
    changes = [0] * (end + 2)
    for tensor, start in born.items():
        changes[start] += tensor.bytes
        changes[max(last.get(tensor, start), start) + 1] -= tensor.bytes
    return max(itertools.accumulate(changes))


def estimated_arena(file: Flatbuffer) -> int:
    tensors = [tensor for graph in file.graphs for tensor in graph.tensors]
    operators = list(file.all_operators())
    variables = {name: sum(t.bytes for t in each.outputs) for name, each in accesses(file) if each.outputs}
    state = sum(tensor.bytes for tensor in tensors if tensor.is_variable) + sum(variables.values())
    channels = sum(sum(t.shape[-1:]) for each in operators if each.code in LAYERS for t in each.outputs)
    bookkeeping = _FOR_A_TENSOR * len(tensors) + _FOR_AN_OPERATOR * len(operators) + _FOR_A_CHANNEL * channels
    # Vela places the activations itself, all within one tensor that its operator reads and nothing makes.
    scratch = (tensor.bytes for each in operators if each.is_for_an_npu for tensor in each.computed_inputs)
    activations = max([sum(map(peak_of_activations, file.graphs)), *scratch])
    return activations + state + _FOR_THE_MODEL + bookkeeping + npu_kernels_share(file)


def ample_arena(file: Flatbuffer) -> int:
    """A size that is surely enough, for a machine where memory is no concern."""
    tensors = (tensor for graph in file.graphs for tensor in graph.tensors if tensor.data is None)
    largest = max((tensor.bytes for tensor in tensors), default=0)
    return min(4 * estimated_arena(file) + 16 * largest + 2**20, 2**31 - 1)


def npu_kernels_share(file: Flatbuffer) -> int:
    operands = (len(each.inputs) + len(each.outputs) for each in file.all_operators() if each.is_for_an_npu)
    return sum(_FOR_AN_NPU_OPERAND * (count + 4) for count in operands)


def allocatable(content: bytes) -> bytes:
    """A copy whose tensors can be allocated, though not computed, where the kernels for its NPU and for the user's own
    operators are absent. Those operators become LOGICAL_AND, whose kernel checks nothing and asks for nothing."""
    model = unpacked(content)
    codes = enumerate(map(code_of, model.operatorCodes))
    absent = {index for index, (code, is_custom) in codes if is_custom and code not in CUSTOM_METHODS}
    for index in absent:
        model.operatorCodes[index] = code_entry("LOGICAL_AND")
    for operator in (each for graph in model.subgraphs for each in graph.operators if each.opcodeIndex in absent):
        operator.customOptions = None
    return packed(model, len(content))
