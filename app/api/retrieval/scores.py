"""The requests and the replies of /score and /rerank."""

import math
from abc import abstractmethod
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated

from pydantic import AliasChoices, Field

from ...errors import RequestError
from ...generation.pooled_texts import PooledText
from ...generation.pooling import Vectors, normalized, similarities
from ...generation.service import Service
from ..http.body import Json, Schema, expecting
from ..http.request_log import new_id
from ..openai.schemas import Count
from .schemas import PoolingRequest, Texts, list_reply

OneOrMore = Annotated[str | Texts, expecting("a string, or a list of at least one string")]


class PairsRequest(PoolingRequest):
    """A cross-encoder reads each pair as one text. Any other model's vectors are compared."""

    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0

    unsupported = (
        *PoolingRequest.unsupported,
        *("dimensions", "max_chunks_per_doc", "prompt_name", "rank_fields"),
    )

    @abstractmethod
    def sides(self) -> tuple[list[str], list[str]]:
        """The queries and the documents."""

    @property
    def count(self) -> int:
        return max(map(len, self.sides()))

    async def texts(self, service: Service) -> AsyncIterator[PooledText]:
        config, encoder = service.for_pooling(self.model)
        queries, documents = self.sides()
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"Give one query, or one for each of the {len(documents)} documents, "
                f"not {len(queries)}.",
                "queries",
            )
        prompts = config.pair_prompts
        first = self.text_options(service, "queries", prompts[0])
        first = replace(first, max_own_tokens=self.max_tokens_per_query or None)
        second = self.text_options(service, "documents", prompts[1])
        second = replace(second, max_own_tokens=self.max_tokens_per_doc or None)
        if config.is_cross_encoder:
            parts = [encoder.pairs(queries, documents, first, second)]
        else:
            parts = [encoder.texts(queries, first), encoder.texts(documents, second)]
        for part in parts:
            async for text in part:
                yield text

    def scores(self, service: Service, vectors: Vectors) -> list[float]:
        config, _ = service.for_pooling(self.model)
        usual = config.sigmoid if config.is_cross_encoder else config.normalize
        activates = usual if self.use_activation is None else self.use_activation
        if config.is_cross_encoder:
            logits: list[float] = vectors[:, 0].tolist()
            return list(map(_sigmoid, logits)) if activates else logits
        vectors = (normalized(vectors) if activates else vectors)[:, : config.dimensions]
        return similarities(config.similarity, vectors[: -self.count], vectors[-self.count :])


def _sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


class ScoreRequest(PairsRequest):
    queries: OneOrMore = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: OneOrMore = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )

    def sides(self) -> tuple[list[str], list[str]]:
        return _listed(self.queries), _listed(self.documents)

    def reply(self, service: Service, vectors: Vectors, tokens: int) -> Json:
        scores = enumerate(self.scores(service, vectors))
        data = [{"index": index, "object": "score", "score": score} for index, score in scores]
        return list_reply(service, "score", data, tokens)


class Document(Schema):
    text: str

    unsupported = ("image",)


class RerankRequest(PairsRequest):
    query: str
    documents: Annotated[
        str | Annotated[list[str | Document], Field(min_length=1)],
        expecting("a list of at least one string, or of objects with a text"),
    ]
    top_n: Count = 0  # 0 for all
    return_documents: bool = True

    def sides(self) -> tuple[list[str], list[str]]:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        return [self.query], [each if isinstance(each, str) else each.text for each in documents]

    def reply(self, service: Service, vectors: Vectors, tokens: int) -> Json:
        scores, (_, documents) = self.scores(service, vectors), self.sides()
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = (
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": documents[index]}} if self.return_documents else {})
            for index in best_first[: self.top_n or None]
        )
        return {
            "id": f"rerank-{new_id(12)}",
            "model": service.name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "results": results,
        }
