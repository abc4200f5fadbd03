"""A decoder: static graphs over one copy of the weights, which are conditioned and rounded a layer at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from inlay import progress, resources
from inlay.backends.loader import Loader
from inlay.backends.toolchain import Emulated
from inlay.bundle import layout
from inlay.bundle.manifest import Origin, StoredModel, StoredSamples
from inlay.component import Component
from inlay.quantize.decoder.feed import DecoderFeed
from inlay.tasklib.decoders.self_check import DecoderCheck
from inlay.tasklib.program import Build, Model, ModelOutcome, WrittenModel
from inlay.tasklib.scores import BUILT_IN_TEXT
from inlay.verdicts import Judgement


@dataclass(frozen=True)
class DecoderGraph:
    """A graph that is written in the back end's own form, and so is neither rewritten nor split."""

    name: str
    model: ir.Model
    on_host: bool = False
    # The graphs of one part share a binary, and its weights. One for the chip that is of no part is only for `verify`.
    part: str | None = None


class Decoder(Model):
    """The graphs only name their weights, which are too many to hold at once. The `feed` stores them."""

    def __init__(self, graphs: Sequence[DecoderGraph], source: Origin, feed: DecoderFeed, check: DecoderCheck) -> None:
        super().__init__("decoder", [Component(graph.name, graph.model, source) for graph in graphs])
        self._graphs = graphs
        self._source = source
        self._feed = feed
        self._check = check
        self._judgement = Judgement("unchecked", "The decoder has not been run.")

    def quantize(self, build: Build) -> None:
        self._feed.quantize(build.pending)
        # The feed has hashed the model's files, for the build cache.
        hashed = self._source.changed(sha256=self._feed.source_sha256)
        program = build.program
        program.sources = [hashed if source == self._source else source for source in program.sources]

    def write(self, build: Build) -> WrittenModel:
        if not build.pending.has(layout.PORTABLE_DATA):
            # A retry has cleared the weights. They are stored again from the cached steps, with what was mended.
            self._feed.quantize(build.pending)

        components = {}
        # The graphs hold no weights, so there is little to collect, and a great many objects to walk.
        with progress.step("write the graphs"), resources.without_garbage_collection():
            for graph, component in zip(self._graphs, self.components, strict=True):
                model = self._feed.quantized(component, on_host=graph.on_host)
                stage = build.toolchain.write_graph(model, graph.name, build.pending, graph.part, on_host=graph.on_host)
                components[graph.name] = component.stored([stage])
        record = StoredModel(
            components=tuple(components),
            precision=self._feed.precision,
            bits_per_weight=self._feed.bits_per_weight,
            weights=layout.PORTABLE_DATA,
            shares_weights=True,
        )
        return WrittenModel(record, components)

    def check(self, build: Build, loader: Loader) -> None:
        self._judgement = self._check.judge(loader)

    def mend(self, build: Build) -> bool:
        if self._judgement.is_a_fault and self._check.mend(build.program):
            return True
        # The compiler needs the memory.
        self._check.forget_logits()
        return False

    @property
    def is_checked_beside_compiler(self) -> bool:
        return self._check.seldom_fails

    def outcome(self, emulated: Emulated) -> ModelOutcome:
        samples = None
        if self._check.tokens:
            samples = StoredSamples(name=BUILT_IN_TEXT, identity=BUILT_IN_TEXT, count=self._check.tokens)
        return ModelOutcome(self._judgement, samples, repairs=self._check.repairs, reused_steps=self._feed.reused_steps)
