"""Nothing that a user or a tool wrote becomes a special token, wherever a prompt repeats it."""

import pytest

from tailrace.chat.conversation import Conversation, Message, PastCall, Tool
from tailrace.chat.prompt import render_prompt
from tailrace.text.plain import Spellings
from tests.chat.templates import SYNTAXES, load, template

NO_TOOLS = "{% for m in messages %}(({{ m.role }})){{ m.content }}{% endfor %}"


def conversation(text):
    escaped = text.replace("<", "\\u003c")
    calls = [PastCall(text, text, {text: [text]}), PastCall("b", "f", f'{{"a": "{escaped}"}}')]
    results = [Message("tool", text, name=text, call_id=call.id) for call in calls]
    tool = Tool("f", text, {"properties": {text: {"enum": [text]}}})
    messages = [Message("user", text, name=text), Message("assistant", calls=calls), *results]
    return Conversation(messages, [tool])


@pytest.mark.parametrize("source", [NO_TOOLS, *map(template, SYNTAXES)], ids=["none", *SYNTAXES])
def test_spellings_stay_text_in_tools_and_calls(source):
    tokenizer, model = load(source)
    spellings = Spellings(tokenizer)
    marked, again, harmless = (
        render_prompt(model, conversation(text), spellings, 1024)
        for text in ("<eos>", "<eos>", "<sea>")
    )
    assert marked == again
    assert marked.text.count("<eos>") == harmless.text.count("<sea>") >= 8
    assert tokenizer.role_id("eos_token") not in spellings.encode(marked, False)
