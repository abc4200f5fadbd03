"""The public way to run a bundle."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

from numpy.typing import ArrayLike

from inlay.backends.onnx_session import GraphSession
from inlay.backends.qnn.power import HtpSession
from inlay.bundle.folder import Bundle
from inlay.graph.arrays import Array
from inlay.llm.cache_pool import CachePool
from inlay.llm.generation import Answer, Generation, Lease
from inlay.llm.sampling import Sampling
from inlay.llm.sequence import StaticModel, TokenSequence
from inlay.llm.tokenizer import Tokenizer
from inlay.results import Place
from inlay.runtime.conversation import Conversation
from inlay.runtime.gate import Gate
from inlay.runtime.loading import On, choose_place, load
from inlay.runtime.network import LoadedNetwork
from inlay.runtime.options import GenerationOptions
from inlay.runtime.power import Governor, PowerState, Setting, checked_latency, checked_mode
from inlay.runtime.prompts import PlainText, Prompt, encode_prompt

__all__ = ["Generation", "Session", "check_options", "governor_of"]


class Session:
    """An open bundle, for any number of threads. It owns its power configuration; a run only states a wish.

    `on="auto"` takes the bundle's hardware where the machine has it, and else the reference CPU. `power` and
    `rpc_latency` serve a run that names none. Between runs the session falls back to `idle_power`, or else to `power`.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        on: On = "auto",
        power: str = "balanced",
        idle_power: str | None = None,
        rpc_latency: int | None = None,
    ) -> None:
        default = Setting(checked_mode(power), checked_latency(rpc_latency))
        idle = power if idle_power is None else checked_mode(idle_power)
        opened = Bundle.open(bundle)
        self._manifest, self._place = opened.manifest, choose_place(opened, on)
        self._gate, self._closing = Gate(), threading.Lock()
        loaded = load(opened, self._place, rpc_latency)
        self._graphs, self._model = loaded.sessions, loaded.model
        self._caches: CachePool | None = None
        if isinstance(self._model, StaticModel):
            self._model = dataclasses.replace(self._model, guard=self._gate)
            self._tokenizer, self._caches = Tokenizer(opened.folder), CachePool(self._model)
        self._governor = governor_of(self._graphs, default, idle)

    @property
    def on(self) -> Place:
        """Where the graphs run: "device", "emulator" or "cpu"."""
        return self._place

    @property
    def power(self) -> PowerState:
        """The power configuration at this moment."""
        return self._governor.state

    def run(
        self,
        inputs: Mapping[str, ArrayLike],
        *,
        graph: str | None = None,
        power: str | None = None,
        rpc_latency: int | None = None,
    ) -> dict[str, Array]:
        """Run the graph that fits the inputs' names and shapes. If several do, `graph` names one."""
        model, governor = self._model, self._governor
        if not isinstance(model, LoadedNetwork):
            raise self._manifest.other_kind()
        wish = governor.wish(power, rpc_latency)
        with self._gate:
            chosen, tensors = model.accept(inputs, graph)
            governor.begin(wish)
            try:
                return chosen.run(tensors)
            finally:
                governor.end(wish)

    async def run_async(
        self,
        inputs: Mapping[str, ArrayLike],
        *,
        graph: str | None = None,
        power: str | None = None,
        rpc_latency: int | None = None,
    ) -> dict[str, Array]:
        """`run`, off the event loop."""
        return await asyncio.to_thread(self.run, inputs, graph=graph, power=power, rpc_latency=rpc_latency)

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
        """Stream the answer to a text, or to a list of chat messages. It is greedy unless an option says otherwise."""
        if self._caches is None:
            raise self._manifest.other_kind()
        return self._start(prompt, options, self._caches.lease)

    def complete(self, text: str, **options: Unpack[GenerationOptions]) -> Generation:
        """Continue a text as it stands, with no chat template."""
        return self.generate(PlainText(text), **options)

    def conversation(self, system: str | None = None) -> Conversation:
        """Start a chat, with a cache of its own."""
        if not isinstance(self._model, StaticModel):
            raise self._manifest.other_kind()
        self._gate.refuse_if_closed()
        return Conversation(self._start, TokenSequence(self._model), system)

    def close(self) -> None:
        """Wait for the runs in flight, then free the graphs. An unfinished answer raises at its next token."""
        with self._closing:
            self._gate.close()
            try:
                self._governor.close()
            finally:
                for graph in self._graphs:
                    graph.close()
                if self._caches:
                    self._caches.close()

    def _start(
        self,
        prompt: Prompt,
        options: Mapping[str, Any],
        lease: Callable[[Sequence[int]], Lease],
        on_end: Callable[[Answer], None] | None = None,
    ) -> Generation:
        self._gate.refuse_if_closed()
        llm, options = self._manifest.llm, dict(options)
        wish = self._governor.wish(options.pop("power", None), options.pop("rpc_latency", None))
        sampling, tokens = Sampling(**options), encode_prompt(prompt, self._tokenizer, llm.context_length)
        powered = _powered(lease(tokens), self._governor, wish)
        return Generation(powered, self._tokenizer, tokens, frozenset(llm.end_tokens), sampling, on_end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await asyncio.to_thread(self.close)


def check_options(options: Mapping[str, Any]) -> None:
    Sampling(**options)


def governor_of(sessions: Sequence[GraphSession], default: Setting, idle: str) -> Governor:
    """The provider gives each graph an id of its own, and all get the same setting."""
    graphs, lock = [each for each in sessions if isinstance(each, HtpSession)], threading.RLock()
    for graph in graphs:
        graph.power_lock = lock

    def send(setting: Setting) -> None:
        for graph in graphs:
            graph.set_power(*setting)

    return Governor(default, idle, send if graphs else None, lock)


@contextlib.contextmanager
def _powered(lease: Lease, governor: Governor, wish: Setting) -> Iterator[TokenSequence]:
    governor.begin(wish)
    try:
        with lease as sequence:
            yield sequence
    finally:
        governor.end(wish)
