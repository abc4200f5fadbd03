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
from inlay.models.layer_spec import LayerSpec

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
    """The name without its prefix, which depends on the class and the version that saved the model."""
    return re.sub(f"^{names.prefixes}", "", name)


class PlainlyNamed:
    """A checkpoint's decoder under plain names. A tied pair may be saved under either name, and has both here."""

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig) -> None:
        names = config.family.names
        self._checkpoint = checkpoint
        self._saved_as: dict[str, str] = {}
        for saved in checkpoint.shapes:
            name = plain_name(saved, names)
            if not re.fullmatch(names.unused, name):
                self._saved_as[name] = saved
        if config.tied_embeddings:
            embedding = f"{names.embedding}.weight"
            if embedding in self._saved_as:
                self._saved_as.setdefault(HEAD, self._saved_as[embedding])
            elif HEAD in self._saved_as:
                self._saved_as[embedding] = self._saved_as[HEAD]
        self.shapes = {name: checkpoint.shapes[saved] for name, saved in self._saved_as.items()}

    def read(self, name: str) -> Floats:
        return self._checkpoint.read(self._saved_as[name])

    def as_saved(self, name: str) -> str:
        """The name that the tensor has in the files, or would have."""
        if name in self._saved_as:
            return self._saved_as[name]
        if name == HEAD:
            return name
        for plain, saved in self._saved_as.items():
            if HEAD not in (plain, saved):
                prefix = saved.removesuffix(plain)
                return prefix + name
        return name


class CheckpointWeights:
    """Holds a plainly named checkpoint to its config: a tensor too few, too many or of another shape is an error."""

    def __init__(
        self, config: DecoderConfig, checkpoint: Checkpoint, where: str, as_saved: Callable[[str], str]
    ) -> None:
        self.config = config
        self._names = config.family.names
        self._checkpoint = checkpoint
        self._check(where, as_saved)

    def embedding(self) -> Floats:
        return self._checkpoint.read(f"{self._names.embedding}.weight")

    def positions(self) -> Floats:
        """Only a family that learns its positions has these."""
        return self._checkpoint.read(f"{self._names.positions}.weight")

    def final_norm(self) -> Floats:
        return self._checkpoint.read(f"{self._names.final_norm}.weight") + self.config.family.norm_offset

    def final_bias(self) -> Floats:
        """Only a family with LayerNorms has this."""
        return self._checkpoint.read(f"{self._names.final_norm}.bias")

    def head(self) -> Floats:
        return self._checkpoint.read(HEAD)

    def norms(self, index: int) -> dict[str, Floats]:
        """The scales of a layer's norms."""
        scales = {}
        for module, norm in self.config.specs[index].norms().items():
            scales[norm.name] = self._read_in_layer(index, f"{module}.weight") + self.config.family.norm_offset
        return scales

    def layer(self, index: int) -> Layer:
        spec = self.config.specs[index]
        layer = Layer({}, {}, self.norms(index))
        if self.config.family.has_layer_norms:
            for module, norm in spec.norms().items():
                layer.biases[norm.name] = self._read_in_layer(index, f"{module}.bias")
        shapes = spec.projection_shapes()
        for module, projections in spec.modules().items():
            cuts = np.cumsum([shapes[name][0] for name in projections[:-1]], dtype=int)
            matrix = self._read_in_layer(index, f"{module}.weight")
            if self._names.transposed:
                matrix = np.ascontiguousarray(matrix.T)
            layer.matrices.update(zip(projections, np.split(matrix, cuts), strict=True))
            if projections[0] in spec.biased:
                bias = self._read_in_layer(index, f"{module}.bias")
                layer.biases.update(zip(projections, np.split(bias, cuts), strict=True))
        for tensor, parameter in spec.parameters().items():
            layer.parameters[parameter.name] = self._read_in_layer(index, tensor)
        return layer

    def _read_in_layer(self, index: int, name: str) -> Floats:
        return self._checkpoint.read(f"{self._names.layers}.{index}.{name}")

    def _expected_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.config
        table = (config.vocab_size, config.hidden_size)
        expected: dict[str, tuple[int, ...]] = {f"{self._names.embedding}.weight": table}
        if self._names.positions:
            expected[f"{self._names.positions}.weight"] = (config.max_positions, config.hidden_size)
        for spec in config.specs:
            for name, shape in self._shapes_in_layer(spec).items():
                expected[f"{self._names.layers}.{spec.index}.{name}"] = shape
        expected.update(self._shapes_of_norm(self._names.final_norm, config.hidden_size))
        expected[HEAD] = table
        return expected

    def _shapes_in_layer(self, spec: LayerSpec) -> dict[str, tuple[int, ...]]:
        expected = {}
        for module, norm in spec.norms().items():
            expected.update(self._shapes_of_norm(module, norm.size))
        shapes = spec.projection_shapes()
        for module, projections in spec.modules().items():
            outputs = sum(shapes[name][0] for name in projections)
            inputs = shapes[projections[0]][1]
            if self._names.transposed:
                expected[f"{module}.weight"] = (inputs, outputs)
            else:
                expected[f"{module}.weight"] = (outputs, inputs)
            if projections[0] in spec.biased:
                expected[f"{module}.bias"] = (outputs,)
        for tensor, parameter in spec.parameters().items():
            expected[tensor] = parameter.shape
        return expected

    def _shapes_of_norm(self, module: str, size: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {f"{module}.weight": (size,)}
        if self.config.family.has_layer_norms:
            shapes[f"{module}.bias"] = (size,)
        return shapes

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
