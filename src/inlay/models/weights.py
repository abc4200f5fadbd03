"""A decoder's weights, read from a checkpoint one layer at a time."""

import re
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.blocks import Matrix
from inlay.models.config import DecoderConfig
from inlay.models.families import Names
from inlay.models.layer import Layer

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


def plain_name(name: str, names: Names) -> str:
    """Without its prefix, which depends on the class and the version that saved the model."""
    return re.sub(f"^{names.prefixes}", "", name)


class PlainlyNamed:
    """A checkpoint's decoder under plain names. A tied pair may be saved under either name, and has both here."""

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig) -> None:
        names = config.family.names
        self._checkpoint = checkpoint
        plain = {plain_name(name, names): name for name in checkpoint.shapes}
        self._saved_as = {name: saved for name, saved in plain.items() if not re.fullmatch(names.unused, name)}
        pair = f"{names.embedding}.weight", HEAD
        if config.tied_embeddings and (saved := [self._saved_as[name] for name in pair if name in self._saved_as]):
            self._saved_as |= zip(pair, (saved[0], saved[-1]), strict=True)
        self.shapes = {name: checkpoint.shapes[saved] for name, saved in self._saved_as.items()}

    def read(self, name: str) -> Floats:
        return self._checkpoint.read(self._saved_as[name])

    def as_saved(self, name: str) -> str:
        """The name that the tensor has in the files, or would have."""
        prefixes = (saved.removesuffix(plain) for plain, saved in self._saved_as.items() if HEAD not in (plain, saved))
        return self._saved_as.get(name) or ("" if name == HEAD else next(prefixes, "")) + name


class CheckpointWeights:
    """Holds a plainly named checkpoint to its config: a tensor too few, too many or of another shape is an error."""

    def __init__(
        self, config: DecoderConfig, checkpoint: Checkpoint, where: str, as_saved: Callable[[str], str]
    ) -> None:
        self.config = config
        self._names = config.family.names
        self._checkpoint = checkpoint
        self._modules = {module: names for block in config.blocks for module, names in block.modules().items()}
        self._check(where, as_saved)

    def embedding(self) -> Floats:
        return self._checkpoint.read(f"{self._names.embedding}.weight")

    def positions(self) -> Floats:
        """Only of a family that learns them."""
        return self._checkpoint.read(f"{self._names.positions}.weight")

    def final_norm(self) -> Floats:
        return self._checkpoint.read(f"{self._names.final_norm}.weight") + self.config.family.norm_offset

    def final_bias(self) -> Floats:
        """Only of a family with LayerNorms."""
        return self._checkpoint.read(f"{self._names.final_norm}.bias")

    def head(self) -> Floats:
        return self._checkpoint.read(HEAD)

    def layer(self, index: int) -> Layer:
        def read(module: str, kind: str = "weight") -> Floats:
            return self._checkpoint.read(f"{self._names.layers}.{index}.{module}.{kind}")

        family = self.config.family
        layer = Layer({}, {}, {})
        for module, (name, _) in self.config.norms().items():
            layer.norms[name] = read(module) + family.norm_offset
            if family.has_layer_norms:
                layer.biases[name] = read(module, "bias")
        shapes = self.config.projection_shapes()
        for module, names in self._modules.items():
            cuts = np.cumsum([shapes[name][0] for name in names[:-1]], dtype=int)
            matrix = np.ascontiguousarray(read(module).T) if self._names.transposed else read(module)
            layer.matrices.update(zip(names, np.split(matrix, cuts), strict=True))
            if names[0] in self.config.biased:
                layer.biases.update(zip(names, np.split(read(module, "bias"), cuts), strict=True))
        return layer

    def _expected_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.config
        shapes = self.config.projection_shapes()
        of_a_norm = ("weight", "bias") if config.family.has_layer_norms else ("weight",)
        in_layer: dict[str, tuple[int, ...]] = {
            f"{module}.{kind}": (size,) for module, (_, size) in config.norms().items() for kind in of_a_norm
        }
        for module, names in self._modules.items():
            shape = sum(shapes[name][0] for name in names), shapes[names[0]][1]
            in_layer[f"{module}.weight"] = shape[::-1] if self._names.transposed else shape
            if names[0] in config.biased:
                in_layer[f"{module}.bias"] = shape[:1]
        table = (config.vocab_size, config.hidden_size)
        expected: dict[str, tuple[int, ...]] = {f"{self._names.embedding}.weight": table}
        if self._names.positions:
            expected[f"{self._names.positions}.weight"] = (config.max_positions, config.hidden_size)
        for index in range(config.layers):
            expected |= {f"{self._names.layers}.{index}.{name}": shape for name, shape in in_layer.items()}
        expected |= {f"{self._names.final_norm}.{kind}": (config.hidden_size,) for kind in of_a_norm}
        return expected | {HEAD: table}

    def _check(self, where: str, as_saved: Callable[[str], str]) -> None:
        expected = self._expected_shapes()
        found = self._checkpoint.shapes
        next_step = "check that config.json and the weights come from the same model"
        for name, shape in expected.items():
            if name not in found:
                raise InputError(f'{where} has no tensor "{as_saved(name)}", which its config calls for.', next_step)
            if found[name] != shape:
                raise InputError(
                    f'tensor "{as_saved(name)}" of {where} has shape {list(found[name])}; '
                    f"its config gives {list(shape)}.",
                    next_step,
                )
        for name in found:
            if name not in expected:
                raise InputError(f'{where} has a tensor "{as_saved(name)}" that its config has no use for.', next_step)
