"""The public way to run a bundle."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Self

from numpy.typing import ArrayLike

from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.llm.generation import Generation
from inlay.llm.sequence import StaticModel
from inlay.llm.tokenizer import Tokenizer
from inlay.results import Place
from inlay.runtime.loading import On, choose_place, load_model, load_network
from inlay.runtime.network import LoadedNetwork
from inlay.runtime.prompts import Prompt, encode_prompt


class Session:
    """An open bundle. `on="auto"` takes the bundle's hardware where the machine has it, and else the reference CPU."""

    def __init__(self, bundle: str | os.PathLike[str], *, on: On = "auto") -> None:
        opened = Bundle.open(bundle)
        self._place = choose_place(opened, on)
        self._manifest = opened.manifest
        self._model: StaticModel | LoadedNetwork | None
        if opened.manifest.held_llm:
            self._model = load_model(opened, self._place).model
            self._tokenizer = Tokenizer(opened.folder)
        else:
            self._model, _ = load_network(opened, self._place)

    @property
    def on(self) -> Place:
        """Where the graphs run: "device", "emulator" or "cpu"."""
        return self._place

    def run(self, inputs: Mapping[str, ArrayLike], *, graph: str | None = None) -> dict[str, Array]:
        """Run the graph that fits the inputs' names and shapes. If several do, `graph` names one."""
        _, model = self._manifest.network, self._open_model()
        assert isinstance(model, LoadedNetwork)
        return model.run(inputs, graph)

    def generate(self, prompt: Prompt, *, max_tokens: int | None = None) -> Generation:
        """Stream the greedy answer to a text, or to a list of chat messages. Each call has a cache of its own."""
        end_tokens, model = frozenset(self._manifest.llm.end_tokens), self._open_model()
        assert isinstance(model, StaticModel)
        if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
            raise InputError(f"max_tokens is {max_tokens!r}.", "give a whole number, 1 or more")
        tokens = encode_prompt(prompt, self._tokenizer, model.context_length)
        return Generation(model, self._tokenizer, tokens, end_tokens, max_tokens)

    def close(self) -> None:
        """Release the graphs. An answer still being read keeps them until it ends."""
        self._model = None

    def _open_model(self) -> StaticModel | LoadedNetwork:
        model = self._model
        if model is None:
            raise InputError("the session is closed.", "open a new Session")
        return model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
