"""OpenAI's route for embeddings."""

import asyncio
import base64
from typing import Any

import numpy as np

from inlay.runtime.server.requests import ApiError, EmbeddingRequest
from inlay.runtime.session import Session


async def embed(session: Session, model: str, asked: EmbeddingRequest) -> dict[str, Any]:
    """A text at a time, so that the work ends soon after its client leaves."""
    data = []
    tokens = 0
    for index, text in enumerate([asked.input] if isinstance(asked.input, str) else asked.input):
        answer = await asyncio.to_thread(session.predict, text)
        vector = answer["embedding"]
        if asked.dimensions not in (None, len(vector)):
            message = f'the embeddings of "{model}" have {len(vector)} dimensions; leave "dimensions" out.'
            raise ApiError(400, message, "unsupported_parameter", "dimensions")
        if asked.encoding_format == "base64":
            vector = base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
        data.append({"object": "embedding", "index": index, "embedding": vector, "truncated": answer["truncated"]})
        tokens += answer["tokens"]
    return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
