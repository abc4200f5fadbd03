"""The public way to run a bundle."""

from __future__ import annotations

import os
from typing import Self

from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.llm.generation import Generation
from inlay.llm.sequence import StaticModel
from inlay.llm.tokenizer import Tokenizer
from inlay.results import Place
from inlay.runtime.loading import On, choose_place, load_model
from inlay.runtime.prompts import Prompt, encode_prompt


class Session:
    """An open bundle. `on="auto"` takes the bundle's hardware where the machine has it, and else the reference CPU."""

    def __init__(self, bundle: str | os.PathLike[str], *, on: On = "auto") -> None:
        opened = Bundle.open(bundle)
        self._place = choose_place(opened, on)
        self._model: StaticModel | None = load_model(opened, self._place).model
        self._tokenizer = Tokenizer(opened.folder)
        self._end_tokens = frozenset(opened.manifest.llm.end_tokens)

    @property
    def on(self) -> Place:
        """Where the graphs run: "device", "emulator" or "cpu"."""
        return self._place

    def generate(self, prompt: Prompt, *, max_tokens: int | None = None) -> Generation:
        """Stream the greedy answer to a text, or to a list of chat messages. Each call has a cache of its own."""
        model = self._model
        if model is None:
            raise InputError("the session is closed.", "open a new Session")
        if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
            raise InputError(f"max_tokens is {max_tokens!r}.", "give a whole number, 1 or more")
        tokens = encode_prompt(prompt, self._tokenizer, model.context_length)
        return Generation(model, self._tokenizer, tokens, self._end_tokens, max_tokens)

    def close(self) -> None:
        """Release the graphs. An answer still being read keeps them until it ends."""
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
