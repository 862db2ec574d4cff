"""The request of /v1/chat/completions."""

from typing import Annotated, Literal

from pydantic import Field

from ...chat.reply import ReplyParser
from ...errors import RequestError, excerpt
from ...generation.generation import Generation
from ...generation.options import Options
from ...generation.prompts import Prompt
from ...generation.service import Service
from ...protocol import MAX_TOP_LOGPROBS
from ...text import constraints
from ...text.constraints import Constraint
from ...text.markers import CALL_MARKERS, THINK_END, THINK_START, THOUGHT_MARKERS
from ..http.body import Schema, expecting
from .chat_choices import MessageRenderer
from .conversation import Conversation, Function
from .envelope import Envelope
from .schemas import GenerationRequest

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class FunctionName(Schema):
    name: str


class NamedTool(Schema):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatRequest(GenerationRequest, Conversation):
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool,
        expecting('"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'),
    ] = "auto"
    parallel_tool_calls: bool = True

    unsupported = (
        *GenerationRequest.unsupported,
        *Conversation.unsupported,
        *("audio", "echo", "include_reasoning", "reasoning_effort", "suffix"),
        *("thinking_token_budget", "tool_prompt", "verbosity", "web_search_options"),
    )

    async def prepare(self, service: Service) -> tuple[list[Prompt], Options]:
        service.check_model(self.model)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        options = self.options(
            logprobs=self.top_logprobs if self.logprobs else None,
            markers=THOUGHT_MARKERS + (CALL_MARKERS if self._callable else ()),
        )
        service.check_options(options, 1)
        constraint = self.constraint()
        prompt = await service.prompts.encode(
            await self.render(service),
            add_special_tokens=self.add_special_tokens,
            truncate=self.truncation(service, options),
            param="messages",
        )
        ending = _ending(service, prompt)
        thinks = service.template and service.template.thinks and not self.continue_final_message
        if constraint and (ending == THINK_START or (thinks and ending != THINK_END)):
            constraint = constraint.after_thought(begun=ending == THINK_START)
        return [prompt], await service.constrain(options, constraint)

    def envelope(self, service: Service, generation: Generation) -> Envelope:
        thinking = _ending(service, generation.choices[0].prompt) == THINK_START
        tools = self._callable
        forced = self.tool_choice.function.name if isinstance(self.tool_choice, NamedTool) else None
        render = MessageRenderer(
            service.tokenizer,
            lambda: ReplyParser(tools, thinking, forced),
            stream=self.stream,
            logprobs=self.logprobs,
            token_ids=self.return_token_ids,
            parallel_calls=self.parallel_tool_calls,
        )
        kind = "chat.completion.chunk" if self.stream else "chat.completion"
        return Envelope(generation, "chatcmpl", kind, service.name, render)

    def constraint(self) -> Constraint | None:
        answer, tools, choice = super().constraint(), self._callable, self.tool_choice

        def write_calls() -> str:
            arguments = {name: _arguments(function) for name, function in tools.items()}
            return constraints.tool_calls(arguments, self.parallel_tool_calls)

        if isinstance(choice, NamedTool):
            if (name := choice.function.name) not in tools:
                raise RequestError(f"tools has no function {excerpt(name)}.", "tool_choice")
            return Constraint(lambda: _arguments(tools[name]), "tools")
        if choice == "required":
            if not tools:
                raise RequestError("tool_choice is required, but there are no tools.", "tools")
            return Constraint(write_calls, "tools")
        return answer.or_else(write_calls) if answer and tools else answer

    @property
    def _callable(self) -> dict[str, Function]:
        offered = [] if self.tool_choice == "none" else self.tools
        return {tool.function.name: tool.function for tool in offered}


def _arguments(function: Function) -> str:
    schema = (function.parameters or _NO_ARGUMENTS) | {"type": "object"}
    return constraints.json_value(schema, lenient=not function.strict)


def _ending(service: Service, prompt: Prompt) -> str | None:
    """The thought marker that the template ended on, if any."""
    tail = service.tokenizer.decode(prompt.token_ids[-16:]).rstrip()
    return next((marker for marker in THOUGHT_MARKERS if tail.endswith(marker)), None)
