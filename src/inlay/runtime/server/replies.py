"""OpenAI's replies, whole and streamed."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from inlay.tasks.text_generation.generation import Generation


class Reply:
    def __init__(self, generation: Generation, model: str, *, is_chat: bool) -> None:
        self._generation = generation
        self._is_chat = is_chat
        identity = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        text = "".join([piece async for piece in self._generation])
        content = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": [self._choice(content, is_last=True)], "usage": self._usage()}

    async def chunks(self, *, with_usage: bool) -> AsyncIterator[dict[str, Any]]:
        head = {**self._head, "object": "chat.completion.chunk" if self._is_chat else "text_completion"}

        def chunk(delta: dict[str, str], *, is_last: bool = False) -> dict[str, Any]:
            content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
            return {**head, "choices": [self._choice(content, is_last=is_last)]}

        if self._is_chat:
            yield chunk({"role": "assistant", "content": ""})
        async for piece in self._generation:
            yield chunk({"content": piece})
        yield chunk({}, is_last=True)
        if with_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    def _choice(self, content: dict[str, Any], *, is_last: bool) -> dict[str, Any]:
        reason = "length" if self._generation.stop_reason in ("max_tokens", "context_full") else "stop"
        return {"index": 0, **content, "logprobs": None, "finish_reason": reason if is_last else None}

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
