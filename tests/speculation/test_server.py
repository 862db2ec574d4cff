"""Real servers answer alike with and without --speculate."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.speculation.heads import TAPS, Eagle
from tests.support import tiny
from tests.support.server import Server, read_events, run_cli, suspended

FEW = dict.fromkeys(b"abc", 12)
COMMON = {"prompt": "abcabbacabcc" * 3, "max_tokens": 80, "seed": 1, "logprobs": 2}
COMMON |= {"ignore_eos": True, "return_token_ids": True, "logit_bias": FEW}
STOPS = [
    {"stop": stop, "seed": seed, "n": 2, "min_tokens": 20}
    for seed, stop in enumerate(["abca", "ccc", "bab"])
]
GRAMMARS = [
    {"structured_outputs": {"regex": "(ab[ac]-[0-9] ){9}"}, "ignore_eos": False},
    {"structured_outputs": {"regex": "(abc|acb)+"}, "ignore_eos": False, "min_tokens": 30},
    {"structured_outputs": {"regex": "(a[bc]c)+"}, "top_k": 2, "temperature": 0.7},
]


@pytest.fixture(scope="module")
def plain(pair):
    with Server(pair[0]) as server:
        yield server


@pytest.fixture(scope="module", params=["ngram", "model", "head"])
def drafting(request, pair, tmp_path_factory):
    """The head is given as MODEL, and names the model that it drafts for."""
    config = {TAPS: [1, 3, 5], "speculators_config": {"verifier": {"name_or_path": str(pair[0])}}}
    head = Eagle(tiny.tiny_llama(), (1, 3, 5), nested=True)
    arguments = {
        "ngram": [pair[0], "--speculate", "ngram"],
        "model": [pair[0], "--speculate", pair[1]],
        "head": [head.save(tmp_path_factory.mktemp("head"), **config)],
    }
    with Server(*arguments[request.param]) as server:
        yield server


def answers(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: server.complete(**COMMON | body)["choices"], bodies))


@contextmanager
def mixed_verdicts(server):
    def counts():
        kinds = "draft", "accepted"
        return [server.metric(f"spec_decode_num_{kind}_tokens_total") for kind in kinds]

    def are_mixed():
        drafted, accepted = (now - then for now, then in zip(counts(), before, strict=True))
        return 0 < accepted < drafted

    before = counts()
    yield are_mixed
    assert are_mixed()


def compare_until_mixed(server, compare):
    """A random head is right only by chance, and how often it drafts on who shares its steps."""
    with mixed_verdicts(server) as are_mixed:
        for round_ in range(50):
            compare(round_)
            if are_mixed():
                break


def test_stop_strings_and_several_choices(plain, drafting):
    def compare(round_):
        bodies = [body | {"seed": body["seed"] + len(STOPS) * round_} for body in STOPS]
        got = [answers(drafting, [body]) for body in bodies]
        assert got == [answers(plain, [body]) for body in bodies]
        reasons.update(choice["finish_reason"] for (choices,) in got for choice in choices)

    reasons = set()
    compare_until_mixed(drafting, compare)
    assert "stop" in reasons


def test_grammars(plain, drafting):
    def compare(round_):
        bodies = [body | {"seed": 1 + round_} for body in GRAMMARS]
        assert answers(drafting, bodies) == answers(plain, bodies)

    compare_until_mixed(drafting, compare)


def test_a_stream_outlives_its_worker(plain, drafting):
    body, (worker,) = COMMON | {"max_tokens": 900, "logprobs": None}, drafting.workers
    request = drafting.http.stream("POST", "/v1/completions", json=body | {"stream": True})
    with mixed_verdicts(drafting), suspended(worker), request as response:
        drafting.advance([worker], tokens=30)
        worker.kill()
        *events, _ = read_events(response)
    tokens = [token for event in events for token in event["choices"][0]["token_ids"]]
    assert tokens == plain.choice(**body)["token_ids"]
    assert drafting.metric("worker_restarts_total") == 1


def test_a_different_tokenizer_is_refused(pair, tmp_path):
    tiny.save(tiny.tiny_llama(), tmp_path)
    tiny.save_tokenizer(tmp_path, ["<extra>"])
    done = run_cli("generate", pair[0], "a", "--speculate", tmp_path)
    assert done.returncode
    assert "The draft model's tokenizer differs" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_head_is_told_from_a_model(pair, tmp_path):
    head = Eagle(tiny.tiny_llama(), (1, 3, 5)).save(tmp_path, target_hidden_size=64)
    for arguments, message in [
        ([head, "a"], "is a draft head; serve the model that it was trained for"),
        ([pair[0], "a", "--speculate", head], f"head in {head} is unusable: it was trained for"),
    ]:
        assert message in run_cli("generate", *arguments).stderr
