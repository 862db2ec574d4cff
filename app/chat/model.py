"""What a model needs in order to chat: its template, and the format of its replies."""

import logging
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ..config import EngineSettings
from ..text.tokenizer import Tokenizer
from .formats.detect import detect_format
from .formats.format import ReplyFormat
from .template import ChatTemplate

log = logging.getLogger(__name__)

_loaded = WeakKeyDictionary[Tokenizer, "ChatModel | None"]()


@dataclass(frozen=True)
class ChatModel:
    template: ChatTemplate
    format: ReplyFormat


def chat_model(tokenizer: Tokenizer, settings: EngineSettings) -> ChatModel | None:
    """None if there is no template. Call it while the workers load; later calls are free."""
    if tokenizer not in _loaded:
        template = ChatTemplate.of(tokenizer, settings.chat_template)
        _loaded[tokenizer] = _study(template, tokenizer) if template else None
    return _loaded[tokenizer]


def _study(template: ChatTemplate, tokenizer: Tokenizer) -> ChatModel:
    found = detect_format(template.with_tools.source, template.with_tools.traits, tokenizer)
    calls = f"the {found.calls.name} syntax" if found.calls else "a syntax that cannot be read"
    thoughts = f", and thoughts end with {found.thought.end}" if found.thinks else ""
    log.info("Tool calls are written in %s%s.", calls, thoughts)
    return ChatModel(template, found)
