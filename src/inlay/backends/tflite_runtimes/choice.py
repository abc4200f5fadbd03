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
    may_lack_kernels = any(is_custom or code == "SVDF" for code, is_custom in codes_in(content))
    if not may_lack_kernels:
        return LiteRtSession.runtime
    from inlay.tflite.flatbuffer import from_bytes
    from inlay.tflite.tflm_kernels import is_users_own

    operators = list(from_bytes(content, name).all_operators())
    lacking = [operator for operator in operators if is_not_in_litert(operator)]
    if not lacking:
        return LiteRtSession.runtime
    for operator in operators:
        if is_users_own(operator):
            raise MissingKernelError(
                f"{name} cannot run here, as only your firmware has a kernel for its custom operator "
                f'"{operator.code}".',
                "end the model before that operator, with outputs under [cut] in a --recipe, to try the rest",
            )
    if not has_tflm():
        raise MissingKernelError(
            f"only {TFLM} can run the {lacking[0].code} of {name}, and it is not installed.", WHERE_TFLM_INSTALLS
        )
    return TFLM


def open_tflite(
    name: str,
    content: bytes,
    channels_last: Collection[str] = (),
    outputs: Collection[TensorSpec] = (),
    *,
    is_in_float: bool = False,
) -> TfliteSession:
    if runtime_for(name, content) == LiteRtSession.runtime:
        return LiteRtSession(name, content, channels_last, outputs, is_in_float=is_in_float)
    from inlay.backends.tflite_runtimes.tflm_session import TflmSession
    from inlay.tflite.flatbuffer import from_bytes

    return TflmSession(name, from_bytes(content, name), channels_last, outputs)


def is_not_in_litert(operator: Operator) -> bool:
    """LiteRT takes the state of a quantized SVDF for int16, whatever it is, and crashes on one of int8."""
    if operator.is_custom:
        return operator.code not in _CUSTOM_IN_LITERT
    if operator.code != "SVDF":
        return False
    return any(tensor.is_variable and tensor.dtype == "int8" for tensor in operator.given_inputs)
