"""Settle how photos become a graph's input, and tell the verdict what is not known of that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from inlay.bundle.folder import Bundle
from inlay.component import Component
from inlay.errors import InputError, explain_os_errors
from inlay.graph.tensors import Integers, TensorSpec
from inlay.load.media.images import upright_size
from inlay.load.media.library_size import Size
from inlay.load.media.photo_files import is_image
from inlay.load.media.preprocessing import Preprocessing, image_sizes
from inlay.load.models.image_processors import stated_images
from inlay.load.models.network import NetworkFile, find_network
from inlay.load.models.pretrained import pretrained_beside
from inlay.load.models.stated_images import StatedImages
from inlay.load.models.stated_task import stated_task
from inlay.load.models.unstated_preprocessing import unstated_preprocessing
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Samples
from inlay.load.samples.sample_files import files_under
from inlay.tasklib.program import Program
from inlay.tasklib.recipes import recipe_of
from inlay.verdicts import Judgement

# This is the metric of the finding that nobody has measured what one size for all photos costs.
FIXED_SIZE = "fixed size"
SET_OTHER_IMAGES = "For other preprocessing, set [images] in a --recipe."
_GUESSED = Judgement(
    "unchecked",
    "Nothing says how the model wants its photos, so their preprocessing is a guess. Build with the right one under "
    '[images] in a --recipe; if the guess is right, that is the same table with no basis = "guess".',
    metric="preprocessing",
)
_SQUARE_PHOTO = (1000, 1000)


def typical_size(stated: StatedImages, recipe: Recipe) -> Size:
    """What the model's library makes of the calibration photo whose aspect is the median."""
    if not stated.sizes.keeps_aspect or not recipe.calibration:
        return stated.size
    sizes = [upright_size(photo) for photo in _calibration_photos(recipe)]
    if not sizes:
        return stated.sizes.of(_SQUARE_PHOTO)
    sizes.sort(key=lambda size: (size[1] / size[0], size))
    median = sizes[len(sizes) // 2]
    return stated.sizes.of(median)


def preprocessing_to_build(component: Component, recipe: Recipe) -> Preprocessing:
    """The recipe's preprocessing; or that of the config files beside the model; or else what the input itself tells."""
    if recipe.images:
        return recipe.images
    if not _takes_a_photo(component.inputs):
        return Preprocessing()
    if _calibration_photos(recipe):
        return preprocessing_of_the_model(component)
    return preprocessing_of_the_input(component)


def preprocessing_of_the_model(component: Component) -> Preprocessing:
    """What the model's file, or the config files beside it, say. Failing that, what the input itself tells."""
    file = None
    if component.is_whole:
        file = find_network(component.source.name, component.source.revision)
    stated = None
    if file is not None:
        stated = _stated_beside(file, component.inputs[0]) or _stated_within(file)
    return stated or preprocessing_of_the_input(component)


def preprocessing_of_the_input(component: Component) -> Preprocessing:
    (spec,) = component.inputs
    encoding = component.encodings.get(spec.name)
    if spec.integers is None and encoding is not None:
        integers = Integers(encoding.zero_point.dtype.name, float(encoding.scale), int(encoding.zero_point))
        # Signed integers with no zero point have a range that is symmetric about 0, whatever the values were.
        if integers.dtype == "uint8" or integers.zero_point:
            spec = replace(spec, integers=integers)
    return unstated_preprocessing(spec)


def _stated_beside(file: NetworkFile, spec: TensorSpec) -> Preprocessing | None:
    """What the config files beside an ONNX file say of photos, if there are such files."""
    if file.path.suffix.lower() != ".onnx":
        return None
    model = pretrained_beside(file)
    if model is None or not model.takes_images:
        return None
    return stated_images(model.config, model.image_processor, model.name).at(image_sizes(spec)[2:])


def _stated_within(file: NetworkFile) -> Preprocessing | None:
    try:
        return stated_task(file).images
    except InputError:  # Plain tensors are the way round such metadata. The verdict says that the rest is a guess.
        return None


def preprocessing_to_run(bundle: Bundle, graph: str) -> Preprocessing:
    """The build's preprocessing. If the build saw no photos, it follows from the input and its calibrated range."""
    images = recipe_of(bundle).images
    if images:
        return images
    component = bundle.manifest.components[graph]
    if not _takes_a_photo(component.input_specs):
        return Preprocessing()
    return unstated_preprocessing(component.input_specs[0], component.inputs[0].calibrated)


def with_note_on_photos(samples: Samples, bundle: Bundle, graph: str) -> Samples:
    """The samples, which say how they were preprocessed if they are photos and the build did not settle that."""
    if not samples.preprocessing or recipe_of(bundle).images:
        return samples
    tensor = bundle.manifest.components[graph].inputs[0]
    was_guessed = any(finding.metric == _GUESSED.metric for finding in bundle.manifest.findings)
    if preprocessing_to_run(bundle, graph).basis == "guess" and tensor.calibrated and not was_guessed:
        low, high = tensor.calibrated
        raise InputError(
            f'nothing says how a photo becomes "{tensor.name}", whose samples ranged from {low:.3g} to {high:.3g}.',
            "give arrays that are prepared as those were, or build again with the steps under [images] in a --recipe",
        )
    note = f"Images were read as {samples.preprocessing}. {SET_OTHER_IMAGES}"
    return replace(samples, notes=[note, *samples.notes])


def sample_findings(bundle: Bundle, samples: Mapping[str, Samples]) -> list[Judgement]:
    """The findings that limit a verdict which rests on these samples. `samples` has those of each graph."""
    for graph, given in samples.items():
        if given.preprocessing and preprocessing_to_run(bundle, graph).basis == "guess":
            return [_GUESSED]
    return []


def is_guess_unused(recipe: Recipe) -> bool:
    """Whether the preprocessing is a guess that the build does not need, as its samples are arrays."""
    if recipe.images is None or recipe.images.basis != "guess" or recipe.pixels:
        return False
    return bool(recipe.calibration) and not _calibration_photos(recipe)


def build_findings(program: Program, read_as_photos: Mapping[str, Preprocessing]) -> list[Judgement]:
    """`read_as_photos` has the preprocessing of each component whose samples are photos."""
    findings = []
    for component in program.components:
        preprocessing = read_as_photos.get(component.name, program.recipe.images)
        if preprocessing is None or not _takes_a_photo(component.inputs):
            continue
        if preprocessing.basis == "guess" and not program.settings.get("refuses_photos"):
            findings.append(_GUESSED)

        photos = []
        if preprocessing.library_size and component.name in read_as_photos:
            photos = _calibration_photos(program.recipe)
        finding = _fixed_size_finding(preprocessing, component.inputs[0], photos)
        if finding is not None:
            findings.append(finding)
    return list(dict.fromkeys(findings))


def _fixed_size_finding(preprocessing: Preprocessing, spec: TensorSpec, photos: Sequence[Path]) -> Judgement | None:
    """A finding if the model's library would, or might, give photos another size than the graph takes."""
    library_size = preprocessing.library_size
    if library_size is None:
        return None
    *_, height, width = image_sizes(spec)
    other_sizes = 0
    for photo in photos:
        if library_size.of(upright_size(photo)) != (height, width):
            other_sizes += 1
    if photos and not other_sizes:
        return None

    if library_size.keeps_aspect:
        if photos:
            cause = f"gives {other_sizes:,} of the {len(photos):,} calibration photos another size"
        else:
            cause = "gives photos of another shape another size"
        advice = "Calibrate on photos of the one shape that it will see."
    else:
        library_height, library_width = library_size.sides
        cause = f"takes them at {library_width}x{library_height}"
        advice = "Build it at that size, or give [images] in a --recipe if this one is meant."
    reason = f"Every photo is resized to {width}x{height}, and the model's library {cause}. What that costs is unknown."
    return Judgement("unchecked", f"{reason} {advice}", metric=FIXED_SIZE)


def _takes_a_photo(inputs: Sequence[TensorSpec]) -> bool:
    return len(inputs) == 1 and Preprocessing().fits(inputs[0])


def _calibration_photos(recipe: Recipe) -> list[Path]:
    files = []
    for name in recipe.calibration:
        path = Path(name).expanduser()
        with explain_os_errors(path):
            if path.is_dir():
                files += files_under(path)
            else:
                files.append(path)
    return [file for file in files if is_image(file)]
