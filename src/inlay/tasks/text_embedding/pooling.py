"""From a vector for each token to one for the text, as the modules of a sentence-transformers model say."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, PrivateAttr, ValidationError

from inlay.errors import InputError, describe_invalid, explain_os_errors
from inlay.files import parse_json, read_text
from inlay.graph.arrays import Array
from inlay.load.pytorch.messages import FEATURES
from inlay.measures import Arrays
from inlay.tasks.prediction.head import Described
from inlay.tasks.prediction.vectors import Vectors, unit

MODULES = "modules.json"
_DENSE_WEIGHTS = "dense.safetensors"
_AS_TENSORS = "build it with --task tensors, and pool its outputs yourself"
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# Older files have a switch for each mode. The vectors of several are joined in this order.
_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class Step(BaseModel):
    kind: Literal["Dense", "Normalize"]
    activation: Literal["Identity", "Tanh", "ReLU"] = "Identity"


class Pooling(Vectors):
    output: str
    modes: tuple[Mode, ...]  # none, where the model pools its tokens itself
    steps: tuple[Step, ...] = ()
    _weights: dict[str, Array] = PrivateAttr(default_factory=dict)

    @classmethod
    def of(cls, model: Described) -> Self:
        names = [FEATURES, "sentence_embedding", "text_embeds", "token_embeddings", "last_hidden_state"]
        output = model.output(names, 2, 3)
        if len(model.outputs[output]) == 2:
            return cls(output=output, modes=())
        if not model.files.has(MODULES):
            model.warnings.append(f"{model.files.name} does not say how its tokens are pooled, so it is by their mean.")
            return cls(output=output, modes=("mean",))
        try:
            return cls.model_validate({"output": output, **_read_modules(model)})
        except InputError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            why = describe_invalid(error) if isinstance(error, ValidationError) else f"{MODULES} is damaged"
            raise InputError(f"Inlay cannot follow the modules of {model.files.name}: {why}.", _AS_TENSORS) from None

    @property
    def file_names(self) -> Sequence[str]:
        return [_DENSE_WEIGHTS] * any(step.kind == "Dense" for step in self.steps)

    def load_files(self, files: Mapping[str, bytes]) -> None:
        self._weights = _arrays(files[_DENSE_WEIGHTS], _DENSE_WEIGHTS) if self.file_names else {}

    def read(self, inputs: Arrays, outputs: Arrays) -> Array:
        vector: Array = outputs[self.output][0]
        if self.modes:
            tokens = vector[inputs["attention_mask"][0] != 0].astype(np.float64)
            vector = np.concatenate([_pooled(tokens if len(tokens) else vector[:1], mode) for mode in self.modes])
        for number, step in enumerate(self.steps):
            if step.kind == "Normalize":
                vector = unit(vector)
                continue
            vector = self._weights[f"{number}.linear.weight"] @ vector + self._weights.get(f"{number}.linear.bias", 0)
            vector = {"Identity": vector, "Tanh": np.tanh(vector), "ReLU": vector.clip(min=0)}[step.activation]
        return vector

    def instructions(self) -> str:
        steps = [f"take {json.dumps(self.output)}"]
        if self.modes:
            steps.append(f"pool the tokens that are not padding, by sentence-transformers' {' and '.join(self.modes)}")
        for number, step in enumerate(self.steps):
            dense = f'apply "{number}.linear" of {_DENSE_WEIGHTS}, and then {step.activation}'
            steps.append(dense if step.kind == "Dense" else "scale it to a length of 1")
        return f"For the text's vector: {'; '.join(steps)}."


def _pooled(tokens: Array, mode: Mode) -> Array:
    vector: Array
    match mode:
        case "cls" | "lasttoken":
            vector = tokens[0 if mode == "cls" else -1]
        case "max":
            vector = tokens.max(axis=0)
        case "weightedmean":
            vector = np.average(tokens, axis=0, weights=np.arange(1, len(tokens) + 1))
        case _:
            vector = tokens.sum(axis=0) / (len(tokens) if mode == "mean" else np.sqrt(len(tokens)))
    return vector


def _read_modules(model: Described) -> dict[str, Any]:
    files = model.files
    transformer, pooling, *later = parse_json(read_text(files.file(MODULES)), f"{MODULES} of {files.name}")
    kinds = [each["type"].rpartition(".")[2] for each in (transformer, pooling, *later)]
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise InputError(f"{files.name} starts with the modules {' and '.join(kinds[:2])}.", _AS_TENSORS)
    settings = files.settings(f"{pooling['path']}/config.json")
    has_prompt = files.settings("config_sentence_transformers.json").get("default_prompt_name")
    if has_prompt and not settings.get("include_prompt", True):
        raise InputError(f"{files.name} leaves its prompt out when it pools, which Inlay does not.", _AS_TENSORS)
    modes = settings.get("pooling_mode") or [
        mode for key, mode in _SWITCHES.items() if settings.get(f"pooling_mode_{key}")
    ]
    steps = []
    weights: dict[str, Array] = {}
    for number, (kind, module) in enumerate(zip(kinds[2:], later, strict=True)):
        steps.append({"kind": kind})
        if kind == "Dense":
            activation = files.settings(f"{module['path']}/config.json").get("activation_function", "Tanh")
            steps[-1]["activation"] = activation.rpartition(".")[2]
            with explain_os_errors(path := files.file(f"{module['path']}/model.safetensors")):
                weights |= {f"{number}.{name}": each for name, each in _arrays(path.read_bytes(), str(path)).items()}
    if weights:
        model.bundle_files[_DENSE_WEIGHTS] = safetensors.numpy.save(weights)
    return {"modes": [modes] if isinstance(modes, str) else modes or ["mean"], "steps": steps}


def _arrays(content: bytes, where: str) -> dict[str, Array]:
    try:
        return {name: array.astype(np.float32) for name, array in safetensors.numpy.load(content).items()}
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"{where} cannot be read: {error}.", "fetch the file again") from None
