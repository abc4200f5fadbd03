"""Find the passages on which the float model disagrees with itself, so that no bundle can be held to it there.

A chat model has seen every text open with its template. Where one does not, the first token may make only half an
attention sink, and whether a later token becomes one then turns on the last bits of some score.
"""

from collections.abc import Sequence

import numpy as np

from inlay.load.models.llm import LlmSource
from inlay.load.models.transformers_folder import TransformersFolder
from inlay.models.reference import FloatModel
from inlay.tasklib.decoders.scoring import FloatDecoder, Passage, as_generated, compare

# This is a third of what an 8-bit bundle may lose. On other passages bfloat16 moves a trained model by about 0.001.
MOST_OWN_KL = 0.01


def own_kls(source: LlmSource, reference: FloatDecoder, passages: Sequence[Passage], short: int) -> list[float]:
    """For each passage, how far the model in bfloat16 is from the `reference`. An export has only one precision."""
    if not isinstance(source, TransformersFolder):
        return [0.0] * len(passages)
    sequences = [passage.tokens for passage in passages]
    expected = as_generated(reference, sequences, short)
    rounded = as_generated(FloatModel(source.weights(), in_bfloat16=True), sequences, short)
    kls = []
    for passage in passages:
        positions = [compare(next(rounded), next(expected), following).kl for following in passage.following]
        kls.append(float(np.mean(positions)))
    return kls
