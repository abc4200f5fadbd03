"""The verdict on a decoder's scores, and the layers that it blames."""

import math
from collections.abc import Sequence

import numpy as np

from inlay.bundle import layout
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, StoredModel
from inlay.load.models.llm import LlmSource
from inlay.models.folding import FoldedWeights
from inlay.quantize.decoder.blame import blame
from inlay.quantize.decoder.mending import is_explained
from inlay.quantize.decoder.policy import DecoderPolicy
from inlay.quantize.decoder.stored_decoder import StoredDecoder
from inlay.results import Place
from inlay.task_results import LayerLoss
from inlay.tasklib.decoders.scoring import Passage, Scores
from inlay.tasklib.generation.settings import PREPARE, settings_of
from inlay.verdicts import Judgement

# Sound 8-bit bundles lose well under half of the first. At the second, a small model's perplexity is a quarter higher.
_GOOD_KL = 0.03
_GOOD_KL_AT_4_BITS = 0.2
_DOUBTFUL_KL = 1.0  # Here the perplexity has more than doubled.
_FEWEST_TOKENS = 32
_FEWEST_DISTINCT_TOKENS = 8
_FEWEST_IN_A_GRAPH = 16
_CAUSES = {"weights": "the rounding of", "rounding": "the rounding of", "clipping": "values beyond the range of"}


def good_kl(precision: str) -> float:
    if precision == "w4a16":
        return _GOOD_KL_AT_4_BITS
    return _GOOD_KL


def deciding_kl(scores: Scores) -> tuple[float, str]:
    """The KL that the verdict goes by, and a phrase that gives it. Each graph is judged by itself too, as decode gets
    only a few of the tokens."""
    worst = scores.overall
    where = ""
    for name, graph in scores.by_graph.items():
        if graph.tokens >= _FEWEST_IN_A_GRAPH and graph.kl > worst.kl:
            worst = graph
            where = f" in {name}"
    return worst.kl, f"KL is {worst.kl:.4f}{where}, over {worst.tokens:,} tokens"


def judge(
    scores: Scores,
    passages: Sequence[Passage],
    place: Place,
    manifest: Manifest,
    layers: Sequence[LayerLoss] = (),
    about: str = "text",
) -> Judgement:
    if not math.isfinite(scores.overall.kl):
        reason = "The bundle's logits hold NaN or infinity, most likely as a value went beyond fp16's 65,504."
        return Judgement("wrong", f"{reason} Build it for the NPU, whose ranges follow the model's.", place, "KL", None)
    kl, found = deciding_kl(scores)
    decoder = manifest.model_of(PREPARE)
    limit = good_kl(decoder.precision)
    measure = "KL", round(scores.overall.kl, 6)
    advice = f"{_culprit(layers, scores.overall.kl)}{_advice(decoder, about)}"
    if kl > _DOUBTFUL_KL:
        return Judgement("wrong", f"{found}: the bundle predicts other text than the model. {advice}", place, *measure)
    distinct_tokens: set[int] = set()
    for passage in passages:
        distinct_tokens.update(passage.following)
    if scores.overall.tokens < _FEWEST_TOKENS or len(distinct_tokens) < _FEWEST_DISTINCT_TOKENS:
        reason = "The text is too short, or varies too little. Verify on a few pages."
        return Judgement("unchecked", reason, place, *measure)
    if kl > limit:
        reason = f"{found}, and {decoder.precision} should stay within {limit:g}. {advice}"
        return Judgement("doubtful", reason, place, *measure)
    return Judgement("good", f"{found}, which is within {limit:g}.", place, *measure)


def rank_layers(
    bundle: Bundle, source: LlmSource, policy: DecoderPolicy, passages: Sequence[Passage], scores: Scores
) -> list[LayerLoss]:
    """The layers by the KL that they cause on the worst passages. There are none for a bundle that does not hold its
    portable graphs and their record, or for a source of another shape."""
    if layout.QUANTIZATION not in bundle.manifest.files:
        return []
    bundle.check_files("portable")
    settings = settings_of(bundle)
    stored = StoredDecoder(bundle, [PREPARE, *settings.contexts[settings.context_length].decode])
    if not stored.has_the_shapes_of(source.config):
        return []
    worst_first = np.argsort(-np.nan_to_num(scores.by_passage, nan=np.inf), kind="stable")
    weights = policy.conditioned(FoldedWeights(source.weights()))
    return blame(weights, stored, [passages[index].tokens for index in worst_first])


def _culprit(layers: Sequence[LayerLoss], kl: float) -> str:
    if not layers:
        return ""
    if not is_explained(kl, layers):
        return "Rounding explains little of that. "
    worst = layers[0]
    share = worst.kl / sum(layer.kl for layer in layers)
    tensor = worst.tensors[0]
    return f'{worst.name} causes the most, {share:.0%}, chiefly by {_CAUSES[tensor.cause]} "{tensor.name}". '


def _advice(decoder: StoredModel, about: str) -> str:
    """Only the options that could still be raised."""
    options = []
    if decoder.precision == "w4a16":
        options.append("a higher --precision")
    if decoder.bits_per_weight:
        options.append("more --bits-per-weight")
    options.append(f"--calibration {about} like your own")
    return f"Try {', or '.join(options)}."
