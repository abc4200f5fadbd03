"""Refuse to start quantizing a decoder for which the machine has too little memory or disk."""

from inlay import cache, resources
from inlay.bundle.pending import PendingBundle
from inlay.bundle.staging import require_space
from inlay.models.config import DecoderConfig
from inlay.quantize.decoder.policy import DecoderPolicy

_FLOAT_BYTES = 4


def require_memory(config: DecoderConfig, policy: DecoderPolicy, calibration_tokens: int) -> None:
    """The largest step must fit. A layer's floats are there twice, as the graph reads them transposed."""
    hidden = config.hidden_size
    inner = max(spec.intermediate_size for spec in config.specs)
    in_a_layer = 2.5 * config.weights_in_the_largest_layer + 4 * calibration_tokens * hidden
    if policy.precision != "fp16":
        in_a_layer += calibration_tokens * (3 * hidden + 2 * inner) + 5 * inner**2
    row_size = max(spec.token_row_size for spec in config.specs)
    if row_size:
        # A layer's table is made of all the embeddings.
        in_a_layer += config.vocab_size * (1.5 * hidden + 4 * row_size)
    in_the_head = config.vocab_size * (2.3 * hidden + 1024)
    resources.require_memory(int(_FLOAT_BYTES * max(in_a_layer, in_the_head)), "quantizing this model")


def require_disk(config: DecoderConfig, policy: DecoderPolicy, pending: PendingBundle, entry: cache.Entry) -> None:
    """The bundle must fit where it is staged, and the steps that are still missing must fit in the build cache."""
    weights = config.weight_count
    bytes_a_weight = {"fp16": 2, "w8a16": 1, "w4a16": (policy.budget or 4.5) / 8}
    in_graphs = weights * bytes_a_weight[policy.precision]
    embedding = config.weights_in_the_head + config.vocab_size * sum(spec.token_row_size for spec in config.specs)
    if policy.precision == "fp16":
        embedding *= 2
    compiled = 0.0
    if policy.compiler_memory(weights, 1):
        compiled = in_graphs
    in_bundle = int(in_graphs + compiled + embedding)
    pending.require_space(in_bundle)

    in_steps = in_graphs
    if policy.budget:
        # The steps hold each matrix at both widths.
        in_steps = 1.5 * weights
    needed = max(int(in_steps + embedding) - entry.bytes, 0) + int(compiled)
    if entry.folder.stat().st_dev == pending.folder.stat().st_dev:
        needed += in_bundle
    advice = f"run `inlay cache --clear`, free some space, or set {cache.FOLDER_VARIABLE} to a folder on another disk"
    require_space(entry.folder, needed, entry.folder.parent, advice)
