"""Adapters as clients see them."""

import shutil
from contextlib import ExitStack

import anthropic
import openai
import pytest

from tailrace import LLM
from tests.support import tiny
from tests.support.offline import reference_logprobs
from tests.support.server import Server, read_events, suspended

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
TEXT = "The mill's wheel turns. " * 3
GREEDY = {"temperature": 0, "max_tokens": 6}


def peft_tokens(model, prompt, count=6):
    tokens = []
    for _ in range(count):
        tokens.append(
            int(reference_logprobs(model, prompt, [*tokens, 0])[-1, : tiny.VOCAB].argmax())
        )
    return tokens


@pytest.fixture(scope="module")
def server(tiny_folder, adapters):
    modules = [f"a{number}={folder}" for number, folder in enumerate(adapters)]
    flags = "--served-model-name", "tiny", "--chat-template", TEMPLATE, "--max-loras", 3
    with Server(tiny_folder, *flags, "--enable-lora", "--lora-modules", *modules) as server:
        yield server


def test_the_models_are_listed(server):
    cards = [(card.id, card.parent) for card in server.openai.models.list()]
    assert cards == [("tiny", None), *((f"a{number}", "tiny") for number in range(4))]
    assert server.openai.models.retrieve("a2").id == "a2"
    with pytest.raises(openai.NotFoundError, match="a9"):
        server.openai.completions.create(model="a9", prompt=TEXT)
    refused = server.http.post(
        "/generate", json={"inputs": "a", "parameters": {"adapter_id": "a9"}}
    )
    assert refused.status_code == 422
    assert "a9" in refused.text


@pytest.mark.parametrize("name", ["tiny", "a1", "a2"])
def test_every_api_picks_by_name(server, tiny_model, adapters, name):
    model = tiny_model if name == "tiny" else list(adapters.values())[int(name[1])]
    prompt, client = list(TEXT.encode()), server.openai
    reply = server.complete(model=name, prompt=prompt, return_token_ids=True, **GREEDY)
    assert reply["choices"][0]["token_ids"] == peft_tokens(model, prompt)
    text, messages = reply["choices"][0]["text"], [{"role": "user", "content": TEXT}]

    chat = client.chat.completions.create(model=name, messages=messages, **GREEDY)
    response = client.responses.create(model=name, input=TEXT, temperature=0, max_output_tokens=6)
    with anthropic.Anthropic(base_url=server.url, api_key="unused") as other:
        extra = {"temperature": 0}
        message = other.messages.create(
            model=name, messages=messages, max_tokens=6, extra_body=extra
        )
    texts = chat.choices[0].message.content, response.output_text, message.content[0].text
    assert {each.strip() for each in texts} == {text.strip()}
    assert {reply["model"], chat.model, response.model, message.model} == {name}

    parameters = {"max_new_tokens": 6, "details": True, "adapter_id": name}
    details = server.http.post("/generate", json={"inputs": TEXT, "parameters": parameters}).json()
    ids = [token["id"] for token in details["details"]["tokens"]]
    assert ids == peft_tokens(model, [tiny.BOS, *prompt])


def streamed_logprobs(response):
    *events, _ = read_events(response)
    return [x for event in events for x in event["choices"][0]["logprobs"]["token_logprobs"]]


def test_streams_outlive_a_worker_with_the_same_bits(server):
    def begin(name):
        body = {"model": name, "prompt": TEXT, "seed": 1, "max_tokens": 60, "ignore_eos": True}
        body |= {"logprobs": 0, "stream": True}
        return streams.enter_context(server.http.stream("POST", "/v1/completions", json=body))

    names, (worker,) = ["a0", "a1", "a2", "a3", "tiny"], server.workers
    with ExitStack() as streams:
        alone = [streamed_logprobs(begin(name)) for name in names]
        with suspended(worker):
            together = list(map(begin, names))
            server.advance([worker], tokens=30)
            worker.kill()
        assert list(map(streamed_logprobs, together)) == alone
    assert server.metric("worker_restarts_total") == 1


def test_an_adapter_finds_its_base_in_python(tiny_model, tiny_folder, adapters, tmp_path):
    (first, own), (second, other), *_ = adapters.items()
    folder, prompt = shutil.copytree(first, tmp_path / "tuned"), list(TEXT.encode())
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tiny_folder))
    tiny.save_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)  # which the base lacks
    with LLM(folder, device="cpu", enable_lora=True, lora_modules={"other": second}) as llm:
        for name, model in (None, own), ("other", other), (str(tiny_folder), tiny_model):
            reply = llm.chat([{"role": "user", "content": TEXT}], model=name, **GREEDY)
            assert reply.token_ids == peft_tokens(model, prompt)
