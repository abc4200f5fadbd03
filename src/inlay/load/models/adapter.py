"""Merge a LoRA adapter that `peft` saved into a checkpoint, one tensor at a time as each is read."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.files import read_json_object, sha256_of_all
from inlay.graph.arrays import Floats
from inlay.load.models.checkpoint import SafetensorsCheckpoint
from inlay.load.models.source import ADAPTER_CONFIG, Source
from inlay.models.families import Names
from inlay.models.weights import HEAD, Checkpoint, plain_name

WEIGHTS = "adapter_model.safetensors"
_MERGE_IT = "merge it with `peft`'s `merge_and_unload`, save the result, and build from that"
# Any key that is neither here nor in `_Settings` may change the maths, and is refused if it is set.
_HARMLESS = {
    # These say how it was trained, and by what.
    *("auto_mapping", "inference_mode", "lora_dropout", "megatron_config", "megatron_core", "merge_weights"),
    *("peft_version", "runtime_config"),
    # These tune an initialization or a method that another key must ask for.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config", "qalora_group_size"),
    # `peft` corrects the first to suit each layer, and loads whatever tensors the other two made it save.
    *("fan_in_fan_out", "bias", "modules_to_save"),
}
# `peft` adapts these modules of the families that Inlay has, if the config names none.
_USUAL_TARGETS = ["q_proj", "v_proj", "c_attn"]
_TENSOR_NAME = re.compile(
    r"""
    (?:base_model\.model\.)?
    (?P<module>.+?)\.
    (?:
        # It is either a tensor that was saved whole,
        (?:base_layer\.|original_module\.|modules_to_save\.)?(?P<saved>weight|bias)
        # or a part of a low-rank update.
        | lora_(?:embedding_)?(?P<part>A|B|B\.bias|magnitude_vector)(?:\.weight)?
    )
    """,
    re.VERBOSE,
)


class _Settings(BaseModel):
    """The defaults are those of `peft`'s LoraConfig."""

    model_config = ConfigDict(frozen=True)

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = 8
    rank_pattern: dict[re.Pattern[str], int] | None = None
    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    target_modules: list[str] | re.Pattern[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None  # Every family has one list of layers, so it can name no other.
    ensure_weight_tying: bool = False
    # The others, such as PiSSA, also change the base model, which the adapter then does not hold.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal", "mica", "nora"] = True

    def rank(self, module: str) -> float:
        return _by_pattern(self.rank_pattern or {}, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _by_pattern(self.alpha_pattern or {}, module, self.lora_alpha)
        rank = self.rank(module)
        if self.use_rslora:
            return alpha / math.sqrt(rank)
        return alpha / rank

    def key_that_leaves_out(self, module: str) -> str | None:
        """The key by which `peft` would give this module no update, if any."""
        if self.exclude_modules and _is_listed(module, self.exclude_modules):
            return "exclude_modules"
        targets = self.target_modules or _USUAL_TARGETS
        if not _is_listed(module, targets):
            return "target_modules"
        layers = self.layers_to_transform
        if isinstance(layers, int):
            layers = [layers]
        if layers and isinstance(targets, list) and module not in targets:
            layer = re.search(r"\.(\d+)\.", module)
            if layer is None or int(layer[1]) not in layers:
                return "layers_to_transform"
        return None


def _by_pattern(values: Mapping[re.Pattern[str], float], module: str, default: float) -> float:
    """The value of the first pattern that matches the end of the module's name."""
    parts = module.split(".")
    tails = [".".join(parts[start:]) for start in range(len(parts))]
    for pattern, value in values.items():
        if any(pattern.fullmatch(tail) for tail in tails):
            return value
    return default


def _is_listed(module: str, modules: list[str] | re.Pattern[str]) -> bool:
    if isinstance(modules, list):
        return any(module == name or module.endswith(f".{name}") for name in modules)
    return modules.pattern == "all-linear" or modules.fullmatch(module) is not None


@dataclass(frozen=True)
class Adapter:
    source: Source
    settings: _Settings

    def files(self) -> list[Path]:
        self.source.fetch([WEIGHTS])
        if not self.source.has(WEIGHTS):
            raise InputError(
                f"the adapter {self.source.name} has no {WEIGHTS}.",
                "save it as safetensors; Inlay does not open pickled (.bin) weights",
            )
        return [self.source.folder / name for name in (ADAPTER_CONFIG, WEIGHTS)]

    def sha256(self) -> str:
        return sha256_of_all(self.files())

    def tensors(self) -> SafetensorsCheckpoint:
        self.files()
        return SafetensorsCheckpoint(self.source.folder, [WEIGHTS], self.source.name)

    def vocab_size(self, names: Names) -> int | None:
        """The rows of the embedding table, if it has one. A fine-tune that adds tokens saves a larger table."""
        for name, shape in self.tensors().shapes.items():
            found = _TENSOR_NAME.fullmatch(name)
            if not found or found["saved"] != "weight" or not shape:
                continue
            if plain_name(found["module"], names) == names.embedding:
                return shape[0]
        return None


def open_adapter(source: Source) -> Adapter:
    if not source.has(ADAPTER_CONFIG):
        raise InputError(f"{source.name} has no {ADAPTER_CONFIG}.", "name a folder that `peft` saved, or its hub name")
    raw = read_json_object(source.folder / ADAPTER_CONFIG)
    try:
        settings = _Settings.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"in the {ADAPTER_CONFIG} of {source.name}, {describe_invalid(error)}.", _MERGE_IT) from None
    for key, value in raw.items():
        # An empty object is not off: for `peft` it switches a method on, with its defaults.
        is_off = value is None or value is False or value == []
        if key not in _HARMLESS and key not in _Settings.model_fields and not is_off:
            raise InputError(f'the adapter {source.name} sets "{key}", which Inlay does not implement.', _MERGE_IT)
    return Adapter(source, settings)


@dataclass
class _Update:
    """One module's low-rank update. `parts` has the name of the tensor of each part, such as "A"."""

    module: str
    parts: dict[str, str] = field(default_factory=dict)


class MergedCheckpoint:
    """A plainly named checkpoint with an adapter merged in.

    A tied embedding and head each get their own update, as in training.
    """

    def __init__(self, base: Checkpoint, adapter: Adapter, names: Names) -> None:
        self._base = base
        self._adapter = adapter
        self._names = names
        self._tensors = adapter.tensors()
        self._saved: dict[str, str] = {}
        self._updates: dict[str, _Update] = {}
        # Beside a module that was trained whole, `peft` may also save the original, which must not win.
        for name in sorted(self._tensors.shapes, key=lambda name: ".original_module." not in name):
            self._add_tensor(name)
        if not self._saved and not self._updates:
            raise InputError(f"the adapter {adapter.source.name} holds nothing for the decoder.", "save it again")

        self.shapes = dict(base.shapes)
        for target, name in self._saved.items():
            self.shapes[target] = self._tensors.shapes[name]
        for module, update in self._updates.items():
            self._check_shapes(module, update)
            self._check_settings(module, update)

    def read(self, name: str) -> Floats:
        if name in self._saved:
            tensor = self._tensors.read(self._saved[name])
        else:
            tensor = self._base.read(name)
        module, _, kind = name.rpartition(".")
        update = self._updates.get(module)
        if update is None:
            return tensor

        parts = {part: self._tensors.read(stored) for part, stored in update.parts.items()}
        scale = self._adapter.settings.scale(update.module)
        if kind == "bias":
            return tensor + scale * parts.get("B.bias", np.float32(0))
        # The matrix is a view of the tensor, which is changed in place.
        matrix = tensor
        if self._is_transposed(module):
            matrix = tensor.T
        matrix += (scale * parts["B"]) @ parts["A"]
        if "magnitude_vector" in parts:  # DoRA gives each output's weights a learned length.
            gains = parts["magnitude_vector"] / np.linalg.norm(matrix, axis=1)
            matrix *= gains[:, None]
        return tensor

    def read_columns(self, name: str, columns: slice) -> Floats:
        module, _, _ = name.rpartition(".")
        if name in self._saved or module in self._updates:
            return self.read(name)[:, columns]
        return self._base.read_columns(name, columns)

    def _add_tensor(self, name: str) -> None:
        """Note which of the base model's tensors this one of the adapter's replaces or updates."""
        found = _TENSOR_NAME.fullmatch(name)
        if not found:
            raise self._misfit(name, "is no part of a LoRA")
        module = plain_name(found["module"], self._names)
        if found["saved"]:
            target = f"{module}.{found['saved']}"
        elif found["part"] == "B.bias":
            target = f"{module}.bias"
        else:
            target = f"{module}.weight"
        if re.fullmatch(self._names.unused, target):
            return

        if target not in self._base.shapes:
            if found["part"] == "B.bias":
                raise InputError(
                    f'the adapter {self._adapter.source.name} sets "lora_bias" for {module}, which has no bias.',
                    "train it without that setting",
                )
            raise self._misfit(name, "belongs to nothing in the base model")
        if found["saved"]:
            self._saved[target] = name
        else:
            update = self._updates.setdefault(module, _Update(found["module"]))
            update.parts[found["part"]] = name

    def _is_transposed(self, module: str) -> bool:
        """Whether it is stored as [inputs, outputs], as a table that is looked up always is."""
        names = self._names
        return module in (names.embedding, names.positions) or (names.transposed and module.startswith(names.layers))

    def _check_shapes(self, module: str, update: _Update) -> None:
        shape = self.shapes[f"{module}.weight"]
        part_shapes = {part: self._tensors.shapes[name] for part, name in update.parts.items()}
        if len(shape) != 2 or not part_shapes.get("A") or "B" not in part_shapes:
            first_tensor = next(iter(update.parts.values()))
            raise self._misfit(first_tensor, "is not one of a matrix's two factors")
        if self._is_transposed(module):
            inputs, outputs = shape
        else:
            outputs, inputs = shape
        rank = max(part_shapes["A"][0], 1)
        expected_shapes = {
            "A": (rank, inputs),
            "B": (outputs, rank),
            "B.bias": (outputs,),
            "magnitude_vector": (outputs,),
        }
        for part, part_shape in part_shapes.items():
            if part_shape != expected_shapes[part]:
                fault = f"has shape {list(part_shape)}, where the base model needs {list(expected_shapes[part])}"
                raise self._misfit(update.parts[part], fault)

    def _check_settings(self, module: str, update: _Update) -> None:
        """Where the config and the tensors disagree, `peft` follows the config and passes over tensors, or fails."""
        settings = self._adapter.settings
        key = settings.key_that_leaves_out(update.module)
        is_tied = settings.ensure_weight_tying and f"{module}.weight" in (f"{self._names.embedding}.weight", HEAD)
        if is_tied:  # It may have its update from the other of the pair.
            key = None
        if settings.rank(update.module) != self._tensors.shapes[update.parts["A"]][0]:
            key = "r"
        if settings.use_dora != ("magnitude_vector" in update.parts):
            key = "use_dora"
        if "B.bias" in update.parts and not settings.lora_bias:
            key = "lora_bias"
        if key is not None:
            raise InputError(
                f'"{key}" of the adapter {self._adapter.source.name} contradicts its tensors for {update.module}.',
                f"use the {ADAPTER_CONFIG} that was saved with them",
            )

    def _misfit(self, tensor: str, fault: str) -> InputError:
        next_step = "use the model that it was trained on"
        base = self._adapter.settings.base_model_name_or_path
        if base:
            next_step += f", {base}"
        return InputError(f'tensor "{tensor}" of the adapter {self._adapter.source.name} {fault}.', next_step)
