"""Which of the vendors' tools are installed, and what a test holds them to."""

import pytest

from inlay.backends.qnn import provider
from inlay.backends.registry import toolchain_for
from inlay.backends.tflite_runtimes.session import has_tflm
from inlay.tflite.schema import has_litert

MOST_STEPS = 8  # of 8 bits, between TensorFlow Lite Micro and LiteRT
needs_emulator = pytest.mark.skipif(not provider.has_emulator(), reason="the HTP emulator runs only on x86-64")
needs_micro = pytest.mark.skipif(not has_litert(), reason='needs the "micro" extra')
needs_tflm = pytest.mark.skipif(not has_tflm(), reason="TensorFlow Lite Micro has wheels only for x86-64 Linux")


def rules_of(target):
    return toolchain_for(target).rules
