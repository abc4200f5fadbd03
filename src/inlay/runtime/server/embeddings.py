"""OpenAI's route for embeddings, with the fields by which other services choose a prompt and allow a cut."""

import base64
import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, field_validator

from inlay.runtime.server.requests import ApiError
from inlay.runtime.server.threads import in_thread
from inlay.runtime.session import Session
from inlay.tasklib.modalities.text.encoder import TextTooLongError

MAX_EMBEDDINGS = 2048
# Services and models each have their own words for the two sides of a search.
_SIDES_OF_A_SEARCH = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


class EmbeddingRequest(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    input: str | list[str]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None
    truncation: Literal["auto", "disabled"] | bool | None = None
    truncate: Literal["END", "NONE"] | bool | None = None
    # Other services take these. To ignore one would be to give another vector than was asked for.
    instruction: None = None
    normalize: None = None
    output_dimension: None = None
    output_dtype: Literal["float"] | None = None
    task: None = None

    @field_validator("input", mode="before")
    @classmethod
    def _holds_texts(cls, given: object) -> object:
        if isinstance(given, list) and not 1 <= len(given) <= MAX_EMBEDDINGS:
            raise ValueError(f"a request takes from 1 to {MAX_EMBEDDINGS:,} texts")
        if isinstance(given, list) and isinstance(given[0], int | list):
            raise ValueError("send text, as this model's tokens are not those of OpenAI's")
        return given

    @field_validator("instruction", "normalize", "output_dimension", "task", mode="before")
    @classmethod
    def _is_left_out(cls, given: object) -> object:
        if given not in (None, ""):
            raise ValueError("it is not supported, so leave it out")
        return None

    def allows_truncation(self) -> bool | None:
        """None leaves it to the model: a text is then cut only where its library cuts it."""
        stated = [value for value in (self.truncation, self.truncate) if value is not None]
        if not stated:
            return None
        return all(value in (True, "auto", "END") for value in stated)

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


async def embed(session: Session, model: str, asked: EmbeddingRequest) -> dict[str, Any]:
    """Embed one text at a time, so that the work ends soon after its client leaves."""
    data = []
    tokens = 0
    prompt_name = asked.chosen_prompt(session.prompts)
    for index, text in enumerate(asked.texts()):
        answer = await in_thread(functools.partial(_predict, session, text, prompt_name, asked.allows_truncation()))
        vector = answer["embedding"]
        if asked.dimensions not in (None, len(vector)):
            message = f'the embeddings of "{model}" have {len(vector)} dimensions; leave "dimensions" out.'
            raise ApiError(400, message, "unsupported_parameter", "dimensions")
        if asked.encoding_format == "base64":
            vector = base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
        data.append({"object": "embedding", "index": index, "embedding": vector, "truncated": answer["truncated"]})
        tokens += answer["tokens"]
    return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


def _predict(session: Session, text: str, prompt_name: str | None, allows_truncation: bool | None) -> dict[str, Any]:
    next_step = 'Next: shorten it, or send "truncate": true.'
    truncation: Literal["auto"] | None = None
    if allows_truncation:
        truncation = "auto"
    try:
        answer = session.predict(text, prompt_name=prompt_name, truncation=truncation)
    except TextTooLongError as error:
        message = f"{error.cause} {next_step} A bundle that is built with a longer --context-length reads more."
        raise ApiError(400, message, "context_length_exceeded", "input") from None
    if answer["truncated"] and allows_truncation is False:
        message = f"a text has more than the {answer['tokens']:,} tokens that the model reads. {next_step}"
        raise ApiError(400, message, "context_length_exceeded", "input")
    return answer
