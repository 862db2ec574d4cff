"""The request of /v1/chat/completions."""

from typing import Annotated

from pydantic import Field

from ...chat.request import Chat, prepare_chat
from ...errors import RequestError
from ...generation.generation import Generation
from ...generation.options import Options
from ...generation.prompts import Prompt
from ...generation.service import Service
from ...protocol import MAX_TOP_LOGPROBS
from .chat_choices import ChatEnvelope, MessageRenderer
from .conversation import ConversationFields
from .envelope import Envelope
from .schemas import GenerationRequest


class ChatRequest(GenerationRequest, ConversationFields):
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    unsupported = (
        *GenerationRequest.unsupported,
        *ConversationFields.unsupported,
        *("audio", "echo", "include_reasoning", "suffix"),
        *("instructions", "system", "tool_prompt", "verbosity", "web_search_options"),
    )

    _chat: Chat  # from `prepare` on

    async def chat(self, service: Service) -> Chat:
        service.check_model(self.model)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        options = self.options(logprobs=self.top_logprobs if self.logprobs else None)
        conversation = self.conversation(self.constraint())
        return await prepare_chat(service, conversation, options, self.truncation(service, options))

    async def prepare(self, service: Service) -> tuple[list[Prompt], Options]:
        self._chat = chat = await self.chat(service)
        return [chat.prompt], chat.options

    def envelope(self, service: Service, generation: Generation) -> Envelope:
        render = self.renderer(service, self._chat)
        kind = "chat.completion.chunk" if self.stream else "chat.completion"
        return ChatEnvelope(generation, kind, service.name_of(self.model), render)

    def renderer(self, service: Service, chat: Chat) -> MessageRenderer:
        return MessageRenderer(
            chat,
            service.tokenizer.pieces,
            stream=self.stream,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
            token_ids=self.return_token_ids,
            tokens_as_ids=self.return_tokens_as_token_ids,
        )
