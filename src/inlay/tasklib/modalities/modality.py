"""What a task says of the items that it takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pydantic import BaseModel

from inlay.errors import InputError
from inlay.tasklib.modalities.encoder import InputsByGraph, ItemEncoder
from inlay.tasklib.modalities.options import ItemOptions

if TYPE_CHECKING:
    from inlay.tasklib.modalities.reader import ItemReader

_Settings = TypeVar("_Settings", bound=BaseModel)

# For each field of `ItemOptions`, these are what an error calls it and the items that it is for.
_OPTIONS = {
    "prompt_name": ("a prompt's name", "text"),
    "truncation": ("truncation", "text"),
    "track": ("a track", "recordings"),
}


class Modality:
    """A kind of item. Its `name` ends the sentence "the bundle takes ..."."""

    # These are the fields of `ItemOptions` that apply to its items.
    item_options: tuple[str, ...] = ()
    # With items of Inlay's own, `verify` needs none of the user's.
    has_built_in_items = False

    def __init__(self, name: str) -> None:
        self.name = name

    def check_options(self, options: ItemOptions, subject: str) -> None:
        """Refuse an option that is for another kind of item, which would otherwise be ignored.

        The `subject` is what the bundle holds, such as "an image classifier".
        """
        if options.truncation not in (None, "auto"):
            raise InputError(f"truncation cannot be {options.truncation!r}.", 'pass "auto", or leave it out')
        for field, (option, items) in _OPTIONS.items():
            if getattr(options, field) is not None and field not in self.item_options:
                raise InputError(f"the bundle is of {subject}, and {option} is for {items}.", "leave it out")


class EncodedModality(Modality, ABC, Generic[_Settings]):
    """A kind of item that becomes the inputs of one graph."""

    # This is its part of the task's settings in the manifest.
    settings_model: type[_Settings]
    # These are the files of the bundle that its encoder needs.
    file_names: tuple[str, ...] = ()

    @abstractmethod
    def encoder(
        self, graphs: InputsByGraph, settings: _Settings, files: Mapping[str, bytes], *, finds_words: bool = False
    ) -> ItemEncoder:
        """With `finds_words`, an item that has words says where they lie."""

    @abstractmethod
    def reader(self) -> ItemReader[Any, Any]:
        """Running a bundle must not load the reader, so it is imported inside this method."""
