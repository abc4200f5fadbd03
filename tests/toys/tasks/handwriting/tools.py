"""How the toy reads its two models, and how they are scored together."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inlay.backends.handover import Handover
from inlay.component import Component, Reference
from inlay.graph.builder import GraphBuilder
from inlay.graph.tensors import TensorSpec
from inlay.load.models.llm import open_llm
from inlay.load.samples.dataset import Samples
from inlay.models.folding import FoldedWeights
from inlay.results import RunResult
from inlay.rewrite.normalize import normalize
from inlay.tasklib.decoders.program import decoder_program, open_source
from inlay.tasklib.decoders.scoring import compare
from inlay.tasklib.decoders.trials import decoder_trials
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.settings import settings_of
from inlay.tasklib.generation.spans import flatten
from inlay.tasklib.networks.model import Network
from inlay.tasklib.networks.reporting import trial_of_each_graph
from inlay.tasklib.scores import Score
from inlay.tasklib.tools import HandsOver, RunsFiles, TaskTools
from inlay.verdicts import Judgement

from . import LETTERS, PICTURE, HandwritingOptions, HandwritingRunner, ink_of, span_of

GOOD_KL = 0.03


@dataclass(frozen=True)
class Legibility:
    kl: float


@dataclass(frozen=True)
class Continuations:
    texts: list


def tokens_of(text, source):
    return [source.tokenizer.encode(letter)[-1] for letter in text]


def encoder_of(letter_rows, margin, origin):
    """One product, which gives each letter the row that the decoder has for its token. No margin has any weight."""
    hidden_size = letter_rows.shape[1]
    weights = np.zeros((np.prod(PICTURE), hidden_size), np.float32)
    weights[: len(letter_rows)] = letter_rows
    weights = weights.reshape(*PICTURE, hidden_size)

    graph = GraphBuilder("eyes")
    ink = graph.op("Abs", "dark", graph.input("ink", [1, LETTERS, *PICTURE]))
    if margin:
        ink = graph.op("Pad", "framed", ink, graph.ints(0, 0, 0, 0, margin, 0, 0, 1, 0, 1), mode="edge")
        weights = np.pad(weights, [(0, 1), (0, 0), (margin, 1), (0, 0)])
    pixels = graph.op("Reshape", "pixels", graph.op("Mul", "sharp", ink, ink), graph.ints(1, LETTERS, -1))
    rows = graph.op("MatMul", "rows", pixels, graph.constant("weights", weights.reshape(-1, hidden_size)))
    graph.output(rows, [1, LETTERS, hidden_size])
    model = normalize(graph.model(), {})
    return Component(
        "eyes",
        model,
        origin,
        inputs=(TensorSpec("ink", "float32", (1, LETTERS, *PICTURE)),),
        outputs=(TensorSpec("rows", "float32", (1, LETTERS, hidden_size)),),
        reference=Reference(model.clone()),
    )


class HandwritingTools(TaskTools, RunsFiles, HandsOver):
    def match(self, recipe):
        return recipe.model if Path(recipe.model[0], "alphabet.txt").exists() else None

    def program(self, found, recipe, toolchain):
        alphabet = Path(found[0], "alphabet.txt").read_text()
        source = open_source(recipe, toolchain)
        program = decoder_program(source, recipe, toolchain)
        program.settings["alphabet"] = alphabet

        policy = toolchain.decoder_policy(recipe, source.is_quantized)
        table = policy.conditioned(FoldedWeights(source.weights())).embedding()
        encoder = encoder_of(
            table[tokens_of(alphabet, source)], HandwritingOptions.of(recipe).margin, program.sources[0]
        )
        inks = [ink_of(alphabet[start : start + LETTERS], alphabet) for start in range(len(alphabet) - LETTERS + 1)]
        encoder.samples = Samples("the alphabet", len(inks), inks.__iter__)
        program.models.insert(0, Network([encoder], "encoder"))
        return program

    def score(self, loader, place, options):
        """The float encoder gives exactly the rows of a word's letters, so the float decoder reads their tokens."""
        bundle = loader.bundle
        source = open_llm(bundle.manifest.source.name)
        loaded = loader.load(place, HandwritingRunner.components(bundle, drafts=False))
        decoder = static_model(settings_of(bundle), loaded)
        kls = []
        for word in Path(options.input).read_text().split():
            span = span_of(word, bundle.manifest.task.alphabet, loaded.components["eyes"])
            *_, ours = TokenSequence(decoder).prefill(flatten([span]))
            *_, expected = source.reference().logits([tokens_of(word, source)])
            kls.append(compare(ours[-1], expected, 0)[0])
        kl = float(np.mean(kls))
        judgement = Judgement("good" if kl < GOOD_KL else "wrong", f"KL is {kl:.4f}.", place, "KL", kl)
        return Score(judgement, Legibility(kl), [bundle.manifest.source], loaded.files, len(kls))

    def run(self, loader, place, options):
        started = time.perf_counter()
        with options.open_session() as session:
            texts = [session.predict(word)["text"] for word in options.input.read_text().split()]
        return RunResult(place, loader.describe(place), time.perf_counter() - started, details=Continuations(texts))

    def handover(self, bundle, sample):
        def trials():
            return [*trial_of_each_graph(bundle, {}), *decoder_trials(bundle)]

        return Handover("inlay.Session", ["The rows of the encoder take the place of embeddings."], trials)
