"""OpenAI's route for embeddings, with the fields by which other services choose a prompt."""

import base64
from collections.abc import Mapping
from typing import ClassVar, Literal

import numpy as np
from pydantic import PositiveInt, field_validator
from starlette.responses import Response
from starlette.types import Send

from inlay.runtime.server.endpoint import Endpoint, json_response
from inlay.runtime.server.errors import ApiError
from inlay.runtime.server.limits import MAX_TEXTS
from inlay.runtime.server.models import ServedModel
from inlay.runtime.server.texts import TextsRequest, predict
from inlay.tasklib.prediction.vectors import unit

# Services and models each have their own words for the two sides of a search.
_SIDES_OF_A_SEARCH = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


class EmbeddingRequest(TextsRequest):
    neutral: ClassVar = {"output_dtype": "float"}
    next_steps: ClassVar = {"output_dimension": 'send it as "dimensions"'}

    input: str | list[str]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    input_type: str | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _holds_texts(cls, given: object) -> object:
        if isinstance(given, list) and not 1 <= len(given) <= MAX_TEXTS:
            raise ValueError(f"a request takes from 1 to {MAX_TEXTS:,} texts")
        if isinstance(given, list) and isinstance(given[0], int | list):
            raise ValueError("send text, as this model's tokens are not those of OpenAI's")
        return given

    def chosen_prompt(self, prompts: Mapping[str, str]) -> str | None:
        if self.prompt_name is not None or self.input_type is None:
            return self.prompt_name
        wanted = self.input_type.lower()
        synonyms: tuple[str, ...] = (wanted,)
        for side in _SIDES_OF_A_SEARCH:
            if wanted in side:
                synonyms = side
        names = [name for name in prompts if name.lower() in synonyms]
        if not names:
            return self.input_type
        # Every embedder has a "query" and a "document", which are empty unless it says otherwise. So a prompt that has
        # text is preferred even to one of the very name that was asked for.
        candidates = [name for name in names if prompts[name]] or names
        for name in candidates:
            if name.lower() == wanted:
                return name
        return candidates[0]

    def texts(self) -> list[str]:
        if isinstance(self.input, str):
            return [self.input]
        return self.input


class Embeddings(Endpoint[EmbeddingRequest]):
    kind = EmbeddingRequest

    async def answer(self, model: ServedModel, asked: EmbeddingRequest, send: Send) -> Response:
        data = []
        tokens = 0
        prompt_name = asked.chosen_prompt(model.session.prompts)
        for index, text in enumerate(asked.texts()):
            answer = await predict(model, asked, text, "input", prompt_name)
            vector = _shortened(answer["embedding"], asked.dimensions)
            entry = {"object": "embedding", "index": index, "embedding": vector, "truncated": answer["truncated"]}
            if asked.encoding_format == "base64":
                entry["embedding"] = base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
            data.append(entry)
            tokens += answer["tokens"]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "model": model.name, "data": data, "usage": usage})


def _shortened(vector: list[float], dimensions: int | None) -> list[float]:
    """Its first numbers, at a length of 1 as OpenAI gives them, so that a dot product is still a cosine."""
    if dimensions is None or dimensions == len(vector):
        return vector
    if dimensions > len(vector):
        message = f"the model's embeddings have {len(vector)} dimensions; ask for no more."
        raise ApiError(400, message, param="dimensions")
    shortened: list[float] = unit(np.array(vector[:dimensions])).astype(np.float32).tolist()
    return shortened
