"""The names of a speech bundle's graphs and tensors. Stored bundles depend on them."""

ENCODER = "encoder"
DECODER = "decoder"
FEATURES = "features"
TOKEN = "token"
POSITION = "position"
LOGITS = "logits"
# Where the logits are 16-bit integers, these are their scale and their zero point.
LOGIT_STEP = 1 / 256
LOGIT_ZERO_POINT = 2**15


def cross(kind: str, layer: int) -> str:
    """The keys ("k") or values ("v") of a window's sound, which the encoder gives and the decoder takes."""
    return f"cross_{kind}{layer}"
