"""Hold a bundle's answers about photos to the float model's predictions, from the photo to the logits."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from inlay import progress
from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.graph.arrays import Floats
from inlay.graph.cpu import CpuModel
from inlay.load.models.vision_language import Vision
from inlay.models.spliced import SplicedRows
from inlay.models.vision.layout import PIXELS, ROWS
from inlay.tasklib.chat.photo_prompts import EncodeTile, TileSpan
from inlay.tasklib.chat.runner import text_tools
from inlay.tasklib.decoders.scoring import Passage, Scores, compare, summed_up
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.sampling import Sampling
from inlay.tasklib.generation.sequence import StaticModel, TokenSequence
from inlay.tasklib.generation.settings import settings_of
from inlay.tasklib.generation.spans import EmbeddingRow, PromptItem
from inlay.tasklib.generation.token_loop import generate_tokens

QUESTIONS = (
    "Describe this image in detail.",
    "What can you see here, and which colours does it have?",
    "Explain what this picture shows.",
)
ANSWER_TOKENS = 32


def question_about(photo: Image.Image, number: int) -> list[dict[str, object]]:
    parts = [{"type": "image", "image": photo}, {"type": "text", "text": QUESTIONS[number % len(QUESTIONS)]}]
    return [{"role": "user", "content": parts}]


def float_encoder(vision: Vision) -> EncodeTile:
    session = CpuModel(vision.graph(vision.weights()))
    return lambda pixels: session.run({PIXELS: pixels})[ROWS][0]


def as_tokens(items: Sequence[PromptItem], encode: EncodeTile, spliced: SplicedRows) -> list[int]:
    """The prompt as a float model takes it. Each tile's rows are added to those that are `spliced`."""
    tokens: list[int] = []
    for item in items:
        if not isinstance(item, EmbeddingRow):
            tokens.append(item)
        elif item.index == 0:
            assert isinstance(item.span, TileSpan)
            tokens += spliced.add(encode(item.span.pixels))
    return tokens


def sampled_answer(
    model: StaticModel, prompt: Sequence[PromptItem], ends: Sequence[int], seed: int
) -> tuple[list[int], list[Floats]]:
    """Its tokens, and the logits from which each was drawn. A greedy answer would visit only the surest of them."""
    sequence = TokenSequence(model)
    *_, last = sequence.prefill(prompt)
    sample = Sampling(temperature=1, seed=seed).chooser()

    def choose(logits: Floats) -> int:
        """The answer may not end, or a terse model would give too few tokens to judge by."""
        going_on = logits.copy()
        going_on[list(ends)] = -np.inf
        return sample(going_on)

    chosen = list(generate_tokens(sequence, last[-1], choose, ends, max_tokens=ANSWER_TOKENS))
    return [each.token for each in chosen], [each.logits for each in chosen]


def score_photos(
    bundle: Bundle, loaded: Loaded, vision: Vision, photos: Iterable[Image.Image], count: int, *, in_one_tile: bool
) -> tuple[Scores, list[Passage]]:
    """Only the answers are scored, as no model is trained to predict a photo's rows. They are the bundle's own."""
    settings = settings_of(bundle)
    model = static_model(settings, loaded)
    prompts, _ = text_tools(bundle, loaded)
    encode = float_encoder(vision)
    spliced = SplicedRows(settings.vocab_size, attend_both_ways=vision.layout.attends_both_ways)

    passages = []
    answers = []
    with progress.step("ask about the photos", count) as advance:
        for number, photo in enumerate(photos):
            question = question_about(photo, number)
            prompt = prompts.question(question, {"max_tokens": ANSWER_TOKENS}, in_one_tile=in_one_tile).prompt
            tokens, logits = sampled_answer(model, prompt, settings.end_tokens, number)
            passages.append(Passage([*as_tokens(prompt, encode, spliced), *tokens[:-1]], tokens))
            answers.append(logits)
            advance(1)

    expected = vision.source.reference().logits([passage.tokens for passage in passages], spliced)
    by_passage = []
    for passage, logits in zip(passages, answers, strict=True):
        of_the_answer = itertools.islice(expected, len(passage.tokens) - len(logits), len(passage.tokens))
        compared = zip(np.array(logits, np.float32), of_the_answer, passage.following, strict=True)
        by_passage.append([compare(*position) for position in compared])
    return summed_up(by_passage, {}), passages
