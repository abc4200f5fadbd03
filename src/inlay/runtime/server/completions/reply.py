"""A completion, whole and streamed."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from inlay.runtime.server.completions.request import ChatRequest, CompletionRequest
from inlay.runtime.server.generating import was_cut_short
from inlay.runtime.server.streams import until_done
from inlay.tasklib.chat.answers import Generation


class CompletionReply:
    def __init__(self, asked: CompletionRequest, generation: Generation, model: str) -> None:
        self._generation = generation
        self._is_chat = isinstance(asked, ChatRequest)
        self._with_logprobs = bool(asked.options()["logprobs"])
        self._with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
        self._logprobs_given = 0
        prefix = "chatcmpl" if self._is_chat else "cmpl"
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

    def events(self) -> AsyncIterator[bytes]:
        return until_done(self._chunks())

    async def _chunks(self) -> AsyncIterator[dict[str, Any]]:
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
        if self._with_usage:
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
        if was_cut_short(self._generation):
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
