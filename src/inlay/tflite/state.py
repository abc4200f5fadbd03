"""The operators that keep state from one run to the next."""

from collections.abc import Iterable, Iterator

from inlay.results import NetworkStateKind
from inlay.tflite.objects import Flatbuffer, Operator, Tensor

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
READS_AND_ASSIGNMENTS = ("ASSIGN_VARIABLE", "READ_VARIABLE")
VARIABLE_OPERATORS = (*READS_AND_ASSIGNMENTS, "CALL_ONCE", "VAR_HANDLE")

# These are the places of an LSTM's operands. Each group of four has the gates in the order input, forget, cell, output.
INPUT_WEIGHTS = slice(1, 5)
RECURRENT_WEIGHTS = slice(5, 9)
BIASES = slice(12, 16)
HIDDEN_STATE = 18
CELL_STATE = 19
_PLAIN_LSTM_OPERANDS = {*range(9), *range(12, 16), HIDDEN_STATE, CELL_STATE}
# An SVDF has its input, feature weights, time weights, bias and state. Only the bias may be left out.
_REQUIRED_SVDF_OPERANDS = (0, 1, 2, 4)

_RELU = 1
_TANH = 4
# These custom operators of TensorFlow Lite Micro hold on to earlier inputs.
_WITH_MEMORY = ("CIRCULAR_BUFFER", "SignalDelay", "SignalFramer", "SignalOverlapAdd", "SignalStacker")

# A variable is known by its container, and by its name there.
Variable = tuple[bytes, bytes]


def has_state(operator: Operator) -> bool:
    if operator.is_custom:
        return operator.code in _WITH_MEMORY
    return operator.code in VARIABLE_OPERATORS or any(tensor.is_variable for tensor in operator.given_inputs)


def state_kind(operators: Iterable[Operator]) -> NetworkStateKind | None:
    stateful = [operator for operator in operators if has_state(operator)]
    if not stateful:
        return None
    if all(time_steps(operator) > 1 for operator in stateful):
        return "sequence"
    return "stream"


def time_steps(operator: Operator) -> int:
    """How many steps of a sequence the operator takes in one run."""
    if "SEQUENCE" not in operator.code or not operator.inputs:
        return 1
    sequence = operator.inputs[0]
    if sequence is None or len(sequence.shape) != 3:
        return 1
    if operator.options.get("timeMajor"):
        return sequence.shape[0]
    return sequence.shape[1]


def is_plain_lstm(operator: Operator) -> bool:
    """Whether it is a fused LSTM with four gates and tanh, and no peepholes, projection or normalization."""
    if operator.code != LSTM or operator.is_custom:
        return False
    if operator.options.get("fusedActivationFunction") != _TANH or operator.options.get("diagonalRecurrentTensors"):
        return False
    given = {index for index, tensor in enumerate(operator.inputs) if tensor}
    return given == _PLAIN_LSTM_OPERANDS


def _is_svdf_with_relu(operator: Operator) -> bool:
    if operator.code != "SVDF" or operator.is_custom or len(operator.inputs) != 5:
        return False
    if operator.options.get("fusedActivationFunction") != _RELU:
        return False
    return all(operator.has_input(index) for index in _REQUIRED_SVDF_OPERANDS)


def is_quantizable_layer(operator: Operator) -> bool:
    """Whether it is a float LSTM or SVDF that has an integer form. That of an SVDF always ends in a Relu."""
    if len(operator.outputs) != 1 or operator.outputs[0].dtype != "float32":
        return False
    return is_plain_lstm(operator) or _is_svdf_with_relu(operator)


def accesses(graph: Flatbuffer) -> Iterator[tuple[Variable, Operator]]:
    """Each operator of one subgraph that reads a variable's handle, with that variable."""
    handles: dict[Tensor, Variable] = {}
    for operator in graph.operators:
        if operator.code == "VAR_HANDLE" and operator.outputs:
            container = operator.options.get("container") or b""
            name = operator.options.get("sharedName") or b""
            handles[operator.outputs[0]] = (container, name)
        for tensor in operator.given_inputs:
            if tensor in handles:
                yield handles[tensor], operator


def count_variables(file: Flatbuffer) -> int:
    variables = set()
    for graph in file.graphs:
        for variable, _ in accesses(graph):
            variables.add(variable)
    return len(variables)


def quantizable_variables(file: Flatbuffer) -> dict[str, Variable]:
    """The float variables that only the first subgraph computes with. Another may give them constants to start from.

    The keys are the origins of the first subgraph's operators that read or assign one.
    """
    read = set()
    excluded = set()
    for variable, operator in accesses(file):
        if operator.code not in VARIABLE_OPERATORS or not _moves_one_float_tensor(operator):
            excluded.add(variable)
        elif operator.code == "READ_VARIABLE":
            read.add(variable)
    for graph in file.subgraphs:
        for variable, operator in accesses(graph):
            if not _assigns_float_constant(operator):
                excluded.add(variable)

    by_origin = {}
    for variable, operator in accesses(file):
        if variable in read and variable not in excluded:
            by_origin[operator.origin] = variable
    return by_origin


def _assigns_float_constant(operator: Operator) -> bool:
    only_handle_is_computed = len(operator.computed_inputs) <= 1
    return operator.code == "ASSIGN_VARIABLE" and only_handle_is_computed and _moves_one_float_tensor(operator)


def _moves_one_float_tensor(operator: Operator) -> bool:
    """Whether its only tensor, beside the variable's handle, is a float one."""
    tensors = [*operator.inputs[1:], *operator.outputs]
    return len(tensors) == 1 and tensors[0] is not None and tensors[0].dtype == "float32"
