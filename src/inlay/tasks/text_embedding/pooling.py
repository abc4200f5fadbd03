"""From a vector for each token to one for the text, as the modules of a sentence-transformers model say."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, PrivateAttr

from inlay.errors import InputError, explain_os_errors
from inlay.graph.arrays import Array
from inlay.load.models.sentence_modules import (
    MODULES,
    Activation,
    DenseModule,
    LayerNormModule,
    PoolingMode,
    SentenceModel,
    VectorModule,
    read_sentence_model,
)
from inlay.load.pytorch.messages import FEATURES
from inlay.measures import Arrays
from inlay.tasklib.modalities.encoder import ItemInGraph
from inlay.tasklib.modalities.text.encoder import IS_POOLED
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import AnswersInGraph, sigmoid
from inlay.tasklib.prediction.vectors import Vectors, output_embedding, unit, unit_in_graph
from inlay.tasks.text_embedding.in_graph import activated_in_graph, pooled_in_graph

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph

_WEIGHTS = "dense.safetensors"
# An export that holds all of the modules has this output.
_WHOLE = "sentence_embedding"
_TOKEN_OUTPUTS = ("token_embeddings", "last_hidden_state")
_AS_TENSORS = "build it with --task tensors, and pool its outputs yourself"
_LAYER_NORM_EPSILON = 1e-5


class Step(BaseModel):
    kind: Literal["Dense", "Normalize", "LayerNorm"]
    activation: Activation = "Identity"
    residual: bool = False


class Pooling(Vectors, AnswersInGraph):
    output: str
    # There are no modes where the model pools its tokens itself.
    modes: tuple[PoolingMode, ...]
    steps: tuple[Step, ...] = ()
    # Only so many of the vector's first numbers are kept.
    dimensions: int | None = None
    _weights: dict[str, Array] = PrivateAttr(default_factory=dict)

    @classmethod
    def of(cls, model: Described) -> Self:
        name = model.files.name
        saved = read_sentence_model(model.files, "SentenceTransformer")
        leaves_out_prompt = saved.pooling and not saved.pooling.include_prompt and any(saved.prompts.values())
        if leaves_out_prompt:  # A graph that pools its tokens itself is not told which are the prompt's.
            output = model.output([FEATURES, *_TOKEN_OUTPUTS], 3)
        else:
            output = model.output([FEATURES, _WHOLE, "text_embeds", *_TOKEN_OUTPUTS], 2, 3)
        shape = model.outputs[output]

        modes: tuple[PoolingMode, ...] = ()
        if len(shape) == 2:
            if output == _WHOLE or (saved.pooling and output not in (FEATURES, "text_embeds")):
                return cls(output=output, modes=(), dimensions=saved.truncate_dim)
            if saved.pooling:
                raise InputError(f"{name} has a Pooling module, and gives no vector for each token.", _AS_TENSORS)
        elif saved.pooling:
            modes = saved.pooling.pooling_mode
        elif saved.is_described:
            raise InputError(f"{MODULES} of {name} has no Pooling after its Transformer.", _AS_TENSORS)
        elif model.files.architecture.endswith("ForCausalLM") and model.files.config.get("is_causal", True):
            modes = ("lasttoken",)
        else:
            model.warnings.append(f"{name} does not say how its tokens are pooled, so it is by their mean.")
            modes = ("mean",)
        width = shape[-1] or 0
        if modes:  # The vectors of several modes are joined.
            width *= len(modes)
        steps = _read_steps(model, saved, width)
        return cls(output=output, modes=modes, steps=steps, dimensions=saved.truncate_dim)

    @property
    def file_names(self) -> Sequence[str]:
        if all(step.kind == "Normalize" for step in self.steps):
            return []
        return [_WEIGHTS]

    def load_files(self, files: Mapping[str, bytes]) -> None:
        if self.file_names:
            self._weights = _arrays(files[_WEIGHTS], _WEIGHTS)

    def read(self, inputs: Arrays, outputs: Arrays) -> Array:
        vector: Array = outputs[self.output][0]
        if self.modes:
            positions = np.flatnonzero(inputs.get(IS_POOLED, inputs["attention_mask"][0]))
            if not len(positions):
                positions = np.array([0])
            tokens = vector[positions].astype(np.float64)
            vector = np.concatenate([_pooled(tokens, positions, mode) for mode in self.modes])
        for number, step in enumerate(self.steps):
            vector = self._applied(number, step, vector)
        shortened: Array = vector[: self.dimensions]
        return shortened

    def _applied(self, number: int, step: Step, vector: Array) -> Array:
        result: Array
        if step.kind == "Normalize":
            result = unit(vector)
        elif step.kind == "LayerNorm":
            standardized = (vector - vector.mean()) / np.sqrt(vector.var() + _LAYER_NORM_EPSILON)
            result = standardized * self._weights[f"{number}.norm.weight"] + self._weights[f"{number}.norm.bias"]
        else:
            result = self._weights[f"{number}.linear.weight"] @ vector + self._weights.get(f"{number}.linear.bias", 0)
            result = _activated(result, step.activation)
        if step.residual:
            projection = self._weights.get(f"{number}.residual.weight")
            if projection is None:
                result = result + vector
            else:
                result = result + projection @ vector
        return result

    def answer_in(self, host: HostGraph, item: ItemInGraph, outputs: Mapping[str, Expr]) -> None:
        vector = outputs[self.output][0]
        if self.modes:
            is_pooled = item.arrays.get(IS_POOLED)
            if is_pooled is None:
                is_pooled = item.arrays["attention_mask"][0].astype(bool)
            positions = is_pooled.nonzero()
            positions = host.concat([positions, host.sizes(0)])[: positions.size(0).at_least(1)]
            tokens = vector[positions].astype(np.float64)
            vector = host.concat([pooled_in_graph(tokens, positions, mode) for mode in self.modes])
        vector = vector.astype(np.float32)
        for number, step in enumerate(self.steps):
            vector = self._applied_in_graph(number, step, vector)
        output_embedding(host, vector[: self.dimensions])

    def _applied_in_graph(self, number: int, step: Step, vector: Expr) -> Expr:
        weights = self._weights
        if step.kind == "Normalize":
            result = unit_in_graph(vector)
        elif step.kind == "LayerNorm":
            affine = weights[f"{number}.norm.weight"], weights[f"{number}.norm.bias"]
            result = vector.op("LayerNormalization", *affine, epsilon=_LAYER_NORM_EPSILON)
        else:
            result = vector @ weights[f"{number}.linear.weight"].T + weights.get(f"{number}.linear.bias", 0)
            result = activated_in_graph(result, step.activation)
        if not step.residual:
            return result
        if f"{number}.residual.weight" in weights:
            return result + vector @ weights[f"{number}.residual.weight"].T
        return result + vector

    def instructions(self) -> str:
        steps = [f"take {json.dumps(self.output)}"]
        if self.modes:
            steps.append(f"pool the tokens that are not padding, by sentence-transformers' {' and '.join(self.modes)}")
        for number, step in enumerate(self.steps):
            if step.kind == "Normalize":
                steps.append("scale it to a length of 1")
            elif step.kind == "LayerNorm":
                steps.append(f'apply the LayerNorm "{number}.norm" of {_WEIGHTS}')
            else:
                steps.append(f'apply "{number}.linear" of {_WEIGHTS}, and then {step.activation}')
            if f"{number}.residual.weight" in self._weights:
                steps.append(f'add that layer\'s input, through "{number}.residual"')
            elif step.residual:
                steps.append("add that layer's input")
        if self.dimensions:
            steps.append(f"keep its first {self.dimensions} numbers")
        return f"For the text's vector: {'; '.join(steps)}."


def _pooled(tokens: Array, positions: Array, mode: PoolingMode) -> Array:
    vector: Array
    match mode:
        case "cls":
            vector = tokens[0]
        case "lasttoken":
            vector = tokens[-1]
        case "max":
            vector = tokens.max(axis=0)
        case "weightedmean":
            vector = np.average(tokens, axis=0, weights=positions + 1)
        case "mean":
            vector = tokens.mean(axis=0)
        case "mean_sqrt_len_tokens":
            vector = tokens.sum(axis=0) / np.sqrt(len(tokens))
    return vector


def _activated(vector: Array, activation: Activation) -> Array:
    result: Array
    match activation:
        case "Identity":
            result = vector
        case "Tanh":
            result = np.tanh(vector)
        case "ReLU":
            result = vector.clip(min=0)
        case "GELU":
            result = vector * (1 + np.vectorize(math.erf)(vector / math.sqrt(2))) / 2
        case "Sigmoid":
            result = sigmoid(vector)
        case "SiLU":
            result = vector * sigmoid(vector)
    return result


def _read_steps(model: Described, saved: SentenceModel, width: int) -> tuple[Step, ...]:
    """The modules after the pooling, whose vector has `width` numbers. Their weights go into the bundle."""
    steps = []
    weights: dict[str, Array] = {}
    for number, (folder, module) in enumerate(saved.later):
        step, shapes = _step_of(module, width)
        steps.append(step)
        if shapes:
            for name, array in _module_weights(model, folder, shapes).items():
                weights[f"{number}.{name}"] = array
        if isinstance(module, DenseModule):
            width = module.out_features
    if weights:
        model.bundle_files[_WEIGHTS] = safetensors.numpy.save(weights)
    return tuple(steps)


def _step_of(module: VectorModule, width: int) -> tuple[Step, dict[str, tuple[int, ...]]]:
    """The step, and the shapes of its weights."""
    if isinstance(module, LayerNormModule):
        return Step(kind="LayerNorm"), {"norm.weight": (width,), "norm.bias": (width,)}
    if not isinstance(module, DenseModule):
        return Step(kind="Normalize"), {}
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (module.out_features, width)}
    if module.bias:
        shapes["linear.bias"] = (module.out_features,)
    if module.use_residual and width != module.out_features:
        shapes["residual.weight"] = (module.out_features, width)
    return Step(kind="Dense", activation=module.activation_function, residual=module.use_residual), shapes


def _module_weights(model: Described, folder: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    path = model.files.file(f"{folder}/model.safetensors")
    if not path.is_file():
        raise InputError(
            f"{folder} of {model.files.name} has no safetensors weights, and Inlay opens no pickled ones.",
            "load the model with sentence-transformers, and save it again",
        )
    with explain_os_errors(path):
        arrays = _arrays(path.read_bytes(), str(path))
    if {name: array.shape for name, array in arrays.items()} != shapes:
        raise InputError(f"{path} does not hold the weights that its config.json implies.", "fetch both files again")
    return arrays


def _arrays(content: bytes, where: str) -> dict[str, Array]:
    try:
        return {name: array.astype(np.float32) for name, array in safetensors.numpy.load(content).items()}
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"{where} cannot be read: {error}.", "fetch the file again") from None
