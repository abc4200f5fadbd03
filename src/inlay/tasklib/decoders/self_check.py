"""The check with which a decoder's build ends, and the repairs that it tries when the bundle falls short."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from inlay import resources
from inlay.backends.loader import Loader
from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.load.models.llm import LlmSource
from inlay.quantize.decoder import repairs
from inlay.quantize.decoder.feed import DecoderFeed
from inlay.quantize.decoder.policy import DecoderPolicy
from inlay.task_results import LayerLoss
from inlay.tasklib.decoders.corpus import calibration_record, held_out_passages
from inlay.tasklib.decoders.judging import deciding_kl, good_kl, judge, rank_layers
from inlay.tasklib.decoders.scoring import Scores, score
from inlay.tasklib.decoders.stability import MOST_OWN_KL, own_kls
from inlay.tasklib.decoders.verify import decoded_per_window, load_for_scoring
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.settings import settings_of
from inlay.tasklib.program import Program
from inlay.verdicts import Judgement

MOST_REPAIRS = 4
_MOST_LEFT_OUT = 1 / 3
# The reference CPU holds all the weights at once. These are its bytes for each, with the copies that loading makes.
_BYTES_A_WEIGHT = {"npu": 1.5, "gpu": 4.5}


class _RememberedLogits:
    """The float model, which runs only once however often the bundle is scored on one text, or a part of it."""

    def __init__(self, source: LlmSource) -> None:
        self._source = source
        self._rows: dict[tuple[int, ...], list[Floats]] = {}

    def logits(self, sequences: Sequence[Sequence[int]]) -> Iterator[Floats]:
        wanted = [tuple(tokens) for tokens in sequences]
        if not self._rows.keys() >= set(wanted):
            rows = self._source.reference().logits(sequences)
            self._rows = {tokens: list(itertools.islice(rows, len(tokens))) for tokens in wanted}
        return itertools.chain.from_iterable([self._rows[tokens] for tokens in wanted])


@dataclass(frozen=True)
class _Try:
    scores: Scores
    layers: Sequence[LayerLoss]
    weight_bytes: int


class DecoderCheck:
    def __init__(
        self, source: LlmSource, policy: DecoderPolicy, feed: DecoderFeed, context_length: int, *, may_grow: bool
    ) -> None:
        """`may_grow` is false where the user has set the budget of bits."""
        self.seldom_fails = feed.precision != "w4a16"
        self._source = source
        self._policy = policy
        self._feed = feed
        self._context_length = context_length
        self._may_grow = may_grow
        self._passages = held_out_passages(source.tokenizer, context_length, "sample")
        self._has_spare_text = True
        self._has_tried_stability = False
        self._note_on_left_out = ""
        self._reference = _RememberedLogits(source)
        self._last: _Try | None = None
        # A sentence on the repair that the next try tests.
        self._change: str | None = None
        self._repairs: list[str] = []

    @property
    def repairs(self) -> list[str]:
        return [*self._feed.stored.notes, *self._repairs]

    @property
    def tokens(self) -> int:
        """How many the last judgement scored."""
        if self._last is None:
            return 0
        return self._last.scores.overall.tokens

    def forget_logits(self) -> None:
        """Free the float model's logits, which are kept from one try to the next."""
        self._reference = _RememberedLogits(self._source)

    def judge(self, loader: Loader) -> Judgement:
        try:
            scores = self._score(loader)
            if judge(scores, self._passages, "cpu", loader.manifest).is_a_fault and self._leave_out_unstable_passages():
                scores = self._score(loader)
        except InputError as error:  # The machine is too small, or the source is an export that no CPU can run.
            self._last = None
            return Judgement("unchecked", f"Nothing was scored: {error.cause} For `inlay verify`, {error.next_step}.")
        finally:
            resources.release_memory()
        layers = []
        if judge(scores, self._passages, "cpu", loader.manifest).is_a_fault:
            layers = rank_layers(loader.bundle, self._source, self._policy, self._passages, scores)
        now = _Try(scores, layers, self._feed.weight_bytes)
        if self._last and self._change:
            self._repairs.append(f"{self._change} {_outcome(self._last, now)}")
        self._last = now
        judgement = judge(scores, self._passages, "cpu", loader.manifest, layers)
        return replace(judgement, reason=judgement.reason + self._note_on_left_out)

    def mend(self, program: Program) -> bool:
        """Change what the next try will be, if anything is likely to help."""
        last = self._last
        if last is None or not last.layers or len(self._repairs) == MOST_REPAIRS:
            return False
        feed = self._feed
        if self._has_spare_text and repairs.is_clipped(last.layers, last.scores.overall.kl):
            repairs.calibrate_also_on(feed, [passage.tokens for passage in self._passages])
            program.calibration = calibration_record(program.calibration.file, feed.sequences)
            self._passages = held_out_passages(self._source.tokenizer, self._context_length, "spare")
            self._has_spare_text = False
            self._has_tried_stability = False
            self._note_on_left_out = ""
            self._change = (
                "Ordinary text went beyond the calibrated ranges, so calibration took that text in too, and the "
                "verdict is on another."
            )
            return True

        # Where one graph has the worst KL, the whole must come down in proportion.
        worst_kl, _ = deciding_kl(last.scores)
        goal = good_kl(feed.precision) * last.scores.overall.kl / worst_kl
        self._change = repairs.mend(feed, last.layers, last.scores.overall.kl, goal, may_grow=self._may_grow)
        if feed.mends.more_bits:  # With the budget spelled out, the recipe would forbid this repair.
            program.recipe = program.recipe.model_copy(update={"bits_per_weight": None})
        return self._change is not None

    def _leave_out_unstable_passages(self) -> bool:
        """Whether any were left out. It takes another pass of the float model, so only a shortfall asks for it."""
        if self._has_tried_stability:
            return False
        self._has_tried_stability = True
        short = self._source.config.short_factors_end or self._context_length
        kls = own_kls(self._source, self._reference, self._passages, short)
        stable = [passage for passage, kl in zip(self._passages, kls, strict=True) if kl <= MOST_OWN_KL]
        unstable = len(self._passages) - len(stable)
        # A model that is unstable on much of the text is judged on all of it, as its users would meet that too.
        if not 0 < unstable <= _MOST_LEFT_OUT * len(self._passages):
            return False
        self._note_on_left_out = (
            f" That leaves out {unstable} of {len(self._passages)} passages, where the model itself moves by a KL of "
            f"up to {max(kls):.3f} in bfloat16."
        )
        self._passages = stable
        return True

    def _score(self, loader: Loader) -> Scores:
        config = self._source.config
        needed = config.weight_count * _BYTES_A_WEIGHT[loader.manifest.backend]
        if resources.free_memory(with_swap=True) < needed:
            raise InputError(
                f"the reference CPU needs about {needed / 2**30:.1f} GiB of memory.",
                "use the device, or a larger machine",
            )
        settings = settings_of(loader.bundle)
        model = static_model(settings, load_for_scoring(loader, "cpu"))
        decoded = decoded_per_window(settings, "cpu")
        return score(model, self._reference, self._passages, decoded, config.short_factors_end)


def _outcome(before: _Try, after: _Try) -> str:
    outcome = f"KL went from {before.scores.overall.kl:.4f} to {after.scores.overall.kl:.4f}"
    growth = after.weight_bytes - before.weight_bytes
    if growth:
        share = growth / before.weight_bytes
        outcome += f", and each step reads {growth / 1e6:,.2f} MB more of weights ({share:+.1%})"
    return outcome + "."
