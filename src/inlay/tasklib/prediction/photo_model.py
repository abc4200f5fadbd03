"""Read a published vision model, at one size and with its own preprocessing."""

from inlay.errors import InputError
from inlay.load.models.opened import Opened, open_model
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.timm_config import label_names
from inlay.load.recipe import Recipe
from inlay.program import Program
from inlay.tasklib.networks.published import wanted_photos, with_own_images
from inlay.tasklib.networks.tools import program_of
from inlay.tasklib.prediction.task import AS_TENSORS, PredictionTask


def read_photo_model(task: PredictionTask, model: Pretrained, recipe: Recipe) -> tuple[Opened, Program]:
    opened = open_model(model, wanted_photos(model, recipe, task.outputs))
    if model.is_timm and not opened.about.labels:
        opened.about.labels = label_names(model.config)
    program = program_of([opened], with_own_images(opened, recipe))
    inputs = program.components[0].inputs
    how = program.recipe.images
    if how is None or len(inputs) != 1 or not how.fits(inputs[0]):
        raise InputError(f"{model.name} takes {', '.join(map(str, inputs))}, and not one photo.", AS_TENSORS)
    program.settings["images"] = how.model_dump(mode="json")
    return opened, program
