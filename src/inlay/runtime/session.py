"""The public way to run a bundle."""

import asyncio
import contextlib
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from numpy.typing import ArrayLike

from inlay.backends.registry import loader_for
from inlay.backends.state_memory import CacheState
from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.results import On, Place
from inlay.runtime.gate import Gate
from inlay.runtime.power import PowerState, Setting, checked_latency, checked_mode, governor_of
from inlay.tasklib.chat.answers import Generation
from inlay.tasklib.chat.conversation import Conversation
from inlay.tasklib.chat.photo_prompts import user_message
from inlay.tasklib.chat.prompts import PlainText, Prompt
from inlay.tasklib.generation.options import GenerationOptions
from inlay.tasklib.modalities.options import ItemOptions, ItemTruncation
from inlay.tasklib.registry import task_of
from inlay.tasklib.task import SessionScope
from inlay.tasklib.verbs import Generates, Predicts, RunsArrays, Transcribes, Transcript


class Session:
    """An open bundle, for any number of threads. It owns its power configuration; a run only makes a request.

    Args:
        bundle: A folder that `build` or `export` wrote.
        on: Where to run. "auto" takes the bundle's hardware if the machine has it, and else the reference CPU.
        power: The power mode of a run that names none.
        idle_power: The power mode between runs. By default it is `power`.
        rpc_latency: The RPC latency of a run that names none, in microseconds.
        drafts: Whether a language model checks several guessed tokens a step. By default it does so only on a device.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        on: On = "auto",
        power: str = "balanced",
        idle_power: str | None = None,
        rpc_latency: int | None = None,
        drafts: bool | None = None,
    ) -> None:
        default = Setting(checked_mode(power), checked_latency(rpc_latency))
        idle = checked_mode(power if idle_power is None else idle_power)
        opened = Bundle.open(bundle)
        task = task_of(opened)
        loader = loader_for(opened)
        self._task = task
        self._place = loader.choose_place(on)
        if drafts is None:
            drafts = self._place == "device"
        elif drafts and not can_draft(opened):
            raise InputError(
                f"{opened.folder} has no graph for drafts.",
                "run it without, or build a language model with --draft-length",
            )
        judgement = opened.manifest.judgement
        if judgement.verdict == "wrong":
            warnings.warn(f"The verdict on {opened.folder} is wrong. {judgement.reason}", stacklevel=2)

        self._gate = Gate()
        self._closing = threading.Lock()
        loaded = loader.load(self._place, task.runner.components(opened, drafts=drafts), rpc_latency)
        self._components = list(loaded.components.values())
        self._graphs = loaded.sessions
        self._memory = loaded.memory
        with contextlib.ExitStack() as on_failure:  # An error's traceback would keep the graphs on the NPU.
            for graph in self._graphs:
                on_failure.callback(graph.close)
            self._governor = governor_of(self._graphs, default, idle)
            self._runner = task.runner(task, opened, loaded, SessionScope(self._gate, self._governor.holding, drafts))
            on_failure.pop_all()

    @property
    def on(self) -> Place:
        """Where the graphs run: "device", "emulator" or "cpu"."""
        return self._place

    @property
    def power(self) -> PowerState:
        """The power configuration at this moment."""
        return self._governor.state

    @property
    def cache(self) -> CacheState:
        """Whether the NPU reads a decoder's cache in place, and if not, why. The NPU can refuse as late as in a run."""
        return self._memory.state

    @property
    def takes_photos(self) -> bool:
        """Whether it is a language model whose prompts may have photos."""
        return isinstance(self._runner, Generates) and self._runner.takes_photos

    @property
    def sampling_defaults(self) -> GenerationOptions:
        """The options that a language model's answers take from its own config. With none, they are greedy."""
        if isinstance(self._runner, Generates):
            return self._runner.sampling_defaults
        return GenerationOptions()

    @property
    def clipping(self) -> list[str]:
        """A sentence on each input that has lain outside the bundle's range so far, with a count of such runs."""
        if isinstance(self._runner, RunsArrays):
            return self._runner.clipping()
        return []

    @property
    def prompts(self) -> dict[str, str]:
        """The texts that `predict` can put before a text, by the names that its `prompt_name` takes."""
        if isinstance(self._runner, Predicts):
            return self._runner.prompts()
        return {}

    def run(
        self,
        inputs: Mapping[str, ArrayLike],
        *,
        graph: str | None = None,
        power: str | None = None,
        rpc_latency: int | None = None,
    ) -> dict[str, Array]:
        """Run the graph that fits the inputs' names and shapes. If several do, `graph` names one."""
        if not isinstance(self._runner, RunsArrays):
            raise self._task.misused()
        request = self._governor.request(power, rpc_latency)
        with self._gate:
            run = self._runner.prepare_run(inputs, graph)
            self._governor.begin(request)
            try:
                return run()
            finally:
                self._governor.end(request)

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

    def reset(self) -> None:
        """Clear the state that a TFLite model keeps from run to run, in its LSTMs, SVDFs and variables.

        That state is the session's, so each stream of data needs a session of its own. Other models have none.
        """
        with self._gate:
            for component in self._components:
                component.reset()

    def predict(
        self,
        item: object,
        *,
        prompt_name: str | None = None,
        truncation: ItemTruncation | None = None,
        track: int | None = None,
        power: str | None = None,
        rpc_latency: int | None = None,
    ) -> dict[str, Any]:
        """The task's result for one photo, text, pair of texts or recording, with the model's own preprocessing.

        A photo is a path, a file's bytes, a Pillow image, or an array of height x width x RGB bytes. For a bundle that
        was built with `pixels`, an array is a frame in that format.

        `prompt_name` chooses one of an embedder's own prompts, such as "query". A text of which the bundle would read
        less than the model's library does is refused, unless `truncation="auto"` asks for it to be cut. `track`
        chooses among a recording's sound tracks, counting from 1.
        """
        if not isinstance(self._runner, Predicts):
            raise self._task.misused()
        options = ItemOptions(prompt_name, truncation, track)
        self._task.takes.check_options(options, self._task.subject)
        request = self._governor.request(power, rpc_latency)
        with self._gate:
            run = self._runner.prepare_prediction(item, options)
            self._governor.begin(request)
            try:
                return run()
            finally:
                self._governor.end(request)

    def transcribe(
        self,
        recording: object,
        *,
        language: str | None = None,
        prompt: str | None = None,
        track: int | None = None,
        power: str | None = None,
        rpc_latency: int | None = None,
    ) -> Transcript:
        """Stream a recording's segments. It is a path, a file's bytes, or a flat array of floats at 16 kHz.

        `language` is a code such as "de", and is otherwise detected. `prompt` is a text whose spelling and style the
        model follows, such as a list of names. `track` is as for `predict`.
        """
        if not isinstance(self._runner, Transcribes):
            raise self._task.misused()
        return self._runner.transcribe(recording, ItemOptions(track=track), language, prompt, power, rpc_latency)

    def generate(
        self, prompt: Prompt, images: Sequence[object] = (), **options: Unpack[GenerationOptions]
    ) -> Generation:
        """Stream the answer to a text, or to a list of chat messages.

        A text may come with `images`: paths, files' bytes, Pillow images or arrays. Messages hold theirs as parts.
        An option that is left out, or is None, comes from `sampling_defaults`. `temperature=0` is greedy.
        """
        if not isinstance(self._runner, Generates):
            raise self._task.misused()
        if not isinstance(images, list | tuple) or images:
            if not isinstance(prompt, str):
                raise InputError("images go with a text.", 'put each in a message, as {"type": "image", "image": ...}')
            prompt = [user_message(prompt, images)]
        return self._runner.generate(prompt, options)

    def complete(self, text: str, **options: Unpack[GenerationOptions]) -> Generation:
        """Continue a text as it stands, with no chat template."""
        return self.generate(PlainText(text), **options)

    def conversation(self, system: str | None = None) -> Conversation:
        """Start a chat, with a cache of its own."""
        if not isinstance(self._runner, Generates):
            raise self._task.misused()
        return self._runner.conversation(system)

    def close(self) -> None:
        """Wait for the runs in flight, then free the graphs. An unfinished answer raises at its next token."""
        if self._gate.is_inherited:
            return
        with self._closing:
            self._gate.close()
            try:
                self._governor.close()
            finally:
                for graph in self._graphs:
                    graph.close()
                self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await asyncio.to_thread(self.close)


def can_draft(bundle: Bundle) -> bool:
    runner = task_of(bundle).runner
    return issubclass(runner, Generates) and runner.can_draft(bundle)
