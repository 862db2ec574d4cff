"""Real checkpoints, through a real server and the openai client, against transformers."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.support.server import GPT2, SMOLLM, Server

STORY = (
    "The mill stood where the valley narrowed. Each spring the river rose, the wheel turned "
    "faster, and the miller's daughter counted the sacks as they came down the chute. "
)
PROMPTS = [STORY * 4 + "One morning", "def fibonacci(n):", STORY + "Nobody knew", "Größe: 三"]
NEW_TOKENS = 24


@pytest.fixture(scope="module", params=[SMOLLM, GPT2])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def roomy(name):
    threaded = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    with Server(name, "--dtype", "float32", env=threaded) as server:
        yield server


@pytest.fixture(scope="module")
def alone(roomy):
    return [ask(roomy, prompt, cache_salt=f"alone {prompt}")[0] for prompt in PROMPTS]


def ask(server, prompt, echo=False, **extra):
    reply = server.openai.completions.create(
        model=server.name,
        prompt=prompt,
        max_tokens=NEW_TOKENS,
        temperature=0,
        logprobs=3,
        echo=echo,
        extra_body={"return_token_ids": True, "ignore_eos": True, **extra},
    )
    return reply.choices[0].model_dump(), reply.usage.prompt_tokens_details.cached_tokens


def ask_all(server, **extra):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return [choice for choice, _ in pool.map(lambda p: ask(server, p, **extra), PROMPTS)]


def test_tokens_and_logprobs_match_transformers(name, roomy, alone):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt, choice in zip(PROMPTS, alone, strict=True):
        assert choice["prompt_token_ids"] == tokenizer(prompt).input_ids
        assert choice["text"] == tokenizer.decode(choice["token_ids"], skip_special_tokens=True)

        whole = torch.tensor([choice["prompt_token_ids"] + choice["token_ids"]])
        with torch.no_grad():  # one pass shows what transformers would have picked at each step
            logprobs = model(whole).logits[0, :-1].log_softmax(1)
        assert choice["token_ids"] == logprobs[-NEW_TOKENS:].argmax(1).tolist()
        echoed = ask(roomy, prompt, echo=True)[0]["logprobs"]
        chosen = logprobs.gather(1, whole[0, 1:, None])[:, 0]
        assert echoed["token_logprobs"][1:] == pytest.approx(chosen.tolist(), abs=1e-3)
        assert echoed["token_logprobs"][-NEW_TOKENS:] == choice["logprobs"]["token_logprobs"]
        for top, wanted in zip(echoed["top_logprobs"][1:], logprobs.topk(3).values, strict=True):
            assert sorted(top.values())[::-1][:3] == pytest.approx(wanted.tolist(), abs=1e-3)


def test_a_mixed_batch_changes_no_bit(roomy, alone):
    with ThreadPoolExecutor(1) as pool:
        noise = pool.submit(
            roomy.complete, prompt=STORY, n=14, max_tokens=12, top_p=0.9, frequency_penalty=1
        )
        assert ask_all(roomy, cache_salt="mixed") == alone
        assert len(noise.result()["choices"]) == 14


def test_a_prefix_hit_changes_no_bit(roomy, alone):
    choice, cached = ask(roomy, PROMPTS[0], cache_salt=f"alone {PROMPTS[0]}")
    assert cached == (len(choice["prompt_token_ids"]) - 1) // 16 * 16
    assert choice == alone[0]


@pytest.mark.parametrize("name", [SMOLLM], indirect=True)
def test_chunking_and_preemption_change_no_bit(name, alone):
    longest = len(alone[0]["prompt_token_ids"]) + NEW_TOKENS
    flags = "--max-num-batched-tokens", 13, "--kv-cache-tokens", longest, "--dtype", "float32"
    with Server(name, *flags, "--no-enable-prefix-caching") as cramped:
        assert ask(cramped, PROMPTS[0])[0] == alone[0]
        assert cramped.metric("num_preemptions_total") == 0
        crowd = cramped.complete(
            prompt=PROMPTS[::-1] + PROMPTS[1:] * 2,
            max_tokens=NEW_TOKENS,
            temperature=0,
            logprobs=3,
            ignore_eos=True,
            return_token_ids=True,
        )["choices"]
        assert cramped.metric("num_preemptions_total") > 0
    assert [choice | {"index": 0} for choice in crowd] == alone[::-1] + alone[1:] * 2
