"""Open the part of a vision-language model that sees: its tower, its connector and its processor's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.files import read_json_object
from inlay.graph.arrays import Floats
from inlay.load.models.source import CONFIG
from inlay.load.models.transformers_folder import TransformersFolder
from inlay.models.vision.families import VisionFamily
from inlay.models.vision.layout import LONGEST_EDGE, PhotoLayout
from inlay.models.vision.siglip import IntoStream, TowerConfig, encoder_graph

_IMAGE_PROCESSOR = "preprocessor_config.json"
# Newer releases of `transformers` keep the same settings in a section of this.
_PROCESSOR = "processor_config.json"
PROCESSOR_FILES = (_IMAGE_PROCESSOR, _PROCESSOR)
_TEXT_ONLY = "or build its text part alone with --no-photos"


class _Size(BaseModel):
    longest_edge: int | None = Field(None, ge=1, le=LONGEST_EDGE)
    height: PositiveInt | None = None
    width: PositiveInt | None = None


class _Processor(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    resample: Image.Resampling
    size: _Size
    max_image_size: _Size | None = None
    do_resize: Literal[True] = True
    do_image_splitting: bool = False
    do_pan_and_scan: Literal[False] | None = None
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] = 0.5

    @property
    def tile_sizes(self) -> set[int | None]:
        if self.max_image_size:
            return {self.max_image_size.longest_edge}
        return {self.size.height, self.size.width}

    def gains_and_offsets(self) -> tuple[Floats, Floats]:
        gains = np.full(3, self.rescale_factor if self.do_rescale else 1.0)
        if not self.do_normalize:
            return gains, np.zeros(3)
        return gains / self.image_std, -np.full(3, self.image_mean) / self.image_std


class _Rows(BaseModel):
    setting: PositiveInt
    token: NonNegativeInt


@dataclass(frozen=True)
class Vision:
    source: TransformersFolder
    family: VisionFamily
    tower: TowerConfig
    rows_across: int
    layout: PhotoLayout

    def weights(self) -> dict[str, Floats]:
        """The tower's under its own names, and the connector's. Any adapter is merged in."""
        checkpoint, _ = self.source.checkpoint()
        stored_as = {name.removeprefix(self.family.tower): name for name in checkpoint.shapes}
        patches = (self.tower.patches_across // self.rows_across) ** 2
        of_connector = self.family.connector.weight_shapes(
            self.tower.hidden_size, patches, self.source.config.hidden_size
        )
        weights = {}
        for name, shape in (self.tower.weight_shapes() | of_connector).items():
            if name not in stored_as or checkpoint.shapes[stored_as[name]] != shape:
                raise InputError(
                    f'{self.source.source.name} has no tensor "{name}" of the shape {list(shape)} to see photos with.',
                    f"check that config.json and the weights come from the same model, {_TEXT_ONLY}",
                )
            weights[name] = checkpoint.read(stored_as[name])
        return weights

    def graph(self, weights: Mapping[str, Floats], into_stream: IntoStream | None = None) -> ir.Model:
        return encoder_graph(self.tower, self.family.connector, self.rows_across, weights, into_stream)


def open_vision(source: TransformersFolder, family: VisionFamily) -> Vision:
    name = source.source.name
    config = {**family.defaults, **read_json_object(source.source.folder / CONFIG)}
    row_token = next(config[key] for key in family.row_token_settings if key in config)
    try:
        tower = TowerConfig.model_validate(_with_defaults(config.get("vision_config"), family.tower_defaults))
        rows = _Rows(setting=config[family.rows_setting], token=row_token)
        processor = _Processor.model_validate(_with_defaults(_processor_settings(source), family.processor_defaults))
    except ValidationError as error:
        raise _unsupported(name, describe_invalid(error)) from None

    exact = family.rows_across(rows.setting, tower.patches_across)
    rows_across = int(exact)
    if rows_across != exact or tower.patches_across % rows_across:
        raise _unsupported(name, f'"{family.rows_setting}" does not cut a tile\'s patches into equal squares')
    if processor.tile_sizes != {tower.image_size}:
        raise _unsupported(name, f"the processor does not give the tower's tiles of {tower.image_size} pixels")
    if processor.do_image_splitting and not (family.markup.tile and processor.size.longest_edge):
        raise _unsupported(name, '"do_image_splitting" is for a family with tiles, and a size with a "longest_edge"')
    if source.tokenizer.template is None or source.tokenizer.id_of(family.markup.marker) is None:
        raise _unsupported(name, f'the tokenizer needs a chat template, and the token "{family.markup.marker}"')
    if rows.token not in source.tokenizer.added_tokens.values():
        raise _unsupported(name, f"the tokenizer has no added token {rows.token} to stand for a photo's rows")

    gains, offsets = processor.gains_and_offsets()
    layout = PhotoLayout(
        tile_size=tower.image_size,
        rows_per_tile=rows_across**2,
        longest_edge=processor.size.longest_edge,
        is_tiled=processor.do_image_splitting,
        resample=processor.resample,
        gains=gains.tolist(),
        offsets=offsets.tolist(),
        markup=family.markup,
        row_token=rows.token,
        attends_both_ways=family.attends_both_ways,
    )
    return Vision(source, family, tower, rows_across, layout)


def _processor_settings(source: TransformersFolder) -> object:
    files = source.source
    files.fetch(PROCESSOR_FILES, are_small=True)
    if files.has(_PROCESSOR):
        section = read_json_object(files.folder / _PROCESSOR).get("image_processor")
        if section is not None:
            return section
    if not files.has(_IMAGE_PROCESSOR):
        raise InputError(
            f"{files.name} has no {_IMAGE_PROCESSOR}, which says how it sees a photo.",
            f"copy that from the model's repository, {_TEXT_ONLY}",
        )
    return read_json_object(files.folder / _IMAGE_PROCESSOR)


def _with_defaults(section: Any, defaults: Mapping[str, Any]) -> Any:
    """What is no object is left for its model to refuse."""
    if isinstance(section, dict):
        return {**defaults, **section}
    return section


def _unsupported(where: str, fault: str) -> InputError:
    return InputError(f"in the settings by which {where} sees photos, {fault}.", f"correct that, {_TEXT_ONLY}")
