"""What the manifest records of a decoder, and the names of its components."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, Record
from inlay.tasks.decoding.kv_cache import CacheLayout

PREPARE = "prepare"  # on the host: token ids become embeddings, RoPE rows and the mask
WRITE = "write"  # on the host, for onnxruntime-genai: the new rows go into the cache
WINDOW_HEAD = "window_head"  # the head for every position of a window, which only `verify` needs


class ContextGraphs(Record):
    """The components of one context length, part by part. At a prefill length of 1, prefill's are decode's."""

    prefill: tuple[str, ...] = Field(min_length=1)
    decode: tuple[str, ...] = Field(min_length=1)
    draft: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((*self.prefill, *self.decode, *self.draft)))


class DecoderSettings(Record):
    family: str
    vocab_size: PositiveInt
    layers: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    prefill_length: PositiveInt
    draft_length: NonNegativeInt = 0
    cache_dtype: Literal["uint8", "float16"]
    keys_are_columns: bool = False
    end_tokens: tuple[int, ...]
    contexts: dict[PositiveInt, ContextGraphs] = Field(min_length=1)  # from the longest

    @classmethod
    def of_manifest(cls, manifest: Manifest) -> Self:
        return cls.model_validate(manifest.task.model_dump())

    @property
    def context_length(self) -> int:
        return max(self.contexts)

    @property
    def cache(self) -> CacheLayout:
        return CacheLayout(self.layers, self.kv_heads, self.head_size, self.cache_dtype, self.keys_are_columns)

    def components_to_run(self, *, drafts: bool) -> list[str]:
        contexts = self.contexts.values()
        return [PREPARE, *(name for graphs in contexts for name in graphs.names if drafts or name not in graphs.draft)]


def settings_of(bundle: Bundle) -> DecoderSettings:
    settings = bundle.parse(DecoderSettings, bundle.manifest.task.model_dump())
    for name in (*settings.components_to_run(drafts=True), WRITE):
        if name not in bundle.manifest.components:
            raise bundle.damaged(f'"{name}" is not among the "components"')
    return settings
