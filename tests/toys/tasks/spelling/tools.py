"""How the toy task reads its model and its samples, and how it is scored."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inlay.bundle.manifest import Origin
from inlay.component import Component, Reference
from inlay.graph.builder import GraphBuilder
from inlay.graph.tensors import TensorSpec
from inlay.load.samples.dataset import Samples
from inlay.results import RunResult
from inlay.rewrite.normalize import normalize
from inlay.tasklib.networks.model import Network
from inlay.tasklib.program import Program
from inlay.tasklib.scores import Score
from inlay.tasklib.tools import ReadsSamples, RunsFiles, TaskTools
from inlay.verdicts import Judgement

from . import letter_counts


@dataclass(frozen=True)
class SpellingScore:
    agreement: float


@dataclass(frozen=True)
class Languages:
    languages: list


def read_speller(path):
    """The file has a weight for each letter in each language."""
    weights = json.loads(Path(path).read_text())
    graph = GraphBuilder("speller")
    matrix = graph.constant("matrix", np.array(list(weights.values()), np.float32).T)
    graph.output(graph.op("MatMul", "scores", graph.input("letters", [1, 26]), matrix), [1, len(weights)])
    model = normalize(graph.model(), {})
    component = Component(
        "speller",
        model,
        Origin(name=str(path), revision=None),
        inputs=(TensorSpec("letters", "float32", (1, 26)),),
        outputs=(TensorSpec("scores", "float32", (1, len(weights))),),
        reference=Reference(model.clone()),
    )
    return component, list(weights)


def words_in(path):
    return Path(path).read_text().split()


class SpellingTools(TaskTools, ReadsSamples, RunsFiles):
    def match(self, recipe):
        return recipe.model if recipe.model[0].endswith(".spelling") else None

    def program(self, found, recipe, toolchain):
        component, languages = read_speller(found[0])
        files = {"particulars.txt": b"Counts the letters a to z."}
        return Program(
            [Network([component])], [component.source], recipe, settings={"languages": languages}, files=files
        )

    def add_samples(self, program):
        for path in program.recipe.calibration:
            counts = list(map(letter_counts, words_in(path)))
            program.components[0].samples = Samples(Path(path).name, len(counts), counts.__iter__)

    def score(self, loader, place, options):
        source, _ = read_speller(loader.manifest.source.name)
        loaded = loader.load(place)
        runs = source.open_reference(), loaded.components["speller"].run
        choices = [{run(letter_counts(word))["scores"].argmax() for run in runs} for word in words_in(options.input)]
        agreement = sum(len(each) == 1 for each in choices) / len(choices)
        judgement = Judgement("good" if agreement == 1 else "wrong", "By the languages that it names.")
        recorded = {"agreement": agreement}
        return Score(judgement, SpellingScore(agreement), [source.source], loaded.files, len(choices), recorded)

    def run(self, loader, place, options):
        started = time.perf_counter()
        with options.open_session() as session:
            languages = [str(session.run({"word": word})["language"]) for word in words_in(options.input)]
        return RunResult(place, loader.describe(place), time.perf_counter() - started, details=Languages(languages))
