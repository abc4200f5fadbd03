"""Read a published vision model, at one size and with its own preprocessing."""

from dataclasses import dataclass

from inlay.errors import InputError
from inlay.load.models.opened import Opened, open_model
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.timm_config import label_names
from inlay.load.recipe import Recipe
from inlay.tasklib.modalities.photos import Photos, PhotoSection
from inlay.tasklib.modalities.photos.encoder import PhotoEncoder
from inlay.tasklib.networks.published import wanted_photos, with_own_images
from inlay.tasklib.networks.samples import add_calibration_samples
from inlay.tasklib.networks.tools import program_of
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.prediction.library_photos import PhotoComparison
from inlay.tasklib.prediction.model_reader import AS_TENSORS, ModelReader, graphs_of
from inlay.tasklib.program import Program


@dataclass
class PhotoModelReader(ModelReader):
    task_name: str
    outputs: tuple[str, ...]

    needed_file = "a preprocessor_config.json"

    def accepts(self, model: Pretrained) -> bool:
        return model.takes_images

    def read(self, model: Pretrained, recipe: Recipe) -> tuple[Opened, Program]:
        opened = open_model(model, wanted_photos(model, recipe, self.outputs))
        if model.is_timm and not opened.about.labels:
            opened.about.labels = label_names(model.config)
        program = program_of([opened], with_own_images(opened, recipe))
        inputs = program.components[0].inputs
        preprocessing = program.recipe.images
        if preprocessing is None or len(inputs) != 1 or not preprocessing.fits(inputs[0]):
            raise InputError(f"{model.name} takes {', '.join(map(str, inputs))}, and not one photo.", AS_TENSORS)
        program.settings["images"] = preprocessing.model_dump(mode="json")
        return opened, program

    def encoder(self, program: Program) -> PhotoEncoder:
        return Photos().encoder(graphs_of(program), PhotoSection.model_validate(program.settings), program.files)

    def add_calibration(self, program: Program) -> None:
        add_calibration_samples(program)

    def comparison(self, model: Pretrained, opened: Opened, head: Head, recipe: Recipe) -> PhotoComparison:
        return PhotoComparison(self.task_name, model, head, self.encoder, recipe, opened.about.images)
