"""`inlay verify`: hold a bundle to the float model that it came from."""

from __future__ import annotations

import os

from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.pipeline.llm.verify import verify_llm
from inlay.pipeline.network.verify import verify_network
from inlay.results import NetworkVerifyResult, VerifyResult
from inlay.runtime.loading import On


def verify(
    bundle: str | os.PathLike[str],
    *,
    text: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    input: str | os.PathLike[str] | None = None,
    reference: str | os.PathLike[str] | None = None,
    on: On = "auto",
    max_kl: float | None = None,
    min_sqnr: float | None = None,
) -> VerifyResult | NetworkVerifyResult:
    """Score a language model on a `text` file, or an ONNX model on `input` samples, and record it in the bundle."""
    opened = Bundle.open(bundle)
    if opened.manifest.held_llm:
        if input is not None or min_sqnr is not None:
            raise InputError(f"{bundle} holds a language model, which is verified on text.", "use --text and --max-kl")
        return verify_llm(opened, text, tokens, reference, on, max_kl)
    if (text, tokens, max_kl) != (None, None, None):
        raise InputError(f"{bundle} holds an ONNX model, which is verified on samples.", "use --input and --min-sqnr")
    return verify_network(opened, input, reference, on, min_sqnr)
