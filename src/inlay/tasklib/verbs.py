"""What a runner may do. `Session`'s methods and the server's routes each attach to one of these, and to no task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, Self, TypedDict

from numpy.typing import ArrayLike

from inlay.bundle.folder import Bundle
from inlay.graph.arrays import Array
from inlay.tasklib.chat.answers import Generation
from inlay.tasklib.chat.conversation import Conversation
from inlay.tasklib.chat.prompts import Prompt
from inlay.tasklib.generation.options import GenerationOptions
from inlay.tasklib.modalities.options import ItemOptions


class RunsArrays(ABC):
    @abstractmethod
    def prepare_run(self, inputs: Mapping[str, ArrayLike], graph: str | None) -> Callable[[], dict[str, Array]]:
        """Check the inputs, and return what runs them. Only that is done under the run's power mode."""

    def clipping(self) -> list[str]:
        """A sentence on each input that has lain outside the bundle's range so far."""
        return []


class Predicts(ABC):
    @abstractmethod
    def prepare_prediction(self, item: object, options: ItemOptions) -> Callable[[], dict[str, Any]]:
        """Preprocess the item, and return what runs it. Only that is done under the run's power mode."""

    def prompts(self) -> dict[str, str]:
        """What may go before an item, by name."""
        return {}


class Embeds(Predicts):
    """Its items are texts, and each prediction has an "embedding", with "tokens" and "truncated"."""


class Reranks(Predicts):
    """Its items are a query and a passage, and each prediction has a "logit", with "tokens" and "truncated"."""


class Generates(ABC):
    @classmethod
    @abstractmethod
    def check_request(cls, bundle: Bundle, prompt: Prompt | None, options: Mapping[str, Any]) -> None:
        """Refuse a prompt or options that cannot work, before the graphs are opened, which can take minutes."""

    @classmethod
    @abstractmethod
    def can_draft(cls, bundle: Bundle) -> bool: ...

    @property
    @abstractmethod
    def sampling_defaults(self) -> GenerationOptions: ...

    @property
    def takes_photos(self) -> bool:
        return False

    @abstractmethod
    def generate(self, prompt: Prompt, options: Mapping[str, Any]) -> Generation: ...

    @abstractmethod
    def conversation(self, system: str | None) -> Conversation: ...


class SegmentDetails(TypedDict):
    """How a segment was decoded, under Whisper's own names. All but the tokens are of the segment's whole window."""

    tokens: list[int]
    # This is the start of the window, in frames of 10 ms.
    seek: int
    temperature: float
    avg_logprob: float
    # This is how many times smaller zlib makes the text. A text that repeats itself has a high ratio.
    compression_ratio: float
    no_speech_prob: float


class Transcript(Protocol):
    """Yields a recording's segments as they are done, to `for` or to `async for`."""

    @property
    def result(self) -> dict[str, Any]:
        """All that has been yielded so far, as `Session.predict` gives it."""

    @property
    def details(self) -> list[SegmentDetails]:
        """These go with the segments of the `result`, one each."""

    def finish(self) -> dict[str, Any]:
        """Transcribe the rest, and return the `result`."""

    def cancel(self, *, wait: bool = False) -> None:
        """End it, from any thread. With `wait`, this returns only once the step in hand has ended."""

    def close(self) -> None:
        """Cancel it, and wait."""

    def __iter__(self) -> Iterator[Mapping[str, Any]]: ...

    def __next__(self) -> Mapping[str, Any]: ...

    def __aiter__(self) -> Self: ...

    async def __anext__(self) -> Mapping[str, Any]: ...


class Transcribes(ABC):
    @abstractmethod
    def transcribe(
        self,
        item: object,
        options: ItemOptions,
        language: str | None,
        prompt: str | None,
        power: str | None,
        rpc_latency: int | None,
    ) -> Transcript: ...
