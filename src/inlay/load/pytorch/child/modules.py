"""Export any `nn.Module`, from examples of its arguments."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from inlay.errors import InputError
from inlay.load.pytorch.child.to_onnx import Exportable, Tensors, explained, write_onnx


def export_module(name: str, module: torch.nn.Module, example_inputs: Any, folder: Path) -> None:
    """The examples are a tensor, a tuple of arguments, or arguments by name. What is no tensor becomes a constant."""
    given = dict(example_inputs) if isinstance(example_inputs, Mapping) else example_inputs
    given = pytree.tree_map_only(np.ndarray, torch.tensor, given)
    arguments = () if isinstance(given, dict) else tuple(given) if isinstance(given, tuple | list) else (given,)
    with explained(f"example_inputs do not fit {name}.forward", "pass a tuple of its arguments, or a dict of them"):
        signature = inspect.signature(module.forward)
        bound = signature.bind(*arguments, **(given if isinstance(given, dict) else {}))
    paths_and_leaves, structure = pytree.tree_flatten_with_path(dict(bound.arguments))
    leaves = {_name(path): leaf for path, leaf in paths_and_leaves}
    example = {key: leaf.detach() for key, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    if not example:
        raise InputError("example_inputs hold no tensor.", "pass a tensor for each input")

    def call(inputs: Tensors) -> Tensors:
        again = inspect.BoundArguments(signature, pytree.tree_unflatten(list((leaves | inputs).values()), structure))
        return named_tensors(module(*again.args, **again.kwargs), taken=inputs)

    was_training = {each: each.training for each in module.modules()}
    try:
        write_onnx(Exportable(name, module.eval(), call, [example]), folder)
    finally:
        for each, training in was_training.items():
            each.training = training


def named_tensors(result: Any, taken: Tensors) -> Tensors:
    """The tensors of a model's result, named by their keys or their places, and never as an input is."""
    is_keyed = isinstance(result, Mapping)
    paths_and_leaves, _ = pytree.tree_flatten_with_path(dict(result) if is_keyed else {"output": result})
    tensors = {_name(path): leaf for path, leaf in paths_and_leaves if isinstance(leaf, torch.Tensor)}
    return {f"{name}_out" if name in taken else name: tensor for name, tensor in tensors.items()}


def _name(path: tuple[Any, ...]) -> str:
    """A leaf's keys, places and attributes, joined."""
    return "_".join(str(step).strip("[].'") for step in path)
