"""What requests for vectors and for scores have in common."""

import time
from abc import abstractmethod
from collections.abc import AsyncIterator
from typing import Annotated, ClassVar

from pydantic import AliasChoices, Field

from ...generation.pooled_texts import PooledText, TextOptions
from ...generation.pooling import Vectors
from ...generation.service import Service
from ..http.body import Json, Schema
from ..http.request_log import new_id
from ..openai.schemas import KeptTokens, Salt, Side

Texts = Annotated[list[str], Field(min_length=1)]


class PoolingRequest(Schema):
    model: str | None = None
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: Side | None = None
    cache_salt: Salt = ""
    # A vector's normalization, or a score's sigmoid. By default, as the checkpoint has it.
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )

    unsupported: ClassVar[tuple[str, ...]] = (
        *("chat_template", "chat_template_kwargs", "input_type", "instruction"),
        *("mm_processor_kwargs", "raw_scores", "task", "truncate"),
    )

    @property
    @abstractmethod
    def count(self) -> int:
        """Of its results."""

    @abstractmethod
    def texts(self, service: Service) -> AsyncIterator[PooledText]:
        """Check the request against the model, and yield what the model is to read."""

    @abstractmethod
    def reply(self, service: Service, vectors: Vectors, tokens: int) -> Json:
        """From a row for each of `texts`. It may have iterators for lists."""

    def text_options(self, service: Service, param: str, prompt: str) -> TextOptions:
        kept = self.truncate_prompt_tokens
        kept = service.info.max_model_len if kept == -1 else kept
        side = self.truncation_side or service.tokenizer.truncation_side
        return TextOptions(param, prompt, kept, side)


def list_reply(service: Service, id_prefix: str, data: object, tokens: int) -> Json:
    return {
        "id": f"{id_prefix}-{new_id(12)}",
        "object": "list",
        "created": int(time.time()),
        "model": service.name,
        "data": data,
        "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
    }
