"""Read a vision model, at one size and with its own preprocessing: a published one, or a lone file."""

from dataclasses import dataclass, replace

from inlay.errors import InputError
from inlay.load.media.images import made_up_photo
from inlay.load.media.preprocessing import Preprocessing, image_sizes
from inlay.load.models.network import NetworkFile
from inlay.load.models.opened import Found, Opened, open_model
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.stated_task import stated_task
from inlay.load.models.timm_config import label_names
from inlay.load.models.ultralytics import LETTERBOX
from inlay.load.pytorch.messages import Wanted
from inlay.load.recipe import Recipe
from inlay.tasklib.modalities.photos import PhotoSection
from inlay.tasklib.modalities.photos.encoder import PhotoEncoder
from inlay.tasklib.networks.photos import SET_OTHER_IMAGES, is_guess_unused, preprocessing_of_the_input
from inlay.tasklib.networks.published import wanted_photos, with_own_images, with_stated_size
from inlay.tasklib.networks.samples import add_calibration_samples
from inlay.tasklib.networks.tools import program_of
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.prediction.library_photos import PhotoComparison
from inlay.tasklib.prediction.model_reader import AS_TENSORS, ModelReader
from inlay.tasklib.program import Program


@dataclass
class PhotoModelReader(ModelReader):
    task_name: str
    outputs: tuple[str, ...]
    # The answer says where things are, so no part of the photo may be cropped away by a guess.
    sees_whole_photo: bool

    needed_file = "a preprocessor_config.json"
    takes_lone_files = True

    def accepts(self, model: Pretrained) -> bool:
        return model.takes_images

    def read(self, model: Found, recipe: Recipe) -> tuple[Opened, Program]:
        if isinstance(model, Pretrained):
            opened, program = self._read_published(model, recipe)
        else:
            opened, program = self._read_file(model, recipe)
        inputs = program.components[0].inputs
        if len(program.components) != 1 or len(inputs) != 1 or not Preprocessing().takes_one_photo(inputs[0]):
            raise InputError(f"{model.name} takes {', '.join(map(str, inputs))}, and not one photo.", AS_TENSORS)

        preprocessing = program.recipe.images or self._unstated(program)
        program.recipe = program.recipe.model_copy(update={"images": preprocessing})
        program.settings["images"] = preprocessing.model_dump(mode="json")
        if is_guess_unused(program.recipe):
            program.settings["refuses_photos"] = True
        return opened, program

    def _read_published(self, model: Pretrained, recipe: Recipe) -> tuple[Opened, Program]:
        opened = open_model(model, wanted_photos(model, recipe, self.outputs))
        if model.is_timm and not opened.about.labels:
            opened.about.labels = label_names(model.config)
        return opened, program_of([opened], with_own_images(opened, recipe))

    def _read_file(self, file: NetworkFile, recipe: Recipe) -> tuple[Opened, Program]:
        stated = stated_task(file)
        opened = open_model(file, Wanted())
        opened.about.labels = dict(stated.labels)
        recipe = with_stated_size(opened, stated.size, recipe)
        program = program_of([opened], recipe)
        spec = program.components[0].inputs[0]
        if stated.images and not recipe.images and stated.images.fits(spec):
            images = stated.images
            if image_sizes(spec)[2:] != stated.size:  # A crop was to fill the input at the size that is stated.
                images = images.model_copy(update={"resize_to": None})
            program.recipe = program.recipe.model_copy(update={"images": images})
        return replace(opened, detector=stated.detector), program

    def _unstated(self, program: Program) -> Preprocessing:
        preprocessing = preprocessing_of_the_input(program.components[0])
        detector = program.recipe.detector
        if detector and detector.layout:
            return LETTERBOX
        if self.sees_whole_photo:
            preprocessing = preprocessing.model_copy(update={"resize": "stretch"})
        if not is_guess_unused(program.recipe.model_copy(update={"images": preprocessing})):
            steps = preprocessing.describe(program.components[0].inputs[0])
            program.warnings.append(f"Images are read as {steps}. {SET_OTHER_IMAGES}")
        return preprocessing

    def encoder(self, program: Program) -> PhotoEncoder:
        """It gives the model's own input, also where the bundle will take frames."""
        (component,) = program.components
        settings = PhotoSection.model_validate(program.settings)
        return PhotoEncoder({component.name: [component.input_before_frames or component.inputs[0]]}, settings.images)

    def add_calibration(self, program: Program) -> None:
        add_calibration_samples(program)
        # With no data a build still runs a sample, and noise would give values that no photo does.
        (component,) = program.components
        (spec,) = component.inputs
        assert program.recipe.images is not None
        component.typical_input = {spec.name: program.recipe.images.array(made_up_photo(), spec)[None]}

    def comparison(self, model: Pretrained, opened: Opened, head: Head, recipe: Recipe) -> PhotoComparison:
        return PhotoComparison(self.task_name, model, head, self.encoder, recipe, opened.about.images)
