"""The route for reranking, in the shape of Cohere, Jina, vLLM and llama.cpp, and of Text Embeddings Inference."""

import uuid
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator
from starlette.responses import Response
from starlette.types import Send

from inlay.runtime.server.endpoint import Endpoint, json_response
from inlay.runtime.server.errors import unsupported
from inlay.runtime.server.limits import MAX_TEXTS
from inlay.runtime.server.models import ServedModel
from inlay.runtime.server.texts import TextsRequest, predict
from inlay.tasklib.prediction.head import sigmoid


def _as_an_object(document: object) -> object:
    """As at Cohere, an object is ranked by its text, and its other keys only come back with it."""
    if isinstance(document, str):
        return {"text": document}
    if not isinstance(document, dict) or not isinstance(document.get("text"), str) or document.get("image"):
        raise ValueError('a document is a text, or an object with a "text" and no "image"')
    return document


_Documents = Annotated[list[Annotated[dict[str, Any], BeforeValidator(_as_an_object)]], Field(max_length=MAX_TEXTS)]


class RerankRequest(TextsRequest):
    neutral: ClassVar = {"rank_fields": ["text"]}

    query: str
    documents: _Documents | None = None
    # vLLM takes 0 for all of them.
    top_n: NonNegativeInt | None = None
    top_k: NonNegativeInt | None = None
    return_documents: bool | None = None
    # These are Cohere's and vLLM's limits on tokens. The second has -1 for the model's own.
    max_tokens_per_doc: PositiveInt | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    # These are of Text Embeddings Inference, which also has a reply of its own.
    texts: _Documents | None = None
    return_text: bool | None = None
    raw_scores: bool | None = None

    @model_validator(mode="after")
    def _has_one_list(self) -> Self:
        if (self.documents is None) == (self.texts is None):
            raise ValueError('a request has either "documents" or "texts"')
        return self

    def allows_truncation(self) -> bool | None:
        allows = super().allows_truncation()
        if allows is None and self.truncate_prompt_tokens:
            return True
        return allows

    def check_length(self, tokens: int) -> None:
        """A limit is followed for as long as it would cut nothing that the model has read."""
        limits = {"max_tokens_per_doc": self.max_tokens_per_doc, "truncate_prompt_tokens": self.truncate_prompt_tokens}
        for field, limit in limits.items():
            if limit and 0 < limit < tokens:
                cause = f'a document and the query have {tokens:,} tokens, and are not cut to a "{field}" of {limit:,}'
                raise unsupported(field, f"{cause}; raise it, or leave it out.")


@dataclass(frozen=True)
class _Ranked:
    index: int
    document: dict[str, Any]
    logit: float
    tokens: int
    is_truncated: bool

    def score(self, asked: RerankRequest) -> float:
        """Clients hold scores to a threshold between 0 and 1, whether or not the model's own library gives such."""
        if asked.raw_scores:
            return self.logit
        return float(sigmoid(np.array(self.logit)))


class Rerankings(Endpoint[RerankRequest]):
    kind = RerankRequest

    async def answer(self, model: ServedModel, asked: RerankRequest, send: Send) -> Response:
        field = "documents" if asked.texts is None else "texts"
        ranking = []
        for index, document in enumerate(asked.documents or asked.texts or ()):
            answer = await predict(model, asked, (asked.query, document["text"]), field)
            asked.check_length(answer["tokens"])
            ranking.append(_Ranked(index, document, answer["logit"], answer["tokens"], answer["truncated"]))
        tokens = sum(ranked.tokens for ranked in ranking)
        ranking.sort(key=lambda ranked: -ranked.logit)
        best = ranking[: asked.top_n or asked.top_k or None]

        if asked.texts is not None:
            return json_response([_text_result(ranked, asked) for ranked in best])
        return json_response(
            {
                "id": f"rerank-{uuid.uuid4().hex}",
                "object": "list",
                "model": model.name,
                "results": [_document_result(ranked, asked) for ranked in best],
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
        )


def _document_result(ranked: _Ranked, asked: RerankRequest) -> dict[str, Any]:
    result: dict[str, Any] = {"index": ranked.index, "relevance_score": ranked.score(asked)}
    # The clients of Jina and of vLLM get the documents without asking.
    if asked.return_documents is not False:
        result["document"] = ranked.document
    return result | {"truncated": ranked.is_truncated}


def _text_result(ranked: _Ranked, asked: RerankRequest) -> dict[str, Any]:
    result: dict[str, Any] = {"index": ranked.index, "score": ranked.score(asked)}
    if asked.return_text or asked.return_documents:
        result["text"] = ranked.document["text"]
    return result | {"truncated": ranked.is_truncated}
