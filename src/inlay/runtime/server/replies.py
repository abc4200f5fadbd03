"""OpenAI's replies, whole and streamed."""

import itertools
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
        identity = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        if generation.dropped_messages:
            self._head["dropped_messages"] = generation.dropped_messages

    async def whole(self) -> dict[str, Any]:
        text = "".join([piece async for piece in self._generation])
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if self._generation.reasoning:
            message["reasoning_content"] = self._generation.reasoning
        if self._generation.tool_calls:
            message |= {"content": text or None, "tool_calls": self._generation.tool_calls}
        content = {"message": message} if self._is_chat else {"text": text}
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": [self._choice(content, is_last=True)], "usage": self._usage()}

    async def chunks(self, *, with_usage: bool) -> AsyncIterator[dict[str, Any]]:
        head = {**self._head, "object": "chat.completion.chunk" if self._is_chat else "text_completion"}

        def chunk(delta: dict[str, Any], *, is_last: bool = False) -> dict[str, Any]:
            content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
            return {**head, "choices": [self._choice(content, is_last=is_last)]}

        if self._is_chat:
            yield chunk({"role": "assistant", "content": ""})
        thought = 0
        async for piece in self._generation.steps_async():
            if thinking := self._generation.reasoning[thought:]:
                thought += len(thinking)
                yield chunk({"reasoning_content": thinking})
            if piece:
                yield chunk({"content": piece})
        for index, call in enumerate(self._generation.tool_calls):
            yield chunk({"tool_calls": [{"index": index, **call}]})
        yield chunk({}, is_last=True)
        if with_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    def _choice(self, content: dict[str, Any], *, is_last: bool) -> dict[str, Any]:
        reason = "tool_calls" if self._generation.tool_calls else "stop"
        reason = "length" if self._generation.stop_reason in ("max_tokens", "context_full") else reason
        logprobs = self._new_logprobs() if self._with_logprobs else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": reason if is_last else None}

    def _new_logprobs(self) -> dict[str, Any]:
        """Of the tokens since the last chunk."""
        earlier = self._generation.logprobs[: self._logprobs_given]
        new = self._generation.logprobs[self._logprobs_given :]
        self._logprobs_given += len(new)
        if self._is_chat:
            return {"content": new}
        start = sum(len(each["token"]) for each in earlier)
        return {
            "tokens": [each["token"] for each in new],
            "token_logprobs": [each["logprob"] for each in new],
            "top_logprobs": [
                {one["token"]: one["logprob"] for one in (*each["top_logprobs"][::-1], each)} for each in new
            ],
            "text_offset": list(itertools.accumulate((len(each["token"]) for each in new), initial=start))[:-1],
        }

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
