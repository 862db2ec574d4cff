"""The shapes and rules of /v1/completions."""

import math
from types import SimpleNamespace

import pytest

from tailrace.api.openai.completions import CompletionRequest
from tests.support import tiny
from tests.support.server import Server

GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
LOGPROB_KEYS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


def only(token):
    return {"logit_bias": {str(token): 100}}


def test_every_form_of_prompt_gives_the_same_choices(tiny_server):
    def texts(prompt):
        return [c["text"] for c in tiny_server.complete(prompt=prompt, **GREEDY)["choices"]]

    ids = [[tiny.BOS, *b"one"], [tiny.BOS, *b"two"]]
    assert texts(["one", "two"]) == texts(ids) == texts("one") + texts(ids[1])


@pytest.mark.parametrize(
    ("body", "ids"),
    [
        ({"prompt": "hi"}, [tiny.BOS, *b"hi"]),
        ({"prompt": "<s>hi"}, [tiny.BOS, *b"hi"]),
        ({"prompt": "hi", "add_special_tokens": False}, [*b"hi"]),
        ({"prompt": [*b"hi"]}, [*b"hi"]),
        ({"prompt": ""}, [tiny.BOS]),
        ({"prompt": "abcdef", "truncate_prompt_tokens": 2}, [*b"ef"]),
        ({"prompt": "a" * 10**6 + "bc", "truncate_prompt_tokens": 3}, [*b"abc"]),
    ],
    ids=range(7),
)
def test_prompt_ids(tiny_server, body, ids):
    assert tiny_server.choice(**body, **GREEDY)["prompt_token_ids"] == ids


@pytest.mark.parametrize(
    ("fields", "written"), [({}, 16), ({"max_tokens": 3}, 3), ({"min_tokens": 20}, 20)], ids=str
)
def test_truncation_to_fit_leaves_room_for_the_output(tiny_server, fields, written):
    body = {"prompt": "a" * 2000, "truncate_prompt_tokens": -1, "ignore_eos": True}
    usage = tiny_server.complete(**body, **fields)["usage"]
    assert (usage["completion_tokens"], usage["total_tokens"]) == (written, 1024)


def test_an_encoder_keeps_its_whole_context_whatever_the_output():
    body = CompletionRequest(prompt="x", max_tokens=400, truncate_prompt_tokens=-1)
    service = SimpleNamespace(info=SimpleNamespace(decoder_start=0, max_model_len=512))
    assert body.truncation(service, body.options(logprobs=None)).tokens == 512


def test_choices_are_numbered_by_prompt_then_sample(tiny_server):
    shared = {"n": 3, "seed": 5, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    reply = tiny_server.complete(prompt=["one", "three"], **shared)
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    second = tiny_server.complete(prompt="three", **shared)["choices"]
    assert [c["token_ids"] for c in reply["choices"][3:]] == [c["token_ids"] for c in second]
    assert len({tuple(c["token_ids"]) for c in second}) == 3
    usage = reply["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (
        10,
        48,
        58,
    )


def test_best_of_keeps_the_likeliest(tiny_server):
    shared = {"prompt": "x", "seed": 1, "max_tokens": 6, "ignore_eos": True}
    rivals = tiny_server.complete(n=6, logprobs=0, **shared)["choices"]
    rivals.sort(key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    best = tiny_server.complete(n=2, best_of=6, **shared)["choices"]
    assert [(c["index"], c["text"], c["logprobs"]) for c in best] == [
        (index, rivals[index]["text"], None) for index in range(2)
    ]


def test_requests_without_a_seed_differ(tiny_server):
    body = {"prompt": "x", "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
    assert tiny_server.choice(**body)["token_ids"] != tiny_server.choice(**body)["token_ids"]


def test_null_is_the_default_and_unknown_fields_are_ignored(tiny_server):
    nulls = dict.fromkeys(["model", "n", "stop", "max_tokens", "stream", "logit_bias", "tools"])
    choice = tiny_server.choice(prompt="x", colour="red", **nulls, **GREEDY)
    assert len(choice["token_ids"]) == 16


@pytest.mark.parametrize(
    "field", [{"temperature": 1e-30}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_extremes_are_greedy(tiny_server, field):
    sampled = tiny_server.choice(prompt="x", **GREEDY | {"temperature": 1} | field)
    assert sampled == tiny_server.choice(prompt="x", **GREEDY)


def test_what_ends_a_text(tiny_server):
    def ending(**body):
        choice = tiny_server.choice(prompt="x", max_tokens=5, return_token_ids=True, **body)
        return len(choice["token_ids"]), choice["finish_reason"], choice["text"]

    assert ending(**only(tiny.EOS)) == (1, "stop", "")
    assert ending(**only(tiny.EOS), min_tokens=3)[:2] == (4, "stop")
    assert ending(**only(tiny.EOS), ignore_eos=True) == (5, "length", "")
    assert ending(**only(tiny.BOS), skip_special_tokens=False) == (5, "length", "<s>" * 5)
    assert ending(**only(97), stop_token_ids=[97]) == (1, "stop", "")
    assert ending(**only(97), stop="aaa") == (3, "stop", "")
    assert ending(**only(97), stop="aa", min_tokens=3) == (4, "stop", "aa")
    assert ending(**only(97), stop="aaa", include_stop_str_in_output=True) == (3, "stop", "aaa")
    assert ending(**only(97), stop=["aaaaab"]) == (5, "length", "aaaaa")
    assert ending(**only(97), max_completion_tokens=2) == (2, "length", "aa")


def test_spare_embedding_rows_are_never_sampled(tiny_server):
    reply = tiny_server.complete(prompt="x", n=32, max_tokens=32, **GREEDY | {"temperature": 2})
    assert max(max(choice["token_ids"]) for choice in reply["choices"]) < tiny.VOCAB


def test_a_request_may_fill_the_context(tiny_server):
    assert len(tiny_server.choice(prompt=[1] * 1020, **GREEDY)["token_ids"]) == 4
    scored = tiny_server.choice(prompt=[1] * 1024, max_tokens=0, echo=True, logprobs=0)
    assert len(scored["logprobs"]["tokens"]) == 1024


@pytest.mark.parametrize("seed", range(6))
def test_a_stream_adds_up_to_the_whole_reply(tiny_server, seed):
    body = {
        "prompt": ["héllo", "✓"],
        "n": 2,
        "seed": seed,
        "max_tokens": 60,
        "stop": ["A", "\ufffd\ufffd\ufffd\ufffd"],
        "logprobs": 2,
        "echo": seed % 2 == 1,
        "cache_salt": str(seed),
    }
    *chunks, usage, done = tiny_server.stream(**body, stream_options={"include_usage": True})
    whole = tiny_server.complete(**body)
    assert (done, usage["choices"], usage["usage"]) == ("[DONE]", [], whole["usage"])
    assert len(whole["choices"]) == 4
    for choice in whole["choices"]:
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert all(part["logprobs"]["tokens"] for part in parts)
        reasons = [part["finish_reason"] for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [choice["finish_reason"]]
        for key in LOGPROB_KEYS:
            assert [x for part in parts for x in part["logprobs"][key]] == choice["logprobs"][key]


def test_continuous_usage_counts_up(tiny_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _, _ = tiny_server.stream(prompt="x", stream_options=options, **GREEDY)
    seen = 0
    for chunk in chunks:
        seen += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == seen
    assert seen == 16


@pytest.mark.parametrize("max_tokens", [0, 30])
def test_unicodes_other_line_breaks_do_not_cut_an_event(tiny_server, max_tokens):
    prompt = "a\x85b\\\u2028c\u2029"
    first, *_ = tiny_server.stream(prompt=prompt, echo=True, max_tokens=max_tokens, seed=0)
    assert first["choices"][0]["text"].startswith(prompt)


def test_the_openai_client_streams_real_text(smollm):
    body = {"model": smollm.name, "prompt": "The capital of France is", "temperature": 0}
    chunks = list(smollm.openai.completions.create(**body, stop=". P", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " Paris"
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_echo_scores_the_prompt_with_no_output(tiny_server):
    reply = tiny_server.complete(prompt="aé", max_tokens=0, echo=True, logprobs=20)
    choice = reply["choices"][0]
    logprobs = choice["logprobs"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == ("aé", 0)
    assert logprobs["tokens"] == ["<s>", "a", "bytes:\\xc3", "bytes:\\xa9"]
    assert logprobs["text_offset"] == [0, 0, 1, 1]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for token, value, top, _ in zip(*(logprobs[key][1:] for key in LOGPROB_KEYS), strict=True):
        assert top[token] == value
        assert len(top) in (20, 21)
        assert all(map(math.isfinite, top.values()))


def test_echo_gives_the_prompt_as_it_was_written(tiny_server):
    choice = tiny_server.choice(prompt="é<s>b", max_tokens=1, echo=True, logprobs=0, **only(97))
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("é<s>ba", [0, 0, 0, 1, 4, 5])


def test_logprobs_ignore_temperature_bias_and_penalties(tiny_server):
    changed = {"temperature": 0.3, "repetition_penalty": 2, "presence_penalty": 1, **only(97)}
    generated = tiny_server.choice(prompt="x", max_tokens=3, logprobs=2, **changed)["logprobs"]
    scored = tiny_server.choice(prompt="xaaa", max_tokens=0, echo=True, logprobs=2)["logprobs"]
    assert generated["top_logprobs"] == scored["top_logprobs"][2:]


def test_prefixes_are_shared_only_under_one_salt(tiny_server):
    def cached(**body):
        usage = tiny_server.complete(prompt=[7] * 50, max_tokens=1, **body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt=salt) for salt in "aaba"] == [0, 48, 0, 48]
    assert cached(cache_salt="a", echo=True, logprobs=0) == 0


def test_defaults_and_every_eos_come_from_the_checkpoint(tiny_model, tiny_server, tmp_path):
    tiny.save(tiny_model, tmp_path)
    tiny.save_tokenizer(tmp_path, ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"])
    defaults = {"temperature": 0.5, "top_k": 4, "repetition_penalty": 1.3}
    tiny.edit_json(tmp_path / "generation_config.json", eos_token_id=[1, 2], **defaults)
    no_markers = {str(token): -100 for token in range(tiny.VOCAB, tiny.VOCAB + 3)}
    with Server(tmp_path) as server:
        body = {"prompt": "x", "seed": 0, "ignore_eos": True}
        wanted = tiny_server.choice(**body, **defaults)
        assert server.choice(**body, logit_bias=no_markers) == wanted
        for eos in (1, 2, tiny.EOS):
            assert server.choice(prompt="x", **only(eos))["finish_reason"] == "stop"
        infill = server.choice(prompt="a", suffix="b", **GREEDY)["prompt_token_ids"]
        assert infill == [tiny.BOS, 258, *b"a", 260, *b"b", 259]
