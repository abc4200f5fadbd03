"""A TFLite file that has several signatures is as many models."""

from collections.abc import Sequence
from dataclasses import replace

from inlay.errors import InputError
from inlay.load.models.network import NetworkFile, find_network, names_a_file
from inlay.load.recipe import Recipe
from inlay.tflite.flatbuffer import load, signature_names
from inlay.tflite.state import count_variables


def by_signature(files: Sequence[NetworkFile], wanted: Sequence[str]) -> list[NetworkFile]:
    """Each file once for each of its signatures, or for those that are `wanted`. A file that has one stays as it is."""
    models = []
    known = []
    for file in files:
        names = _names(file)
        known += names
        if len(names) < 2:
            models.append(file)
            continue
        chosen = [replace(file, signature=name) for name in names if name in wanted or not wanted]
        _refuse_shared_variables(chosen)
        models += chosen or [replace(file, signature=names[0])]
    for name in wanted:
        if name not in known:
            next_step = f"use one of {', '.join(known)}" if known else "leave out --signature"
            raise InputError(f'there is no signature "{name}".', next_step)
    return models


def with_first_signatures(recipe: Recipe) -> Recipe:
    """A bundle whose recipe names no signature has only the first of each file."""
    if recipe.signature:
        return recipe
    firsts = []
    for index, name in enumerate(recipe.model):
        revision = recipe.revision_of(index)
        file = find_network(name, revision) if names_a_file(name, revision) else None
        if file is not None:
            firsts += _names(file)[:1]
    return recipe.model_copy(update={"signature": tuple(firsts)})


def _names(file: NetworkFile) -> list[str]:
    if not file.is_tflite:
        return []
    return signature_names(file.path)


def _refuse_shared_variables(models: Sequence[NetworkFile]) -> None:
    if len(models) < 2:
        return
    with_state = [f'"{model.signature}"' for model in models if count_variables(load(model.path, model.signature))]
    if len(with_state) > 1:
        raise InputError(
            f"the signatures {', '.join(with_state)} of {models[0].path.name} use its variables, "
            "and the graphs of a bundle share none.",
            "choose one with --signature, or export the state as inputs and outputs",
        )
