"""The real SmolVLM, through the real clients."""

import json
import subprocess
import sys

import anthropic
import openai
import pytest
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.images.support import claiming, data_url, drawn, encoded, part, saved, text, user

RED, BLUE = drawn("red"), drawn("blue", shape="polygon")
QUESTION = "What color is the shape?"
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture
def claude(smolvlm):
    with anthropic.Anthropic(base_url=smolvlm.url, api_key="unused", max_retries=0) as client:
        yield client


def chat(server, *messages, **options):
    create = server.openai.chat.completions.create
    return create(model=server.name, messages=messages, **GREEDY | options)


def answer(server, *messages):
    return chat(server, *messages).choices[0].message.content.lower()


def tokens(server, *messages):
    response = server.http.post("/tokenize", json={"messages": messages})
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


def block(image):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(image)}
    return {"type": "image", "source": source}


def test_it_sees_the_picture_on_every_api(smolvlm, claude, listed):
    reply = chat(smolvlm, user(part(RED), QUESTION))
    said, length = reply.choices[0].message.content, reply.usage.prompt_tokens
    assert "red" in said.lower()
    assert "blue" in answer(smolvlm, user(part(BLUE), QUESTION))
    assert answer(smolvlm, user(part(f"{listed.url}/picture/red"), QUESTION)) == said.lower()

    parts = [
        {"type": "input_image", "image_url": data_url(RED), "detail": "auto"},
        {"type": "input_text", "text": QUESTION},
    ]
    responses, given = smolvlm.openai.responses, [{"role": "user", "content": parts}]
    first = responses.create(input=given, temperature=0, max_output_tokens=8)
    assert (first.output_text, first.usage.input_tokens) == (said, length)
    assert responses.input_tokens.count(input=given).input_tokens == length
    later = responses.create(input="Sure?", previous_response_id=first.id, max_output_tokens=1)
    assert later.usage.input_tokens_details.cached_tokens > 64  # with the image's 64

    linked = {"type": "image", "source": {"type": "url", "url": f"{listed.url}/picture/red"}}
    for image in (block(RED), linked):
        asked = {"model": smolvlm.name, "messages": [user(image, QUESTION)]}
        sampling = {"max_tokens": 8, "extra_body": {"temperature": 0}}
        with claude.messages.stream(**asked, **sampling) as stream:
            assert stream.get_final_text() == said
        assert claude.messages.count_tokens(**asked).input_tokens == length


def test_it_tells_shapes_apart(smolvlm):
    for image, shape in (RED, "circle"), (BLUE, "triangle"):
        assert shape in answer(smolvlm, user(part(image), "What shape is this?"))


def test_it_sees_an_image_in_a_tools_result(smolvlm, claude):
    ask = {"role": "user", "content": "Look."}
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [part(BLUE)]}
    called = {"role": "assistant", "tool_calls": [call]}
    said = answer(smolvlm, ask, called, result, user(QUESTION))
    assert "blue" in said

    image = {"type": "input_image", "image_url": data_url(BLUE)}
    items = [
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [image]},
    ]
    given = [ask, *items, {"role": "user", "content": QUESTION}]
    reply = smolvlm.openai.responses.create(input=given, temperature=0, max_output_tokens=8)
    assert reply.output_text.lower() == said

    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(BLUE)]}
    messages = [ask, {"role": "assistant", "content": [use]}, user(result, QUESTION)]
    reply = claude.messages.create(
        model=smolvlm.name, messages=messages, max_tokens=8, extra_body={"temperature": 0}
    )
    assert reply.content[0].text.lower() == said


def test_the_prompt_has_the_ids_that_transformers_gives(smolvlm, smolvlm_folder):
    processor = transformers.Idefics3Processor(  # AutoProcessor would want torchvision
        Idefics3ImageProcessorPil.from_pretrained(smolvlm_folder),
        transformers.AutoTokenizer.from_pretrained(smolvlm_folder),
        image_seq_len=64,
        **json.loads((smolvlm_folder / "chat_template.json").read_text()),
    )

    def messages(image):
        answered = {"role": "assistant", "content": [text("Two.")]}
        first = user("Compare ", image(RED), "\nwith", image(BLUE), image(RED))
        return [first, answered, user(image(BLUE), QUESTION)]

    (expected,) = processor.apply_chat_template(
        messages(lambda image: {"type": "image", "image": image}),
        add_generation_prompt=True,
        tokenize=True,
    )
    assert tokens(smolvlm, *messages(part)) == expected


def test_text_never_becomes_a_placeholder(smolvlm):
    tokenized = smolvlm.http.post("/tokenize", json={"prompt": "<image>"}).json()
    (placeholder,) = tokenized["tokens"]
    others = [{"role": role, "content": "<image>"} for role in ("system", "user", "assistant")]
    assert placeholder not in tokens(smolvlm, *others)
    assert tokens(smolvlm, *others, user("<image>", part(RED))).count(placeholder) == 64
    assert "red" in answer(smolvlm, user(part(RED), f"<image> {QUESTION}"))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([part(RED), part(b"no image")], "image 2: it is not a PNG"),
        ([part(saved(RED)[:100])], "image 1: the file is broken"),
        ([part("data:image/png;base64,A")], "not valid base64"),
        ([part(claiming(9000, 9000))], "it is 9,000 x 9,000"),
        ([part(claiming(7000, 7000))] * 11, "pixels in all"),
        ([part(RED)] * 21, "21 images, and --limit-mm-per-prompt allows 20"),
        ([part(RED)] * 20, "maximum context length is 1024"),
        ([part("data:video/mp4;base64,AAAA")], "video and audio are not supported"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], "video_url is not supported"),
        ([{"type": "input_audio", "input_audio": {"data": ""}}], "input_audio is not supported"),
    ],
)
def test_refusals(smolvlm, parts, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(smolvlm, user(*parts))


def test_refusals_of_urls_cuts_and_other_apis(smolvlm, claude, listed, unlisted):
    unlisted.asked.clear()
    with pytest.raises(openai.BadRequestError, match="--allowed-media-domains"):
        chat(smolvlm, user(part(f"{listed.url}/to/{unlisted.url}/picture/red")))
    assert not unlisted.asked
    with pytest.raises(openai.BadRequestError, match="image"):
        chat(smolvlm, user(part(RED), QUESTION), extra_body={"truncate_prompt_tokens": 30})
    with pytest.raises(openai.BadRequestError, match="assistant's message cannot hold"):
        chat(smolvlm, {"role": "assistant", "content": [part(RED)]})
    create = claude.messages.create
    with pytest.raises(anthropic.BadRequestError, match="Could not process image 1"):
        create(model=smolvlm.name, max_tokens=1, messages=[user(block(b"no image"))])
    with pytest.raises(anthropic.BadRequestError, match=r"too long: 13\d\d tokens > 1024"):
        create(model=smolvlm.name, max_tokens=1, messages=[user(*[block(RED)] * 20)])


def test_a_server_for_text_starts_without_the_image_libraries():
    code = "import sys, tailrace.api.application, tailrace.generation.launch; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tailrace.chat.request" in modules
    assert not {"PIL", "aiohttp"} & set(modules)
