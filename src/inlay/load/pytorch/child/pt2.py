"""Export a .pt2 file, by running its graph as a module that calls nothing but PyTorch's operators on tensors."""

import math
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from inlay.errors import InputError
from inlay.graph.tensors import MAX_ELEMENTS
from inlay.load.pytorch.child.pt2_archive import Pt2Archive, computed_dtype
from inlay.load.pytorch.child.to_onnx import Exportable, TorchTensors, write_onnx
from inlay.load.pytorch.messages import ExportReply, Request

Json = dict[str, Any]
_ARITHMETIC = "add sub mul truediv floordiv mod neg pos eq ne lt le gt ge and_ or_"
# A graph computes its dynamic sizes with these functions.
_SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("float", "int", "ite", "max", "min", "not")},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
}
_FILE_OPERATORS = ("from_file", "save", "_print")
_ASSERTIONS = ("_assert_", "sym_constrain_range")
# These set a mode that means nothing for inference in float32. Beside each is the place of its subgraph's argument.
_WRAPPERS = {"torch.ops.higher_order.wrap_with_set_grad_enabled": 1, "torch.ops.higher_order.wrap_with_autocast": 4}
# The schema gives this kind to an argument that is passed by name.
_KEYWORD = 2
# Arguments of these kinds hold their value as JSON has it.
_LITERALS = {"int", "ints", "int_lists", "bool", "bools", "string", "strings"}
# Arguments of these kinds hold another argument, or a list of them.
_CONTAINERS = {
    *("tensor", "optional_tensor", "sym_int", "sym_bool", "sym_float"),
    *("tensors", "optional_tensors", "sym_ints", "sym_bools", "sym_floats", "nested_tensors"),
}
# Where and how a tensor lies changes none of its values, so arguments of these kinds always get the same.
_FIXED_VALUES = {"none": None, "device": "cpu", "layout": torch.strided, "memory_format": torch.contiguous_format}
# Inputs of these kinds are weights. Beside each is the field that has its name in the model.
_WEIGHT_KINDS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


def export_pt2(request: Request) -> ExportReply:
    archive = Pt2Archive(Path(request.path))
    module = archive.program["graph_module"]
    model = _Graph(module["graph"], archive.name)
    weights, input_metas = _inputs(archive)
    buffer_names = {}
    for number, (name, tensor) in enumerate(weights.items()):
        buffer_names[name] = f"weight_{number}"
        model.register_buffer(buffer_names[name], tensor)
    output_specs = module["signature"]["output_specs"]
    user_outputs = [index for index, spec in enumerate(output_specs) if "user_output" in spec]

    def call(inputs: TorchTensors) -> TorchTensors:
        buffers = {name: model.get_buffer(buffer_name) for name, buffer_name in buffer_names.items()}
        results = model(buffers | inputs)
        tensors = [results[index] for index in user_outputs if isinstance(results[index], torch.Tensor)]
        if len(tensors) == 1:
            return {"output": tensors[0]}
        return {f"output_{index}": tensor for index, tensor in enumerate(tensors)}

    dynamic = {name: _dynamic_axes(meta) for name, meta in input_metas.items()}
    example = {name: _example(meta) for name, meta in input_metas.items()}
    layer_names = {}
    for name, submodule in model.named_modules():
        if isinstance(submodule, _Node):
            layer_names[name] = submodule.layer
    write_onnx(Exportable(archive.name, model.eval(), call, [example], dynamic, layer_names), Path.cwd())
    return ExportReply()


def _inputs(archive: Pt2Archive) -> tuple[TorchTensors, dict[str, Json]]:
    """The graph's inputs by name: the tensor of each weight, and the type and sizes of each input of the user's."""
    module = archive.program["graph_module"]
    stored = archive.tensors()
    weights = {}
    input_metas = {}
    for spec in module["signature"]["input_specs"]:
        ((kind, fields),) = spec.items()
        if kind in _WEIGHT_KINDS:
            name_in_model = fields[_WEIGHT_KINDS[kind]]
            weights[fields["arg"]["name"]] = stored[name_in_model]
        elif kind == "user_input" and "as_tensor" in fields["arg"]:
            name = fields["arg"]["as_tensor"]["name"]
            input_metas[name] = module["graph"]["tensor_values"][name]
        elif kind != "constant_input" and "as_none" not in fields["arg"]:
            raise InputError(f"{archive.name} has an input that is no tensor.", "export it with tensors for inputs")
    return weights, input_metas


class _Graph(torch.nn.Module):
    def __init__(self, graph: Json, file: str) -> None:
        super().__init__()
        self.graph = graph
        self.nodes = torch.nn.ModuleList()
        for node in graph["nodes"]:
            is_assertion = any(word in node["target"] for word in _ASSERTIONS)
            if not is_assertion:
                self.nodes.append(_Node(node, file))

    def forward(self, values: Json) -> list[Any]:
        for node in self.nodes:
            node(values)
        return [_value(output, values) for output in self.graph["outputs"]]


class _Node(torch.nn.Module):
    """Each is a module of its own, so that its ONNX nodes can be traced to the user's layer."""

    def __init__(self, node: Json, file: str) -> None:
        super().__init__()
        self.node = node
        self.layer = _layer_of(node)
        target = node["target"]
        if target in _WRAPPERS:
            subgraph_input = node["inputs"][_WRAPPERS[target]]
            self.inner = _Graph(subgraph_input["arg"]["as_graph"]["graph"], file)
        else:
            self.function = _operator(target, file)

    def forward(self, values: Json) -> None:
        """Read the node's inputs from `values`, and add its outputs to them."""
        if self.node["target"] in _WRAPPERS:
            results = self._run_subgraph(values)
        else:
            results = self._run_operator(values)
        _bind(self.node["outputs"], results, values)

    def _run_subgraph(self, values: Json) -> Any:
        first_operand = _WRAPPERS[self.node["target"]] + 1
        operands = [_value(given["arg"], values) for given in self.node["inputs"][first_operand:]]
        inner_values: Json = {}
        _bind(self.inner.graph["inputs"], operands, inner_values)
        return self.inner(inner_values)

    def _run_operator(self, values: Json) -> Any:
        positional = []
        by_name = {}
        for given in self.node["inputs"]:
            value = _value(given["arg"], values)
            if given.get("kind") == _KEYWORD:
                by_name[given["name"]] = value
            else:
                positional.append(value)
        result = self.function(*positional, **by_name)
        if len(self.node["outputs"]) > 1:
            return result
        return [result]


def _layer_of(node: Json) -> str:
    """The path of the innermost module that the node was traced in. Each entry of the stack is "key,path,class"."""
    stack: str = node["metadata"].get("nn_module_stack", "")
    innermost = stack.split(";")[-1].split(",")
    if len(innermost) < 2:
        return ""
    return innermost[1]


def _operator(target: str, file: str) -> Callable[..., Any]:
    if target in _SIZE_FUNCTIONS:
        return _SIZE_FUNCTIONS[target]
    match target.split("."):
        case ["torch", "ops", "aten", name, overload] if name not in _FILE_OPERATORS:
            overloads = getattr(torch.ops.aten, name, None)
            found = getattr(overloads, overload, None)
            if isinstance(found, torch._ops.OpOverload):
                return found
    raise InputError(
        f'{file} calls "{target[:80]}", and Inlay runs only PyTorch\'s own operators on tensors.',
        "export the model to ONNX, or pass the module itself to inlay.build",
    )


def _value(argument: Any, values: Json) -> Any:
    """The value of an argument as the file has it. `values` has those that the graph has made, by name."""
    if isinstance(argument, list):
        return [_value(item, values) for item in argument]
    ((key, content),) = argument.items()
    kind = key.removeprefix("as_")
    if kind == "name":
        return values[content]
    if kind in _LITERALS:
        return content
    # An infinity is stored as text.
    if kind == "float":
        return float(content)
    if kind == "floats":
        return [float(number) for number in content]
    if kind in _CONTAINERS:
        return _value(content, values)
    if kind == "scalar_type":
        return computed_dtype(content)
    return _FIXED_VALUES[kind]


def _bind(arguments: Sequence[Any], results: Sequence[Any], values: Json) -> None:
    """Put each result into `values`, under the name that its argument has."""
    for argument, result in zip(arguments, results, strict=False):
        ((kind, content),) = argument.items()
        if kind in ("name", "as_name"):
            values[content] = result
        elif isinstance(content, list):
            inner_arguments = [item for item in content if isinstance(item, dict)]
            _bind(inner_arguments, result, values)
        elif isinstance(content, dict):
            _bind([content], [result], values)


def _dynamic_axes(meta: Json) -> dict[int, str]:
    """A name for each dynamic size, from an expression such as "Symbol('s77', positive=True, integer=True)"."""
    names = {}
    for axis, size in enumerate(meta["sizes"]):
        if "as_expr" not in size:
            continue
        expression = str(size["as_expr"]["expr_str"])
        if expression.startswith("Symbol('"):
            names[axis] = expression.split("'")[1]
        else:
            names[axis] = "".join(character for character in expression if character.isalnum())
    return names


def _example(meta: Json) -> torch.Tensor:
    """Make up an input, as the file's own example is a pickle."""
    shape = []
    for size in meta["sizes"]:
        if "as_int" in size:
            shape.append(size["as_int"])
        else:
            shape.append(max(size["as_expr"]["hint"]["as_int"], 2))
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"an input has more than {MAX_ELEMENTS:,} elements.", "export the model with a smaller one")
    dtype = computed_dtype(meta["dtype"])
    if dtype.is_floating_point:
        return torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return torch.ones(shape, dtype=dtype)  # Integers may be indices or masks, so they are all 1.
