"""A decoder's weights, read from a checkpoint one layer at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.blocks import BlockMatrix, Matrix
from inlay.llm.config import DecoderConfig

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"

# Each module of a layer, and the projections that lie one below the other in it.
_SEPARATE = {
    **{f"self_attn.{name}_proj": (name,) for name in ("q", "k", "v", "o")},
    **{f"mlp.{name}_proj": (name,) for name in ("gate", "up", "down")},
}
_FUSED = {
    "self_attn.qkv_proj": ("q", "k", "v"),
    "self_attn.o_proj": ("o",),
    "mlp.gate_up_proj": ("gate", "up"),
    "mlp.down_proj": ("down",),
}
_NORMS = {"input_layernorm": "attention", "post_attention_layernorm": "mlp"}
_HEAD_NORMS = {"self_attn.q_norm": "q", "self_attn.k_norm": "k"}


class Checkpoint(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str) -> Floats:
        """A float32 copy that the caller may change."""


@dataclass
class Layer:
    matrices: dict[str, Floats]  # [outputs, inputs], by projection
    biases: dict[str, Floats]  # by projection
    norms: dict[str, Floats]  # "attention" and "mlp"; "q" and "k" where heads are normalized
    blocks: dict[str, BlockMatrix] = field(default_factory=dict)  # those matrices that the source holds quantized


class DecoderWeights(Protocol):
    @property
    def config(self) -> DecoderConfig: ...

    def embedding(self) -> Matrix: ...

    def layer(self, index: int) -> Layer: ...

    def final_norm(self) -> Floats: ...

    def head(self) -> Matrix: ...


class CheckpointWeights:
    """Holds a checkpoint to its config: a tensor too few, too many or of another shape is an error."""

    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint, where: str) -> None:
        self.config = config
        self._checkpoint = checkpoint
        self._modules = _FUSED if config.family.fused_projections else _SEPARATE
        self._norms = _NORMS | _HEAD_NORMS if config.family.qk_norm else _NORMS
        # A tied pair may be saved under either name, or under both.
        saved = [name for name in (EMBEDDING, HEAD) if name in checkpoint.shapes]
        self._embedding, self._head = (saved[0], saved[-1]) if config.tied_embeddings and saved else (EMBEDDING, HEAD)
        self._check(where)

    def embedding(self) -> Floats:
        return self._checkpoint.read(self._embedding)

    def final_norm(self) -> Floats:
        return self._checkpoint.read(FINAL_NORM)

    def head(self) -> Floats:
        return self._checkpoint.read(self._head)

    def layer(self, index: int) -> Layer:
        def read(module: str, kind: str = "weight") -> Floats:
            return self._checkpoint.read(f"model.layers.{index}.{module}.{kind}")

        layer = Layer({}, {}, {name: read(module) for module, name in self._norms.items()})
        shapes = self.config.projection_shapes()
        for module, names in self._modules.items():
            cuts = np.cumsum([shapes[name][0] for name in names[:-1]], dtype=int)
            layer.matrices.update(zip(names, np.split(read(module), cuts), strict=True))
            if names[0] in self.config.biased:
                layer.biases.update(zip(names, np.split(read(module, "bias"), cuts), strict=True))
        return layer

    def _expected_shapes(self) -> dict[str, tuple[int, ...]]:
        config, shapes = self.config, self.config.projection_shapes()
        in_layer: dict[str, tuple[int, ...]] = {
            f"{module}.weight": (config.head_size if module in _HEAD_NORMS else config.hidden_size,)
            for module in self._norms
        }
        for module, names in self._modules.items():
            outputs = sum(shapes[name][0] for name in names)
            in_layer[f"{module}.weight"] = (outputs, shapes[names[0]][1])
            if names[0] in config.biased:
                in_layer[f"{module}.bias"] = (outputs,)
        table = (config.vocab_size, config.hidden_size)
        layers = {f"model.layers.{i}.{name}": shape for i in range(config.layers) for name, shape in in_layer.items()}
        return {self._embedding: table, **layers, FINAL_NORM: (config.hidden_size,), self._head: table}

    def _check(self, where: str) -> None:
        expected, found = self._expected_shapes(), self._checkpoint.shapes
        next_step = "check that config.json and the weights come from the same model"
        for name, shape in expected.items():
            if name not in found:
                raise InputError(f'{where} has no tensor "{name}", which its config calls for.', next_step)
            if found[name] != shape:
                raise InputError(
                    f'tensor "{name}" of {where} has shape {list(found[name])}; its config gives {list(shape)}.',
                    next_step,
                )
        for name in found:
            # Older checkpoints saved the rotary frequencies, which follow from the config.
            if name not in expected and not name.endswith("rotary_emb.inv_freq"):
                raise InputError(f'{where} has a tensor "{name}" that its config has no use for.', next_step)
