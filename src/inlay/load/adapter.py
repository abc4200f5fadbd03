"""Merge a LoRA adapter that `peft` saved into a checkpoint, one tensor at a time as each is read."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.files import read_json_object
from inlay.graph.arrays import Floats
from inlay.load.checkpoint import SafetensorsCheckpoint
from inlay.load.source import ADAPTER_CONFIG, Source
from inlay.models.families import Names
from inlay.models.weights import Checkpoint, plain_name

WEIGHTS = "adapter_model.safetensors"
_MERGE_IT = "merge it with `peft`'s `merge_and_unload`, save the result, and build from that"
# They say how it was trained, or what its tensors show anyway. Any other setting that is on may change the maths.
_HARMLESS = {
    *("auto_mapping", "bias", "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out"),
    *("inference_mode", "layers_pattern", "layers_to_transform", "lora_bias", "lora_dropout", "megatron_config"),
    *("megatron_core", "modules_to_save", "peft_version", "qalora_group_size", "r", "rank_pattern", "runtime_config"),
    *("target_modules", "task_type", "use_dora"),
}
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?:(?:base_layer\.|original_module\.|modules_to_save\.)?(?P<saved>weight|bias)"
    r"|lora_(?:embedding_)?(?P<part>A|B|B\.bias|magnitude_vector)(?:\.weight)?)"
)


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    use_rslora: bool = False
    # The others, such as PiSSA, also change the base model, which the adapter then does not hold.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True

    def scale(self, module: str, rank: int) -> float:
        tails = [module.split(".", cuts)[-1] for cuts in range(module.count(".") + 1)]
        matching = (alpha for key, alpha in (self.alpha_pattern or {}).items() if any(map(key.fullmatch, tails)))
        return float(next(matching, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank))


@dataclass(frozen=True)
class Adapter:
    source: Source
    settings: _Settings

    def files(self) -> list[Path]:
        self.source.fetch([WEIGHTS])
        if not (self.source.folder / WEIGHTS).is_file():
            raise InputError(
                f"the adapter {self.source.name} has no {WEIGHTS}.",
                "save it as safetensors; Inlay does not open pickled (.bin) weights",
            )
        return [self.source.folder / name for name in (ADAPTER_CONFIG, WEIGHTS)]

    def tensors(self) -> SafetensorsCheckpoint:
        self.files()
        return SafetensorsCheckpoint(self.source.folder, [WEIGHTS], self.source.name)

    def vocab_size(self, names: Names) -> int | None:
        """A fine-tune that adds tokens saves a larger embedding table."""
        for name, shape in self.tensors().shapes.items():
            found = _TENSOR.fullmatch(name)
            if found and found["saved"] == "weight" and plain_name(found["module"], names) == names.embedding and shape:
                return shape[0]
        return None


def open_adapter(source: Source) -> Adapter:
    if not (source.folder / ADAPTER_CONFIG).is_file():
        raise InputError(f"{source.name} has no {ADAPTER_CONFIG}.", "name a folder that `peft` saved, or its hub name")
    raw = read_json_object(source.folder / ADAPTER_CONFIG)
    try:
        settings = _Settings.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"in the {ADAPTER_CONFIG} of {source.name}, {describe_invalid(error)}.", _MERGE_IT) from None
    if others := [key for key, value in raw.items() if value and key not in {*_HARMLESS, *_Settings.model_fields}]:
        raise InputError(f'the adapter {source.name} sets "{others[0]}", which Inlay does not implement.', _MERGE_IT)
    return Adapter(source, settings)


@dataclass
class _Update:
    """The tensors of one module's low-rank update."""

    module: str
    parts: dict[str, str] = field(default_factory=dict)


class MergedCheckpoint:
    """Over a plainly named checkpoint. A tied embedding and head each get their own update, as in training."""

    def __init__(self, base: Checkpoint, adapter: Adapter, names: Names) -> None:
        self._base = base
        self._adapter = adapter
        self._names = names
        self._tensors = adapter.tensors()
        self._saved: dict[str, str] = {}
        self._updates: dict[str, _Update] = {}
        # Beside a module that was trained whole, `peft` may also save the original, which must not win.
        for name in sorted(self._tensors.shapes, key=lambda name: ".original_module." not in name):
            if not (found := _TENSOR.fullmatch(name)):
                raise self._misfit(name, "is no part of a LoRA")
            module = plain_name(found["module"], names)
            target = f"{module}.{found['saved'] or ('bias' if found['part'] == 'B.bias' else 'weight')}"
            if re.fullmatch(names.unused, target):
                continue
            if target not in base.shapes:
                raise self._misfit(name, "belongs to nothing in the base model")
            if found["saved"]:
                self._saved[target] = name
            else:
                self._updates.setdefault(module, _Update(found["module"])).parts[found["part"]] = name
        if not self._saved and not self._updates:
            raise InputError(f"the adapter {adapter.source.name} holds nothing for the decoder.", "save it again")
        self.shapes = {**base.shapes, **{name: self._tensors.shapes[saved] for name, saved in self._saved.items()}}
        for module, update in self._updates.items():
            self._check(module, update)

    def read(self, name: str) -> Floats:
        tensor = self._tensors.read(self._saved[name]) if name in self._saved else self._base.read(name)
        module, _, kind = name.rpartition(".")
        if not (update := self._updates.get(module)):
            return tensor
        parts = {part: self._tensors.read(stored) for part, stored in update.parts.items()}
        scale = self._adapter.settings.scale(update.module, len(parts["A"]))
        if kind == "bias":
            return tensor + scale * parts.get("B.bias", np.float32(0))
        matrix = tensor.T if self._is_transposed(module) else tensor
        matrix += (scale * parts["B"]) @ parts["A"]
        if "magnitude_vector" in parts:  # DoRA gives each output's weights a learned length.
            matrix *= (parts["magnitude_vector"] / np.linalg.norm(matrix, axis=1))[:, None]
        return tensor

    def _is_transposed(self, module: str) -> bool:
        """Whether it is stored as [inputs, outputs], as a table that is looked up always is."""
        names = self._names
        return module in (names.embedding, names.positions) or (names.transposed and module.startswith(names.layers))

    def _check(self, module: str, update: _Update) -> None:
        shape = self.shapes[f"{module}.weight"]
        found = {part: self._tensors.shapes[name] for part, name in update.parts.items()}
        if len(shape) != 2 or not found.get("A") or "B" not in found:
            raise self._misfit(next(iter(update.parts.values())), "is not one of a matrix's two factors")
        outputs, inputs = shape[::-1] if self._is_transposed(module) else shape
        rank = max(found["A"][0], 1)
        for part, its_shape in found.items():
            if its_shape != (expected := {"A": (rank, inputs), "B": (outputs, rank)}.get(part, (outputs,))):
                fault = f"has shape {list(its_shape)}, where the base model needs {list(expected)}"
                raise self._misfit(update.parts[part], fault)

    def _misfit(self, tensor: str, fault: str) -> InputError:
        base = self._adapter.settings.base_model_name_or_path
        return InputError(
            f'tensor "{tensor}" of the adapter {self._adapter.source.name} {fault}.',
            f"use the model that it was trained on{f', {base}' if base else ''}",
        )
