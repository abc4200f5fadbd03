"""The names of a speech bundle's graphs and tensors. Stored bundles depend on them."""

ENCODER = "encoder"
DECODER = "decoder"
FEATURES = "features"
TOKEN = "token"
POSITION = "position"
LOGITS = "logits"
LOGIT_STEP = 1 / 256  # where they are 16-bit integers


def cross(kind: str, layer: int) -> str:
    """The keys ("k") or values ("v") of a window's sound, which the encoder gives and the decoder takes."""
    return f"cross_{kind}{layer}"
