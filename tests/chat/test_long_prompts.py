"""A long text is counted in chunks before it is tokenized whole."""

import asyncio

import pytest

from tailrace.errors import RequestError
from tailrace.generation.prompts import PromptEncoder
from tests.chat.templates import load


def test_a_prompt_of_long_tokens_may_fill_the_context():
    token = f"<{'a' * 998}>"
    tokenizer, _ = load("{{ 1 }}" + token)
    encoder = PromptEncoder(tokenizer, tokenizer.size, 500, None)
    assert len(asyncio.run(encoder.encode(token * 500)).token_ids) == 500
    with pytest.raises(RequestError, match="context length"):
        asyncio.run(encoder.encode(token * 501))
