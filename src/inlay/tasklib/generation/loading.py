"""Put a bundle's loaded components together as a decoder that can be driven."""

from collections.abc import Sequence

from inlay.backends.loader import Loaded, LoadedComponent
from inlay.models import interface
from inlay.tasklib.generation.sequence import Executor, Graphs, StaticModel
from inlay.tasklib.generation.settings import PREPARE, WINDOW_HEAD, DecoderSettings


def static_model(settings: DecoderSettings, loaded: Loaded) -> StaticModel:
    """The decoder of these settings. Its draft graphs and the head for a whole window need not be loaded."""
    contexts = {}
    for length, names in sorted(settings.contexts.items()):
        contexts[length] = Graphs(
            prefill=_sessions(loaded, names.prefill),
            decode=_sessions(loaded, names.decode),
            draft=_sessions(loaded, names.draft),
        )

    head = None
    if WINDOW_HEAD in loaded.components:
        head = loaded.components[WINDOW_HEAD].stages[0]

    draft_length = 0
    draft_logits = None
    if contexts[settings.context_length].draft:
        last_part = settings.contexts[settings.context_length].draft[-1]
        draft_length = settings.draft_length
        draft_logits = loaded.components[last_part].outputs[0].integers

    prepare = loaded.components[PREPARE]
    return StaticModel(
        prepare=prepare.stages[0],
        contexts=contexts,
        prefill_length=settings.prefill_length,
        states=settings.states,
        head=head,
        draft_length=draft_length,
        draft_logits=draft_logits,
        zeros=loaded.memory.zeros,
        short_factors_end=settings.short_factors_end,
        row_size=_row_size(prepare),
    )


def _sessions(loaded: Loaded, names: Sequence[str]) -> list[Executor]:
    """The graphs of those of the components that are loaded."""
    sessions: list[Executor] = []
    for name in names:
        if name in loaded.components:
            sessions.append(loaded.components[name].stages[0])
    return sessions


def _row_size(prepare: LoadedComponent) -> int | None:
    """An older bundle's graph may take no rows."""
    shape = prepare.stages[0].input_shapes.get(interface.GIVEN_ROWS)
    if shape is None:
        return None
    return int(shape[-1])
