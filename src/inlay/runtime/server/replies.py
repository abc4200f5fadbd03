"""OpenAI's replies, whole and streamed."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from inlay.tasklib.chat.answers import Generation


class Reply:
    def __init__(self, generation: Generation, model: str, *, is_chat: bool, with_logprobs: bool) -> None:
        self._generation = generation
        self._is_chat = is_chat
        self._with_logprobs = with_logprobs
        self._logprobs_given = 0
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        if generation.dropped_messages:
            self._head["dropped_messages"] = generation.dropped_messages

    async def whole(self) -> dict[str, Any]:
        text = "".join([piece async for piece in self._generation])
        if self._is_chat:
            kind = "chat.completion"
            choice = self._choice({"message": self._message(text)}, is_last=True)
        else:
            kind = "text_completion"
            choice = self._choice({"text": text}, is_last=True)
        return {**self._head, "object": kind, "choices": [choice], "usage": self._usage()}

    async def chunks(self, *, with_usage: bool) -> AsyncIterator[dict[str, Any]]:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        head = {**self._head, "object": kind}

        def chunk(delta: dict[str, Any], *, is_last: bool = False) -> dict[str, Any]:
            if self._is_chat:
                choice = self._choice({"delta": delta}, is_last=is_last)
            else:
                choice = self._choice({"text": delta.get("content", "")}, is_last=is_last)
            return {**head, "choices": [choice]}

        if self._is_chat:
            yield chunk({"role": "assistant", "content": ""})
        reasoning_given = 0
        async for piece in self._generation.steps_async():
            new_reasoning = self._generation.reasoning[reasoning_given:]
            if new_reasoning:
                reasoning_given += len(new_reasoning)
                yield chunk({"reasoning_content": new_reasoning})
            if piece:
                yield chunk({"content": piece})
        for index, call in enumerate(self._generation.tool_calls):
            yield chunk({"tool_calls": [{"index": index, **call}]})
        yield chunk({}, is_last=True)
        if with_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    def _message(self, text: str) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if self._generation.reasoning:
            message["reasoning_content"] = self._generation.reasoning
        if self._generation.tool_calls:
            message["content"] = text or None
            message["tool_calls"] = self._generation.tool_calls
        return message

    def _choice(self, content: dict[str, Any], *, is_last: bool) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": None}
        if self._with_logprobs:
            choice["logprobs"] = self._new_logprobs()
        if is_last:
            choice["finish_reason"] = self._finish_reason()
        return choice

    def _finish_reason(self) -> str:
        if self._generation.stop_reason in ("max_tokens", "context_full"):
            return "length"
        if self._generation.tool_calls:
            return "tool_calls"
        return "stop"

    def _new_logprobs(self) -> dict[str, Any]:
        """The log-probabilities of the tokens since the last chunk. A completion has them as parallel lists."""
        earlier = self._generation.logprobs[: self._logprobs_given]
        new = self._generation.logprobs[self._logprobs_given :]
        self._logprobs_given += len(new)
        if self._is_chat:
            return {"content": new}

        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        offset = sum(len(entry["token"]) for entry in earlier)
        for entry in new:
            # Tokens can have the same text. The likeliest of them is written last, and then the one that was chosen.
            alternatives = {}
            for alternative in reversed(entry["top_logprobs"]):
                alternatives[alternative["token"]] = alternative["logprob"]
            alternatives[entry["token"]] = entry["logprob"]
            columns["tokens"].append(entry["token"])
            columns["token_logprobs"].append(entry["logprob"])
            columns["top_logprobs"].append(alternatives)
            columns["text_offset"].append(offset)
            offset += len(entry["token"])
        return columns

    def _usage(self) -> dict[str, Any]:
        prompt = len(self._generation.prompt_tokens)
        answer = len(self._generation.tokens)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }


def event(document: object) -> bytes:
    """JSON's escapes keep the model's line breaks from ending the event."""
    return b"data: " + json.dumps(document).encode() + b"\n\n"


LAST_EVENT = b"data: [DONE]\n\n"
