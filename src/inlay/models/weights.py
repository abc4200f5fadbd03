"""A decoder's weights, read from a checkpoint one layer at a time."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.blocks import Matrix
from inlay.models.config import DecoderConfig
from inlay.models.families import Names
from inlay.models.layer import STREAM_GAIN, Layer
from inlay.models.layer_spec import LayerSpec

HEAD = "lm_head.weight"
# Each of these holds the per-layer embeddings' weights of all the layers.
_TOKEN_TABLES = "embed_tokens_per_layer.weight"
_TOKEN_PROJECTIONS = "per_layer_model_projection.weight"
_TOKEN_NORM = "per_layer_projection_norm.weight"


class TokenTableParts(NamedTuple):
    """A layer's row for a token is made of its row in `table`, and of a normalized projection of its embedding."""

    table: Floats
    projection: Floats
    norm: Floats


class Checkpoint(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str) -> Floats:
        """A float32 copy that the caller may change."""

    def read_columns(self, name: str, columns: slice) -> Floats:
        """The same for a part of a matrix that may be too large to hold."""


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

    def read_columns(self, name: str, columns: slice) -> Floats:
        return self._checkpoint.read_columns(self._saved_as[name], columns)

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

    def token_table_parts(self, index: int) -> TokenTableParts:
        size = self.config.specs[index].token_row_size
        own = slice(index * size, (index + 1) * size)
        checkpoint = self._checkpoint
        table = checkpoint.read_columns(_TOKEN_TABLES, own)
        return TokenTableParts(table, checkpoint.read(_TOKEN_PROJECTIONS)[own], checkpoint.read(_TOKEN_NORM))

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
        if self._names.stream_gain:
            layer.gains[STREAM_GAIN] = self._read_in_layer(index, self._names.stream_gain)
        for block in spec.blocks:
            block.unpack(layer, spec)
        return layer

    def _read_in_layer(self, index: int, name: str) -> Floats:
        return self._checkpoint.read(f"{self._names.layers}.{index}.{name}")

    def _check(self, where: str, as_saved: Callable[[str], str]) -> None:
        expected = expected_shapes(self.config)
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
        unused = []
        for spec in self.config.specs:
            unused += [f"{self._names.layers}.{spec.index}.{module}." for module in spec.mixer.unused_modules]
        for name in found:
            is_known = name in expected or re.fullmatch(self._names.encoder, name)
            if not is_known and not name.startswith(tuple(unused)):
                raise InputError(f'{where} has a tensor "{as_saved(name)}" that its config has no use for.', next_step)


def expected_shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor of a plainly named checkpoint."""
    names = config.family.names
    table = (config.vocab_size, config.hidden_size)
    expected: dict[str, tuple[int, ...]] = {f"{names.embedding}.weight": table}
    if names.positions:
        expected[f"{names.positions}.weight"] = (config.max_positions, config.hidden_size)
    for spec in config.specs:
        for name, shape in _shapes_in_layer(config, spec).items():
            expected[f"{names.layers}.{spec.index}.{name}"] = shape
    expected.update(_shapes_of_norm(config, names.final_norm, config.hidden_size))
    expected[HEAD] = table
    size = config.specs[0].token_row_size
    if size:
        expected[_TOKEN_TABLES] = (config.vocab_size, config.layers * size)
        expected[_TOKEN_PROJECTIONS] = (config.layers * size, config.hidden_size)
        expected[_TOKEN_NORM] = (size,)
    return expected


def _shapes_in_layer(config: DecoderConfig, spec: LayerSpec) -> dict[str, tuple[int, ...]]:
    names = config.family.names
    expected = {}
    for module, norm in spec.norms().items():
        expected.update(_shapes_of_norm(config, module, norm.size))
    shapes = spec.projection_shapes()
    for module, projections in spec.modules().items():
        outputs = sum(shapes[name][0] for name in projections)
        inputs = shapes[projections[0]][1]
        if names.transposed:
            expected[f"{module}.weight"] = (inputs, outputs)
        else:
            expected[f"{module}.weight"] = (outputs, inputs)
        if projections[0] in spec.biased:
            expected[f"{module}.bias"] = (outputs,)
    for tensor, parameter in spec.parameters().items():
        expected[tensor] = parameter.shape
    if names.stream_gain:
        expected[names.stream_gain] = (1,)
    return expected


def _shapes_of_norm(config: DecoderConfig, module: str, size: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {f"{module}.weight": (size,)}
    if config.family.has_layer_norms:
        shapes[f"{module}.bias"] = (size,)
    return shapes
