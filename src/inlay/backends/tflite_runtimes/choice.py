"""Open a TFLite file on the runtime that has its operators. That is LiteRT, which installs anywhere, if it can be.

Parsing a file needs modules that are slow to import, and that an application has no use for with most files.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
from inlay.backends.tflite_runtimes.session import (
    TFLM,
    WHERE_TFLM_INSTALLS,
    MissingKernelError,
    TfliteSession,
    has_tflm,
)
from inlay.graph.tensors import TensorSpec
from inlay.tflite.schema import codes_in
from inlay.tflite.vocabulary import DETECTION

if TYPE_CHECKING:
    from inlay.tflite.objects import Operator

_CUSTOM_IN_LITERT = (DETECTION, "AudioSpectrogram", "Mfcc")


def runtime_for(name: str, content: bytes) -> str:
    """The name of the runtime. Raises MissingKernelError if none on this machine can run the file."""
    if not any(is_custom or code == "SVDF" for code, is_custom in codes_in(content)):
        return LiteRtSession.runtime
    from inlay.tflite.flatbuffer import from_bytes
    from inlay.tflite.tflm_kernels import is_users_own

    operators = list(from_bytes(content, name).all_operators())
    if not (lacking := list(filter(_is_not_in_litert, operators))):
        return LiteRtSession.runtime
    if own := list(filter(is_users_own, operators)):
        raise MissingKernelError(
            f'{name} cannot run here, as only your firmware has a kernel for its custom operator "{own[0].code}".',
            "end the model before that operator, with outputs under [cut] in a --recipe, to try the rest",
        )
    if not has_tflm():
        raise MissingKernelError(
            f"only {TFLM} can run the {lacking[0].code} of {name}, and it is not installed.", WHERE_TFLM_INSTALLS
        )
    return TFLM


def open_tflite(
    name: str, content: bytes, channels_last: Collection[str] = (), outputs: Collection[TensorSpec] = ()
) -> TfliteSession:
    if runtime_for(name, content) == LiteRtSession.runtime:
        return LiteRtSession(name, content, channels_last, outputs)
    from inlay.backends.tflite_runtimes.tflm_session import TflmSession
    from inlay.tflite.flatbuffer import from_bytes

    return TflmSession(name, from_bytes(content, name), channels_last, outputs)


def _is_not_in_litert(operator: Operator) -> bool:
    """LiteRT takes the state of a quantized SVDF for int16, whatever it is, and crashes on one of int8."""
    if operator.is_custom:
        return operator.code not in _CUSTOM_IN_LITERT
    return operator.code == "SVDF" and any(t and t.is_variable and t.dtype == "int8" for t in operator.inputs)
