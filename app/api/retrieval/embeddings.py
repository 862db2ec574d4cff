"""The request and the reply of /v1/embeddings."""

from base64 import b64encode
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from ...errors import RequestError
from ...generation.pooled_texts import PooledText
from ...generation.pooling import Vectors, normalized
from ...generation.service import Service
from ..http.body import Json, expecting
from ..openai.schemas import TokenIds
from .schemas import PoolingRequest, Texts, list_reply


class EmbeddingRequest(PoolingRequest):
    input: Annotated[
        str | Texts | TokenIds | list[TokenIds],
        expecting("a string, a list of strings, a list of token ids, or a list of such lists"),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True

    unsupported = (*PoolingRequest.unsupported, "messages", "output_dimension", "output_dtype")

    @property
    def count(self) -> int:
        return len(self._inputs)

    def texts(self, service: Service) -> AsyncIterator[PooledText]:
        config, encoder = service.for_pooling(self.model)
        if config.is_cross_encoder:
            raise RequestError(
                f"{service.name} is a cross-encoder, which gives no embeddings; "
                "use /rerank or /score.",
                "model",
                "unsupported_model",
            )
        config.check_dimensions(self.dimensions, service.info.vector_size)
        options = self.text_options(service, "input", config.prompt(self.prompt_name))
        if isinstance(self._inputs[0], str):
            options = replace(options, add_special_tokens=self.add_special_tokens)
            return encoder.texts(self._inputs, options)
        if self.prompt_name is not None:
            raise RequestError("prompt_name needs texts, not token ids.", "prompt_name")
        return encoder.ids(self._inputs, options)

    def embeddings(self, service: Service, vectors: Vectors) -> Vectors:
        config, _ = service.for_pooling(self.model)
        normalizes = config.normalize if self.use_activation is None else self.use_activation
        if self.dimensions:
            vectors = vectors[:, : self.dimensions]
            return normalized(vectors) if normalizes else vectors
        # sentence-transformers leaves a vector that it has cut shorter than 1.
        return (normalized(vectors) if normalizes else vectors)[:, : config.dimensions]

    def reply(self, service: Service, vectors: Vectors, tokens: int) -> Json:
        packed = self.encoding_format == "base64"
        data = (
            {
                "object": "embedding",
                "index": index,
                "embedding": b64encode(row.tobytes()).decode() if packed else row.tolist(),
            }
            for index, row in enumerate(self.embeddings(service, vectors))
        )
        return list_reply(service, "embd", data, tokens)

    @property
    def _inputs(self) -> list[Any]:
        if isinstance(self.input, str) or not self.input or isinstance(self.input[0], int):
            return [self.input]
        return self.input
