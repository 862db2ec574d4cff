"""Images reach their places in the prompt, whatever the template takes."""

import json

import pytest

from tailrace.chat.content import Image
from tailrace.chat.conversation import Conversation, Message, PastCall
from tailrace.chat.model import chat_model
from tailrace.chat.prompt import render_prompt
from tailrace.config import EngineSettings
from tailrace.errors import RequestError
from tailrace.text.plain import Spellings
from tailrace.text.tokenizer import Tokenizer
from tests.chat.templates import load

PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '[@]' }}{% endfor %}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
ONE, TWO, THREE = (Image("", placeholders=digit * 2) for digit in "123")
MESSAGES = [
    Message.of("user", ["a", ONE, "b", "c"]),
    Message("assistant", calls=[PastCall("x", "f", {}), PastCall("y", "f", {})]),
    Message.of("tool", [THREE], "y"),
    Message.of("tool", ["d", TWO], "x"),
]


def rendered(takes_parts, calls=CALLS):
    content = f"{{% if m.content is not string and {takes_parts} %}}{PARTS}"
    content += "{% else %}{{ m.content + '' }}{% endif %}"
    body = f"{{{{ '>' if m.role == 'tool' }}}}{content}{calls};"
    tokenizer, model = load(f"{{% for m in messages %}}{body}{{% endfor %}}")
    return render_prompt(model, Conversation(MESSAGES), Spellings(tokenizer), 1024, "@")


@pytest.mark.parametrize(
    ("takes_parts", "around"), [("true", "[{}]"), ("m.role == 'user'", "[{}]"), ("false", "{}")]
)
def test_a_template_may_take_parts_from_all_roles_or_few(takes_parts, around):
    prompt = rendered(takes_parts)
    one, two, three = map(around.format, ("11", "22", "33"))
    assert prompt.text.startswith(f"a{one}b\nc;")
    assert prompt.text.endswith(f";>{three};>d{two};")
    assert prompt.images == [ONE, THREE, TWO]


def test_images_follow_their_results_when_those_are_sorted():
    prompt = rendered("true", CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))
    assert prompt.text.index("22") < prompt.text.index("33")
    assert prompt.images == [ONE, TWO, THREE]


def test_an_image_that_the_template_drops_is_refused():
    tokenizer, model = load("{{ messages[-1].content }}")
    messages = [MESSAGES[0], Message("assistant", "a"), Message("user", "b")]
    with pytest.raises(RequestError, match="wrote @ 0 times for 1 images"):
        render_prompt(model, Conversation(messages), Spellings(tokenizer), 1024, "@")


def test_images_take_the_processors_template_over_the_tokenizers(tmp_path):
    sources = {
        "tokenizer_config.json": "text:{{ messages[0].content }}",
        "chat_template.json": f"images:{{% for m in messages %}}{PARTS}{{% endfor %}}",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(json.dumps({"chat_template": source}))
    tokenizer = Tokenizer(load("{{ 1 }}")[0].backend, {}, folder=tmp_path)
    model = chat_model(tokenizer, EngineSettings())
    for parts, expected in (["a"], "text:a"), (["a", ONE], "images:a[11]"):
        conversation = Conversation([Message.of("user", parts)])
        assert render_prompt(model, conversation, Spellings(tokenizer), 99, "@").text == expected
