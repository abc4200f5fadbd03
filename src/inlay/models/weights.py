"""A decoder's weights, read from a checkpoint one layer at a time."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.blocks import Matrix
from inlay.models.config import DecoderConfig
from inlay.models.layer import Layer

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"


class Checkpoint(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str) -> Floats:
        """A float32 copy that the caller may change."""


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
        self._modules = {module: names for block in config.blocks for module, names in block.modules().items()}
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

        layer = Layer({}, {}, {name: read(module) for module, (name, _) in self.config.norms().items()})
        shapes = self.config.projection_shapes()
        for module, names in self._modules.items():
            cuts = np.cumsum([shapes[name][0] for name in names[:-1]], dtype=int)
            layer.matrices.update(zip(names, np.split(read(module), cuts), strict=True))
            if names[0] in self.config.biased:
                layer.biases.update(zip(names, np.split(read(module, "bias"), cuts), strict=True))
        return layer

    def _expected_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.config
        shapes = self.config.projection_shapes()
        in_layer: dict[str, tuple[int, ...]] = {
            f"{module}.weight": (size,) for module, (_, size) in config.norms().items()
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
        expected = self._expected_shapes()
        found = self._checkpoint.shapes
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
