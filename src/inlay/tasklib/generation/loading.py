"""Put a bundle's loaded components together as a decoder that can be driven."""

from collections.abc import Sequence

from inlay.backends.loader import Loaded
from inlay.tasklib.generation.sequence import Executor, Graphs, StaticModel
from inlay.tasklib.generation.settings import PREPARE, WINDOW_HEAD, DecoderSettings


def static_model(settings: DecoderSettings, loaded: Loaded) -> StaticModel:
    def opened(names: Sequence[str]) -> list[Executor]:
        return [loaded.components[name].stages[0] for name in names if name in loaded.components]

    drafts = [name for name in settings.contexts[settings.context_length].draft if name in loaded.components]
    return StaticModel(
        prepare=opened([PREPARE])[0],
        contexts={
            length: Graphs(opened(names.prefill), opened(names.decode), opened(names.draft))
            for length, names in sorted(settings.contexts.items())
        },
        prefill_length=settings.prefill_length,
        cache=settings.cache,
        head=next(iter(opened([WINDOW_HEAD])), None),
        draft_length=settings.draft_length if drafts else 0,
        draft_logits=loaded.components[drafts[-1]].outputs[0].integers if drafts else None,
        zeros=loaded.zeros,
        short_factors_end=settings.short_factors_end,
    )
