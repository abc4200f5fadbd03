"""The inputs with which an export's self-test tries a decoder."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.backends.handover import TrialInputs
from inlay.bundle.folder import Bundle
from inlay.models import interface
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.decoders.corpus import read_plain_text
from inlay.tasklib.generation.settings import PREPARE, settings_of
from inlay.tasklib.generation.spans import given_rows
from inlay.tasklib.generation.state_buffers import States


def decoder_trials(bundle: Bundle) -> list[TrialInputs]:
    """The start of the built-in text, as a prompt and as a single step."""
    settings = settings_of(bundle)
    graphs = settings.contexts[settings.context_length]
    text = Tokenizer.from_bundle(bundle.folder, settings.vocab_size).encode(read_plain_text(None))
    (prepare,) = bundle.manifest.components[PREPARE].stages
    given = ir.load(bundle.folder / prepare.portable).graph.initializers.get(interface.GIVEN_ROWS)
    row_size = int(given.const_value.size) if given and given.const_value else None
    start = np.zeros(1, np.int64)
    empty = {
        interface.START: start,
        interface.SHIFTS: start,
        interface.FIRST_ROPE_ROW: start,
        **States(settings.states, settings.context_length).tensors,
    }

    def trial(parts: Sequence[str], window: int) -> TrialInputs:
        ids = np.resize(np.array(text, np.int64), (1, window))
        return TrialInputs([PREPARE, *parts], {interface.INPUT_IDS: ids, **empty, **given_rows((), window, row_size)})

    if settings.prefill_length == 1:  # Decode's graphs read the prompt too.
        return [trial(graphs.decode, 1)]
    return [trial(graphs.prefill, settings.prefill_length), trial(graphs.decode, 1)]
