"""The operators that keep state from one run to the next."""

from collections.abc import Iterable, Iterator

from inlay.results import StateKind
from inlay.tflite.objects import Flatbuffer, Operator, Tensor

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
READS_AND_ASSIGNMENTS = ("ASSIGN_VARIABLE", "READ_VARIABLE")
VARIABLE_OPERATORS = (*READS_AND_ASSIGNMENTS, "CALL_ONCE", "VAR_HANDLE")
# The places of an LSTM's operands. Each group of four has the gates in the order input, forget, cell, output.
INPUT_WEIGHTS = slice(1, 5)
RECURRENT_WEIGHTS = slice(5, 9)
BIASES = slice(12, 16)
HIDDEN_STATE = 18
CELL_STATE = 19
_PLAIN_LSTM = {*range(9), *range(12, 16), HIDDEN_STATE, CELL_STATE}
_RELU = 1
_TANH = 4
# TensorFlow Lite Micro's own custom operators that hold on to earlier inputs.
_WITH_MEMORY = ("CIRCULAR_BUFFER", "SignalDelay", "SignalFramer", "SignalOverlapAdd", "SignalStacker")

Variable = tuple[bytes, bytes]  # its container, and its name there


def has_state(operator: Operator) -> bool:
    if operator.is_custom:
        return operator.code in _WITH_MEMORY
    return operator.code in VARIABLE_OPERATORS or any(tensor and tensor.is_variable for tensor in operator.inputs)


def state_kind(operators: Iterable[Operator]) -> StateKind | None:
    if not (stateful := list(filter(has_state, operators))):
        return None
    return "sequence" if all(time_steps(operator) > 1 for operator in stateful) else "stream"


def time_steps(operator: Operator) -> int:
    """How many steps of a sequence the operator takes in one run."""
    shape = operator.inputs[0].shape if "SEQUENCE" in operator.code and operator.inputs and operator.inputs[0] else ()
    return shape[0 if operator.options.get("timeMajor") else 1] if len(shape) == 3 else 1


def is_plain_lstm(operator: Operator) -> bool:
    """Whether it is a fused LSTM with four gates and tanh, and no peepholes, projection or normalization."""
    given = {index for index, tensor in enumerate(operator.inputs) if tensor}
    options = operator.options
    is_usual = options.get("fusedActivationFunction") == _TANH and not options.get("diagonalRecurrentTensors")
    return operator.code == LSTM and not operator.is_custom and given == _PLAIN_LSTM and is_usual


def is_quantizable_layer(operator: Operator) -> bool:
    """Whether it is a float LSTM or SVDF that has an integer form. That of an SVDF always ends in a Relu."""
    is_svdf = operator.code == "SVDF" and len(operator.inputs) == 5 and all(operator.inputs[i] for i in (0, 1, 2, 4))
    has_form = is_plain_lstm(operator) or (is_svdf and operator.options.get("fusedActivationFunction") == _RELU)
    return has_form and not operator.is_custom and [tensor.dtype for tensor in operator.outputs] == ["float32"]


def accesses(graph: Flatbuffer) -> Iterator[tuple[Variable, Operator]]:
    """Each operator of one subgraph that reads a variable's handle, with that variable."""
    handles: dict[Tensor | None, Variable] = {}
    for operator in graph.operators:
        if operator.code == "VAR_HANDLE" and operator.outputs:
            names = operator.options
            handles[operator.outputs[0]] = names.get("container") or b"", names.get("sharedName") or b""
        yield from ((handles[tensor], operator) for tensor in operator.inputs if tensor in handles)


def count_variables(file: Flatbuffer) -> int:
    return len({variable for graph in file.graphs for variable, _ in accesses(graph)})


def quantizable_variables(file: Flatbuffer) -> dict[str, Variable]:
    """The float variables that only the first subgraph computes with, by the name of each operator there that reads
    or assigns one. Another subgraph may give them constants to start from."""
    found = list(accesses(file))
    read = {variable for variable, each in found if each.code == "READ_VARIABLE" and _holds_floats(each)}
    read -= {variable for variable, each in found if each.code not in VARIABLE_OPERATORS or not _holds_floats(each)}
    for variable, operator in (each for graph in file.subgraphs for each in accesses(graph)):
        if operator.code != "ASSIGN_VARIABLE" or len(operator.computed_inputs) > 1 or not _holds_floats(operator):
            read.discard(variable)
    return {operator.origin: variable for variable, operator in found if variable in read}


def _holds_floats(operator: Operator) -> bool:
    return [tensor and tensor.dtype for tensor in (*operator.inputs[1:], *operator.outputs)] == ["float32"]
