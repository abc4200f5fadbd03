"""Hold a vision model's build to its library, from the photo's file to the answer.

Where both give the model the same size, pixels and answers must be the same to rounding. Where the bundle's one size
or the user's recipe makes them differ, what that costs is measured on the calibration photos.
"""

import io
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from inlay.backends.loader import Loader
from inlay.graph.arrays import Array
from inlay.load.media.preprocessing import image_sizes
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.stated_images import StatedImages
from inlay.load.pytorch.library import Inquiry
from inlay.load.pytorch.questions import LibraryReply
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import holds_arrays
from inlay.measures import Arrays
from inlay.tasklib.modalities.encoder import Item, ItemEncoder
from inlay.tasklib.modalities.photos.encoder import PhotoEncoder
from inlay.tasklib.modalities.photos.reader import PhotoReader
from inlay.tasklib.networks.photos import FIXED_SIZE
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.prediction.library_answers import Answered, agreement, answer_difference, reader_fault
from inlay.tasklib.prediction.library_check import REPORT_IT, LibraryCheck, affordable_count, quantized_file
from inlay.tasklib.prediction.model_reader import graphs_of
from inlay.tasklib.program import Program
from inlay.verdicts import Judgement, Verdict

# Each budget is a number of multiply-adds, and the numbers of calibration photos that they may buy.
_TO_FIND_A_FAULT = 2e10, range(2, 9)
_TO_MEASURE_A_LOSS = 1.2e12, range(8, 65)
_COMPARED_SIDE = 256  # A larger input's pixels are compared on a grid, which keeps the library's reply small.
# These two limits are on the mean difference of two sets of pixels, in levels of 255.
_MOST_LEVELS_APART = 0.5
_SAME_LEVELS = 0.001
_GIVEN_PIXELS = "pixels.npy"
_MADE_UP = "a made-up photo"
_EXIF_QUARTER_TURN = 6


@dataclass(frozen=True)
class _Photo:
    name: str
    source: bytes | Path | None
    item: Item
    # The library gives the photo this width and height.
    library_size: tuple[int, int]
    # This is None where the library's input has another shape than ours.
    levels_apart: float | None
    # This is the library's answer, if it gave one.
    expected: dict[str, Any] | None

    @property
    def is_real(self) -> bool:
        return isinstance(self.source, Path)

    def is_within(self, levels: float) -> bool:
        return self.levels_apart is not None and self.levels_apart <= levels

    @property
    def is_alike(self) -> bool:
        return self.is_within(_MOST_LEVELS_APART)


class PhotoComparison(LibraryCheck):
    def __init__(
        self,
        task_name: str,
        model: Pretrained,
        head: Head,
        encoder_of: Callable[[Program], ItemEncoder],
        recipe: Recipe,
        stated: StatedImages | None,
    ) -> None:
        """The `recipe` is the user's, before the model's own size and its `stated` preprocessing are filled in."""
        super().__init__(task_name, model, head)
        self._encoder_of = encoder_of
        self._stated = stated
        self._has_own_size = bool(recipe.shape)
        self._has_own_pixels = False
        self._real: list[Path] = []
        self._made_up: dict[str, bytes] = {}

    def inquiry(self, program: Program) -> Inquiry:
        width, height = _size(program)
        # A bundle's recipe spells out the model's own preprocessing, and that does not make it the user's.
        self._has_own_pixels = self._stated is None or self._stated.at((height, width)) != program.recipe.images
        self._real = self._calibration_photos(program)
        self._made_up = _made_up_photos(width, height)
        given = io.BytesIO()
        np.save(given, _pixels(self._given_item(program)))
        files = list(self._made_up)
        for file in self._real:
            files.append(str(file.absolute()))
        details = {"photos": files, "pixels": _GIVEN_PIXELS, "stride": _stride(program)}
        attachments = {**self._made_up, _GIVEN_PIXELS: given.getvalue()}
        return self.inquiry_of(program, "photo_answers", details, attachments, self._real)

    def findings(self, program: Program, reply: LibraryReply, loader: Loader) -> list[Judgement]:
        *replied, for_given_pixels = reply.values["items"]
        photos = self._photos(program, replied, reply.arrays)
        component = program.components[0]
        run_float = component.open_reference()
        if difference := self._input_difference(program, photos):
            advice = f"{REPORT_IT} Until then, give the right steps under [images] in a --recipe, and --shape."
            return [reader_fault(self.head, self._answered(photos, run_float), difference, advice)]

        # The model got the same pixels on both sides for these, so the rest of the way must be the same too.
        same = [photo for photo in photos if photo.is_within(_SAME_LEVELS)]
        given = _Photo(_MADE_UP, None, self._given_item(program), _size(program), 0, for_given_pixels.get("answer"))
        if file := quantized_file(component):
            run_file = file.open()
            answered = self._answered([given], lambda arrays: run_file({**component.fixed, **arrays}))
        else:
            answered = self._answered([*same, given], run_float)
        for item in answered:
            if how := answer_difference(item):
                difference = f"The pixels are those of {self.library}, but the answer differs: for {item.name}, {how}."
                return [reader_fault(self.head, answered, difference, self.advice_on_answers)]

        errors = [item["error"] for item in reply.values["items"] if "error" in item]
        compared = None
        if answered:
            compared = self._what_was_the_same(photos)
        found = [self.outcome(compared, errors)]
        real = [photo for photo in photos if photo.is_real and photo.expected]
        if loss := self._loss(program, real, loader):
            # What the fixed size costs is no longer unknown.
            program.findings[:] = [finding for finding in program.findings if finding.metric != FIXED_SIZE]
            found.append(loss)
        return found

    def _what_was_the_same(self, photos: Sequence[_Photo]) -> str:
        alike = sum(photo.is_alike for photo in photos)
        if not alike:
            return f"In float, the answer is that of {self.library} for the same pixels, though it makes others."
        count = "one photo" if alike == 1 else f"{alike} photos"
        return f"In float, the pixels and answers are those of {self.library}, for {count}."

    def _calibration_photos(self, program: Program) -> list[Path]:
        files = []
        for name in program.recipe.calibration:
            path = Path(name).expanduser()
            if not holds_arrays(path):
                files += PhotoReader().read(path).sources
        if _has_fixed_size(program) or self._has_own_pixels or self._has_own_size:
            most_multiply_adds, counts = _TO_MEASURE_A_LOSS
        else:
            most_multiply_adds, counts = _TO_FIND_A_FAULT
        count = min(affordable_count(program.components[0], most_multiply_adds, counts), len(files))
        # Even steps could meet only one shape, where the files take turns between two.
        return sorted(random.Random(0).sample(files, count))

    def _given_item(self, program: Program) -> Item:
        """Pixels that the library's model gets as they are, as if they were the whole photo."""
        item = self._encoder_of(program).encode(next(iter(self._made_up.values())))
        return replace(item, region=(0, 0, *_size(program)), size=_size(program))

    def _photos(self, program: Program, replied: Sequence[dict[str, Any]], grids: Arrays) -> list[_Photo]:
        """The photos that the library could open and preprocess."""
        encoder = self._encoder_of(program)
        stride = _stride(program)
        sources: list[bytes | Path] = [*self._made_up.values(), *self._real]
        photos = []
        for index, (source, found) in enumerate(zip(sources, replied, strict=True)):
            if "shape" not in found:
                continue
            item = encoder.encode(source)
            ours = _pixels(item)
            levels_apart = None
            if ours.shape == tuple(found["shape"]):
                # The first photo runs from black to white, so it shows how large one level of 255 is.
                first_grid = next(iter(grids.values()))
                level = max(float(np.ptp(first_grid)), 1e-6) / 255
                errors = np.abs(ours[..., ::stride, ::stride] - grids[str(index)])
                levels_apart = float(errors.mean()) / level
            name = _MADE_UP
            if isinstance(source, Path):
                name = source.name.encode(errors="replace").decode()
            height, width = found["shape"][-2:]
            photos.append(_Photo(name, source, item, (width, height), levels_apart, found.get("answer")))
        return photos

    def _input_difference(self, program: Program, photos: Sequence[_Photo]) -> str | None:
        """A difference in the pixels that neither the user nor the need for one size accounts for."""
        keeps_aspect = len({photo.library_size for photo in photos}) > 1
        may_have_other_size = keeps_aspect or self._has_own_size or _has_fixed_size(program)
        for photo in photos:
            if photo.levels_apart is None and not may_have_other_size:
                return (
                    f"The pixels differ from those of {self.library}: it makes every photo "
                    f"{_spelled(photo.library_size)}, and Inlay {_spelled(_size(program))}."
                )
            if photo.levels_apart is not None and not photo.is_alike and not self._has_own_pixels:
                return (
                    f"The pixels differ from those of {self.library}: for {photo.name}, "
                    f"by {photo.levels_apart:.1f} levels of 255 on average."
                )
        return None

    def _answered(self, photos: Sequence[_Photo], run: Callable[[Arrays], Arrays]) -> list[Answered]:
        answered = []
        for photo in photos:
            if photo.expected is not None:
                reading = self.head.read(photo.item.arrays, run(photo.item.arrays))
                answered.append(Answered(photo.name, reading, self.head.answer(photo.item, reading), photo.expected))
        return answered

    def _loss(self, program: Program, photos: Sequence[_Photo], loader: Loader) -> Judgement | None:
        """What the other pixels and the quantization cost together, or None if these photos cannot show it."""
        if all(photo.is_alike for photo in photos):
            return None
        (component,) = loader.load("cpu").components.values()
        head = self.head
        if program.components[0].input_before_frames:
            photos = _as_frames(program, photos)
        value = agreement(head, self._answered(photos, component.run), forgives_ties=True)
        if value is None:
            return None

        if any(photo.levels_apart is None for photo in photos):
            cause = f"With every photo at {_spelled(_size(program))}, where {self.library} takes other sizes"
            advice = (
                "Give the library's size with --shape; where that follows the photo, build for photos of one shape."
            )
        else:
            cause = f"With the recipe's [images], which gives other pixels than {self.library}"
            advice = "Leave it out; or, if the model was trained that way, correct the model's own image settings."
        measured = f"{cause}, the bundle's {head.metric} with it is {head.spelled(value)}, over {len(photos)} photos"
        if value >= head.good:
            return Judgement("good", f"{measured}.", "cpu", head.metric, round(value, 6))
        # What the user has asked for may be meant, so it is never called wrong.
        is_chosen = self._has_own_pixels or self._has_own_size
        verdict: Verdict = "doubtful"
        if value < head.wrong and not is_chosen:
            verdict = "wrong"
        reason = f"{measured}; {head.spelled(head.good)} would be good. {advice}"
        return Judgement(verdict, reason, "cpu", head.metric, round(value, 6))


def _as_frames(program: Program, photos: Sequence[_Photo]) -> list[_Photo]:
    assert program.recipe.images is not None
    encoder = PhotoEncoder(graphs_of(program), program.recipe.images)
    return [replace(photo, item=encoder.encode(photo.source)) for photo in photos]


def _has_fixed_size(program: Program) -> bool:
    """Whether the build knows that it gives photos another size than the library does."""
    return any(finding.metric == FIXED_SIZE for finding in program.findings)


def _size(program: Program) -> tuple[int, int]:
    sizes = image_sizes(program.components[0].inputs[0])
    return sizes.width, sizes.height


def _stride(program: Program) -> int:
    return math.ceil(max(_size(program)) / _COMPARED_SIDE)


def _spelled(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"


def _pixels(item: Item) -> Array:
    (pixels,) = item.arrays.values()
    return pixels


def _made_up_photos(width: int, height: int) -> dict[str, bytes]:
    """Files with fine detail: one of the input's own size, a large one that its camera has turned, and a small one."""
    noise = np.random.default_rng(0)
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = _EXIF_QUARTER_TURN
    kinds = [
        ("own_size.png", "PNG", (width, height), Image.Exif()),
        ("turned.jpg", "JPEG", (517, 389), turned),
        ("wide.png", "PNG", (173, 97), Image.Exif()),
    ]
    files = {}
    for name, file_format, size, tags in kinds:
        patches = Image.fromarray(noise.integers(0, 256, (24, 24, 3), np.uint8))
        content = io.BytesIO()
        patches.resize(size, Image.Resampling.NEAREST).save(content, file_format, exif=tags)
        files[name] = content.getvalue()
    return files
