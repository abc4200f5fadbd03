"""Export any `nn.Module`, from examples of its arguments."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from inlay.errors import InputError
from inlay.load.pytorch.child.to_onnx import Exportable, TorchTensors, explained, write_onnx


def export_module(name: str, module: torch.nn.Module, example_inputs: Any, folder: Path) -> None:
    """The examples are a tensor, a tuple of arguments, or arguments by name. What is no tensor becomes a constant."""
    positional, by_name = _arguments(example_inputs)
    with explained(f"example_inputs do not fit {name}.forward", "pass a tuple of its arguments, or a dict of them"):
        signature = inspect.signature(module.forward)
        bound = signature.bind(*positional, **by_name)
    paths_and_leaves, structure = pytree.tree_flatten_with_path(dict(bound.arguments))
    leaves = {_name(path): leaf for path, leaf in paths_and_leaves}
    example = {key: leaf.detach() for key, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    if not example:
        raise InputError("example_inputs hold no tensor.", "pass a tensor for each input")

    def call(inputs: TorchTensors) -> TorchTensors:
        new_leaves = leaves | inputs
        arguments = pytree.tree_unflatten(list(new_leaves.values()), structure)
        rebound = inspect.BoundArguments(signature, arguments)
        return _named_tensors(module(*rebound.args, **rebound.kwargs), inputs)

    was_training = {submodule: submodule.training for submodule in module.modules()}
    try:
        write_onnx(Exportable(name, module.eval(), call, [example]), folder)
    finally:
        for submodule, training in was_training.items():
            submodule.training = training


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments by position and those by name, with NumPy's arrays as tensors."""
    if isinstance(example_inputs, Mapping):
        example_inputs = dict(example_inputs)
    given = pytree.tree_map_only(np.ndarray, torch.tensor, example_inputs)
    if isinstance(given, dict):
        return (), given
    if isinstance(given, tuple | list):
        return tuple(given), {}
    return (given,), {}


def _named_tensors(result: Any, inputs: TorchTensors) -> TorchTensors:
    """The tensors of a model's result, named by their keys or their places, and never as an input is."""
    if isinstance(result, Mapping):
        tree = dict(result)
    else:
        tree = {"output": result}
    paths_and_leaves, _ = pytree.tree_flatten_with_path(tree)
    tensors = {}
    for path, leaf in paths_and_leaves:
        if not isinstance(leaf, torch.Tensor):
            continue
        name = _name(path)
        if name in inputs:
            name += "_out"
        tensors[name] = leaf
    return tensors


def _name(path: tuple[Any, ...]) -> str:
    """A leaf's keys, places and attributes, joined."""
    return "_".join(str(step).strip("[].'") for step in path)
