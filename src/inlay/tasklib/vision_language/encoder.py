"""The photo encoder as a network beside a decoder. Both are calibrated on the same photos, and judged together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from inlay import progress
from inlay.backends.loader import Loader
from inlay.bundle.manifest import Origin
from inlay.component import Component, Reference
from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.values import original_operators
from inlay.load.models.vision_language import Vision
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Samples, spread
from inlay.load.samples.survey import Survey
from inlay.models.attention_conditioning import ChannelStatistics, condition, watching
from inlay.models.spliced import SplicedRows
from inlay.models.vision.layout import ENCODER, PIXELS, ROWS
from inlay.models.vision.siglip import IntoStream
from inlay.rewrite.normalize import normalize
from inlay.tasklib.chat.photo_prompts import PhotoPrompts, open_image
from inlay.tasklib.chat.prompts import PromptEncoder, PromptTooLongError
from inlay.tasklib.decoders.corpus import first_tokens, read_plain_text
from inlay.tasklib.decoders.judging import judge
from inlay.tasklib.generation.settings import settings_of
from inlay.tasklib.modalities.photos.reader import PhotoReader
from inlay.tasklib.networks.components import spec_of
from inlay.tasklib.networks.model import Network
from inlay.tasklib.program import Build
from inlay.tasklib.vision_language.made_up import made_up_pictures
from inlay.tasklib.vision_language.scoring import ANSWER_TOKENS, as_tokens, question_about, score_photos
from inlay.verdicts import Judgement

MADE_UP = "made-up pictures"
# Each photo is a thousand patches for the encoder, so a few show its ranges. More of the user's do not cost much.
_MADE_UP_FOR_CALIBRATION = range(6)
MADE_UP_FOR_A_VERDICT = range(6, 10)
_MOST_FOR_CALIBRATION = 12
# This is room for one photo in a few tiles. The others are one tile each.
_LONGEST_SEQUENCE = 512


@dataclass(frozen=True)
class BuildPhotos:
    name: str
    for_calibration: Sequence[Image.Image]
    held_out: Sequence[Image.Image]
    notes: Sequence[str] = ()


def build_photos(folder: Path | None) -> BuildPhotos:
    """The verdict is on made-up pictures too if the user has no photos to spare for it."""
    held_out = made_up_pictures(MADE_UP_FOR_A_VERDICT)
    if folder is None:
        return BuildPhotos(MADE_UP, made_up_pictures(_MADE_UP_FOR_CALIBRATION), held_out)
    found = PhotoReader().read(folder)
    photos = [open_image(file) for file in spread(found.sources, _MOST_FOR_CALIBRATION + len(held_out))]
    if len(photos) >= 2 * len(held_out):
        return BuildPhotos(found.name, photos[len(held_out) :], photos[: len(held_out)], found.notes)
    return BuildPhotos(found.name, photos, held_out, found.notes)


class PhotoNetwork(Network):
    def __init__(
        self, vision: Vision, photos: BuildPhotos, into_stream: IntoStream, source: Origin, context_length: int
    ) -> None:
        self._vision = vision
        self._held_out = photos.held_out
        # The decoder is calibrated on these too: questions about the photos, with the float encoder's rows in them.
        self.spliced = SplicedRows(vision.source.config.vocab_size, attend_both_ways=vision.layout.attends_both_ways)
        self.sequences: list[list[int]] = []

        weights = vision.weights()
        tiles = self._calibrate_attention(weights, photos.for_calibration, into_stream, context_length)
        model = normalize(vision.graph(weights, into_stream), {})
        samples = Samples(photos.name, len(tiles), lambda: ({PIXELS: pixels} for pixels in tiles))
        component = Component(
            name=ENCODER,
            model=model,
            source=source,
            inputs=tuple(spec_of(value) for value in model.graph.inputs),
            outputs=tuple(spec_of(value) for value in model.graph.outputs),
            operators=original_operators(model.graph),
            reference=Reference(model.clone()),
            samples=samples,
            survey=Survey.of(samples),
        )
        super().__init__([component], ENCODER)

    def recipe(self, build: Build) -> Recipe:
        """The build's precision is the decoder's. The encoder is small beside it, and its errors reach every token."""
        return build.program.recipe.overridden(precision="w8a16")

    def judge_answers(self, loader: Loader) -> Judgement:
        bundle = loader.bundle
        loaded = loader.load("cpu", settings_of(bundle).components_to_run(drafts=False))
        photos = self._held_out
        scores, passages = score_photos(bundle, loaded, self._vision, photos, len(photos), in_one_tile=True)
        judgement = judge(scores, passages, "cpu", loader.manifest, about="photos")
        return replace(judgement, reason=f"{judgement.reason} That is on answers about {len(photos)} pictures.")

    def _calibrate_attention(
        self, weights: dict[str, Floats], photos: Sequence[Image.Image], into_stream: IntoStream, context_length: int
    ) -> list[Floats]:
        """Run the float encoder, keep its rows, and condition its keys and values. Returns each tile's pixels."""
        vision = self._vision
        tokenizer = vision.source.tokenizer
        modules = [f"{layer}.self_attn" for layer in vision.tower.layers()]
        seen: Mapping[str, ChannelStatistics] = {
            f"{module}.{name}_proj": ChannelStatistics(vision.tower.hidden_size) for module in modules for name in "kv"
        }
        run = watching(vision.graph(weights, into_stream), seen)
        tiles = []

        def encode(pixels: Floats) -> Floats:
            tiles.append(pixels)
            return run({PIXELS: pixels})[ROWS].squeeze(0)

        longest = min(context_length, _LONGEST_SEQUENCE)
        photo_prompts = PhotoPrompts(tokenizer, vision.layout, encode)
        prompts = PromptEncoder(tokenizer, self.spliced.vocab_size, longest, photos=photo_prompts)
        prose = first_tokens(tokenizer, read_plain_text(None), len(photos) * ANSWER_TOKENS)
        with progress.step("look at the photos", len(photos)) as advance:
            for number, photo in enumerate(photos):
                try:
                    question = prompts.question(question_about(photo, number), {}, in_one_tile=number > 0)
                except PromptTooLongError:
                    raise InputError(
                        f"a context of {context_length:,} tokens has no room for a photo and a question.",
                        "give a larger --context-length, or --no-photos",
                    ) from None
                answer = prose[number * ANSWER_TOKENS : (number + 1) * ANSWER_TOKENS]
                self.sequences.append([*as_tokens(question.prompt, encode, self.spliced), *answer][:longest])
                advance(1)
        for module in modules:
            condition(weights, module, seen[f"{module}.k_proj"], seen[f"{module}.v_proj"])
        return tiles
