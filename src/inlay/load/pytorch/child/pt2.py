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
from inlay.load.pytorch.child.to_onnx import Exportable, Tensors, write_onnx
from inlay.load.pytorch.messages import ExportReply, Request

Json = dict[str, Any]
_ARITHMETIC = "add sub mul truediv floordiv mod neg pos eq ne lt le gt ge and_ or_"
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("float", "int", "ite", "max", "min", "not")},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
}
_TOUCH_FILES = ("from_file", "save", "_print")
_ONLY_ASSERT = ("_assert_", "sym_constrain_range")
# By the place of their subgraph among their arguments. They set a mode that means nothing for inference in float32.
_WRAPPERS = {"torch.ops.higher_order.wrap_with_set_grad_enabled": 1, "torch.ops.higher_order.wrap_with_autocast": 4}
_PLAIN = {"int", "ints", "int_lists", "bool", "bools", "string", "strings"}
_LISTS = {"tensors", "optional_tensors", "sym_ints", "sym_bools", "sym_floats", "nested_tensors"}
_STATE = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


def export_pt2(request: Request) -> ExportReply:
    archive = Pt2Archive(Path(request.path))
    module = archive.program["graph_module"]
    graph = module["graph"]
    model = _Graph(graph, archive.name)
    state = archive.tensors()
    known: Json = {}  # the graph's inputs that are not the user's
    metas = {}
    for spec in module["signature"]["input_specs"]:
        ((kind, fields),) = spec.items()
        if kind in _STATE:
            known[fields["arg"]["name"]] = state[fields[_STATE[kind]]]
        elif kind == "user_input" and "as_tensor" in fields["arg"]:
            name = fields["arg"]["as_tensor"]["name"]
            metas[name] = graph["tensor_values"][name]
        elif kind != "constant_input" and "as_none" not in fields["arg"]:
            raise InputError(f"{archive.name} has an input that is no tensor.", "export it with tensors for inputs")
    for number, tensor in enumerate(known.values()):
        model.register_buffer(f"weight_{number}", tensor)
    kept = [index for index, spec in enumerate(module["signature"]["output_specs"]) if "user_output" in spec]

    def call(inputs: Tensors) -> Tensors:
        results = model({name: model.get_buffer(f"weight_{number}") for number, name in enumerate(known)} | inputs)
        tensors = [results[index] for index in kept if isinstance(results[index], torch.Tensor)]
        return {"output" if len(tensors) == 1 else f"output_{index}": each for index, each in enumerate(tensors)}

    dynamic = {
        name: {axis: _dimension(size) for axis, size in enumerate(meta["sizes"]) if "as_expr" in size}
        for name, meta in metas.items()
    }
    layers = {name: each.layer for name, each in model.named_modules() if isinstance(each, _Node)}
    examples = [{name: _example(meta) for name, meta in metas.items()}]
    write_onnx(Exportable(archive.name, model.eval(), call, examples, dynamic, layers), Path.cwd())
    return ExportReply()


class _Graph(torch.nn.Module):
    def __init__(self, graph: Json, file: str) -> None:
        super().__init__()
        self.graph = graph
        nodes = (node for node in graph["nodes"] if not any(word in node["target"] for word in _ONLY_ASSERT))
        self.nodes = torch.nn.ModuleList(_Node(node, file) for node in nodes)

    def forward(self, values: Json) -> list[Any]:
        for node in self.nodes:
            node(values)
        return [_value(output, values) for output in self.graph["outputs"]]


class _Node(torch.nn.Module):
    """Each is a module of its own, so that its ONNX nodes can be traced to the user's layer."""

    def __init__(self, node: Json, file: str) -> None:
        super().__init__()
        self.node = node
        # Each entry of the stack is "key,path,class".
        self.layer = [*node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(","), ""][1]
        target = node["target"]
        if target in _WRAPPERS:
            self.inner = _Graph(node["inputs"][_WRAPPERS[target]]["arg"]["as_graph"]["graph"], file)
        else:
            self.function = _operator(target, file)

    def forward(self, values: Json) -> None:
        target = self.node["target"]
        inputs = self.node["inputs"]
        if target in _WRAPPERS:
            inner: Json = {}
            passed = [_value(each["arg"], values) for each in inputs[_WRAPPERS[target] + 1 :]]
            _bind(self.inner.graph["inputs"], passed, inner)
            results = self.inner(inner)
        else:
            by_name = {each["name"]: _value(each["arg"], values) for each in inputs if each.get("kind") == 2}
            result = self.function(
                *(_value(each["arg"], values) for each in inputs if each.get("kind") != 2), **by_name
            )
            results = result if len(self.node["outputs"]) > 1 else [result]
        _bind(self.node["outputs"], results, values)


def _operator(target: str, file: str) -> Callable[..., Any]:
    if target in _ON_SIZES:
        return _ON_SIZES[target]
    match target.split("."):
        case ["torch", "ops", "aten", name, overload] if name not in _TOUCH_FILES:
            found = getattr(getattr(torch.ops.aten, name, None), overload, None)
            if isinstance(found, torch._ops.OpOverload):
                return found
    raise InputError(
        f'{file} calls "{target[:80]}", and Inlay runs only PyTorch\'s own operators on tensors.',
        "export the model to ONNX, or pass the module itself to inlay.build",
    )


def _value(argument: Any, values: Json) -> Any:
    if isinstance(argument, list):
        return [_value(each, values) for each in argument]
    ((key, content),) = argument.items()
    kind = key.removeprefix("as_")
    if kind == "name":
        return values[content]
    if kind in _PLAIN:
        return content
    if kind in ("float", "floats"):  # An infinity is stored as text.
        return float(content) if kind == "float" else list(map(float, content))
    if kind in _LISTS or kind in ("tensor", "optional_tensor", "sym_int", "sym_bool", "sym_float"):
        return _value(content, values)
    if kind == "scalar_type":
        return computed_dtype(content)
    # Where and how a tensor lies changes none of its values.
    return {"none": None, "device": "cpu", "layout": torch.strided, "memory_format": torch.contiguous_format}[kind]


def _bind(arguments: Sequence[Any], results: Sequence[Any], values: Json) -> None:
    for argument, result in zip(arguments, results, strict=False):
        ((kind, content),) = argument.items()
        if kind in ("name", "as_name"):
            values[content] = result
        elif isinstance(content, list):
            _bind([each for each in content if isinstance(each, dict)], result, values)
        elif isinstance(content, dict):
            _bind([content], [result], values)


def _dimension(size: Json) -> str:
    """The name of a dynamic size, from such as "Symbol('s77', positive=True, integer=True)"."""
    text = str(size["as_expr"]["expr_str"])
    return text.split("'")[1] if text.startswith("Symbol('") else "".join(filter(str.isalnum, text))


def _example(meta: Json) -> torch.Tensor:
    """The file's own example is a pickle. Integers may be indices or masks, so they are all 1."""
    shape = [
        size["as_int"] if "as_int" in size else max(size["as_expr"]["hint"]["as_int"], 2) for size in meta["sizes"]
    ]
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"an input has more than {MAX_ELEMENTS:,} elements.", "export the model with a smaller one")
    dtype = computed_dtype(meta["dtype"])
    random = torch.Generator().manual_seed(0)
    return torch.rand(shape, generator=random) if dtype.is_floating_point else torch.ones(shape, dtype=dtype)
