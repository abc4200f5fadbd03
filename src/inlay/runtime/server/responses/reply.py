"""A response, whole and as events."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from inlay.errors import InlayError
from inlay.runtime.server.errors import as_api_error
from inlay.runtime.server.generating import was_cut_short
from inlay.runtime.server.responses.request import ResponseRequest
from inlay.runtime.server.streams import event
from inlay.tasklib.chat.answers import Generation
from inlay.tasklib.chat.call_formats import ToolCall

_Event = dict[str, Any]


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class _Output:
    """A response's items. Each method yields the events that tell of its change.

    An event shares its objects with the items, so it must be written before the next one is taken.
    """

    def __init__(self) -> None:
        self.items: list[dict[str, Any]] = []
        # This is the text or the reasoning of the last item, while it may still grow.
        self._open_part: dict[str, Any] | None = None

    def add_reasoning(self, text: str) -> Iterator[_Event]:
        if not self._is_writing("reasoning_text"):
            item = {"id": _new_id("rs"), "type": "reasoning", "summary": []}
            yield from self._open(item, {"type": "reasoning_text", "text": ""})
        yield self._extend(text)

    def add_text(self, text: str, logprobs: Sequence[dict[str, Any]] = ()) -> Iterator[_Event]:
        if not self._is_writing("output_text"):
            item = {"id": _new_id("msg"), "type": "message", "role": "assistant"}
            yield from self._open(item, {"type": "output_text", "text": "", "annotations": [], "logprobs": []})
        assert self._open_part is not None
        self._open_part["logprobs"] += logprobs
        yield {**self._extend(text), "logprobs": logprobs}

    def add_call(self, call: ToolCall) -> Iterator[_Event]:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], "name": name, "arguments": ""}
        yield from self._begin(item)
        item["arguments"] = arguments
        yield self._of_the_item("function_call_arguments.delta", delta=arguments)
        yield self._of_the_item("function_call_arguments.done", name=name, arguments=arguments)
        yield self._end("completed")

    def close(self, status: str = "completed") -> Iterator[_Event]:
        """End the text or the reasoning that is being written, if any is."""
        part = self._open_part
        if part is None:
            return
        self._open_part = None
        content = {key: part[key] for key in ("text", "logprobs") if key in part}
        yield self._of_the_item(f"{part['type']}.done", content_index=0, **content)
        yield self._of_the_item("content_part.done", content_index=0, part=part)
        yield self._end(status)

    def _is_writing(self, kind: str) -> bool:
        return self._open_part is not None and self._open_part["type"] == kind

    def _open(self, item: dict[str, Any], part: dict[str, Any]) -> Iterator[_Event]:
        item["content"] = []
        yield from self._begin(item)
        item["content"].append(part)
        self._open_part = part
        yield self._of_the_item("content_part.added", content_index=0, part=part)

    def _extend(self, text: str) -> _Event:
        assert self._open_part is not None
        self._open_part["text"] += text
        return self._of_the_item(f"{self._open_part['type']}.delta", content_index=0, delta=text)

    def _begin(self, item: dict[str, Any]) -> Iterator[_Event]:
        yield from self.close()
        item["status"] = "in_progress"
        self.items.append(item)
        yield {"type": "response.output_item.added", "output_index": len(self.items) - 1, "item": item}

    def _end(self, status: str) -> _Event:
        item = self.items[-1]
        item["status"] = status
        return {"type": "response.output_item.done", "output_index": len(self.items) - 1, "item": item}

    def _of_the_item(self, kind: str, **fields: object) -> _Event:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        return {"type": f"response.{kind}", **place, **fields}


class ResponseReply:
    def __init__(self, asked: ResponseRequest, generation: Generation, model: str) -> None:
        self._generation = generation
        self._output = _Output()
        self._response: dict[str, Any] = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output.items,
            "usage": None,
            "store": False,
            **asked.settings(),
        }
        if generation.dropped_messages:
            self._response["dropped_messages"] = generation.dropped_messages

    async def whole(self) -> dict[str, Any]:
        async for _ in self._changes():
            pass
        return self._response

    async def events(self) -> AsyncIterator[bytes]:
        numbers = itertools.count()

        def written(change: _Event) -> bytes:
            return f"event: {change['type']}\n".encode() + event({**change, "sequence_number": next(numbers)})

        try:
            async for change in self._changes():
                yield written(change)
        except InlayError as error:
            fault = as_api_error(error).document["error"]
            # Some clients read the fields of the event itself, and OpenAI's raises an exception only for its "error".
            yield written({**fault, "type": "error", "error": fault})
            self._response |= {"status": "failed", "error": {"code": "server_error", "message": fault["message"]}}
            yield written({"type": "response.failed", "response": self._response})

    async def _changes(self) -> AsyncIterator[_Event]:
        yield {"type": "response.created", "response": self._response}
        yield {"type": "response.in_progress", "response": self._response}
        generation = self._generation
        reasoning_given = 0
        logprobs_seen = 0
        async for piece in generation.steps_async():
            new_reasoning = generation.reasoning[reasoning_given:]
            reasoning_given += len(new_reasoning)
            # Only text has log-probabilities in a response, so those of the thinking and of calls are passed over.
            new_logprobs = generation.logprobs[logprobs_seen:]
            logprobs_seen += len(new_logprobs)
            if new_reasoning:
                for change in self._output.add_reasoning(new_reasoning):
                    yield change
            if piece:
                for change in self._output.add_text(piece, new_logprobs):
                    yield change
        for change in self._ending():
            yield change

    def _ending(self) -> Iterator[_Event]:
        generation = self._generation
        status = "completed"
        if was_cut_short(generation):
            status = "incomplete"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        elif not generation.text and not generation.tool_calls:
            # Clients take a response with no message for a turn that is not over, and would ask again.
            yield from self._output.add_text("")
        yield from self._output.close(status)
        for call in generation.tool_calls:
            yield from self._output.add_call(call)
        self._response |= {"status": status, "usage": self._usage()}
        yield {"type": f"response.{status}", "response": self._response}

    def _usage(self) -> dict[str, Any]:
        generation = self._generation
        prompt = len(generation.prompt_tokens)
        cached = generation.cached_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": prompt - cached},
            "output_tokens": len(generation.tokens),
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": prompt + len(generation.tokens),
        }
