"""Measures speculative decoding on one stream, against a server without it.

    python scripts/bench_speculation.py text
    python scripts/bench_speculation.py steps MODEL DRAFT_MODEL
    python scripts/bench_speculation.py head MODEL HEAD

`text` gives acceptance and speed-up on real weights and real text. `steps` gives the cost of a
step that verifies drafts, and the loss when drafts are never accepted; it is meant for random
checkpoints, and needs no network. `head` does the same for `mtp` or an EAGLE-3 head, with three
drafts in every step, on three servers at once. Further flags go to `tailrace serve`.
"""

import argparse
import json
import random
import re
import statistics
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from serving import TAILRACE, Server, running

Body = dict[str, Any]

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"

NOTICE = """The harbour library will close for repairs on Monday and open again three weeks \
later. During that time, members can return books to the box beside the ferry office, and no \
fines will be charged. The reading group will meet in the school hall instead. Anyone who has \
reserved a book can collect it from the mobile library, which stops at the market square on \
Monday afternoons."""
CODE = """def total_price(items, tax_rate):
    total = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("quantity must not be negative")
        total += item.price * item.quantity
    if total > 100:
        total -= 5
    return round(total * (1 + tax_rate), 2)"""
EDITS = [
    f"{NOTICE}\n\nRepeat the text above word for word, but change Monday to Friday.",
    f"```python\n{CODE}\n```\n\nRewrite this function with the variable total renamed to amount.",
]
OPENINGS = [
    "The mill stood at the bend of the river for two hundred years. When the last miller retired, "
    "the town council met to decide what should be done with it, and",
    "Researchers at the university said on Tuesday that the new battery kept most of its charge "
    "after a winter outdoors. The study, which",
]


@dataclass(frozen=True)
class Run:
    """Totals over some requests. Each one's first token, and the wait for it, are left out."""

    tokens: list[list[int]]
    seconds: float
    drafted: float
    accepted: float

    @property
    def decoded(self) -> int:
        return sum(len(tokens) - 1 for tokens in self.tokens)

    @property
    def steps(self) -> float:
        return self.decoded - self.accepted


def always_drafting(depth: int) -> list[str]:
    """`tailrace serve`, with a scheduler that neither backs off nor goes deeper."""
    code = (
        "from tailrace.main import main; from tailrace.scheduler.drafting import DraftPolicy; "
        f"DraftPolicy._best_depth = lambda *_: {depth}; main()"
    )
    return [sys.executable, "-c", code, "serve"]


def counters(server: Server) -> list[float]:
    with urllib.request.urlopen(f"{server.url}/metrics") as response:
        text = response.read().decode()
    names = (
        "inter_token_latency_seconds_sum",
        "spec_decode_num_draft_tokens_total",
        "spec_decode_num_accepted_tokens_total",
    )
    return [float(re.findall(rf"^tailrace:{name}{{.*}} (\S+)", text, re.M)[0]) for name in names]


def post(server: Server, path: str, body: Body) -> Any:
    data = json.dumps({"seed": 0, "return_token_ids": True} | body).encode()
    request = urllib.request.Request(server.url + path, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def run(server: Server, bodies: list[Body]) -> Run:
    before, tokens = counters(server), []
    for body in bodies:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        tokens.append(post(server, path, body)["choices"][0]["token_ids"])
    return Run(tokens, *(now - then for now, then in zip(counters(server), before, strict=True)))


def agreement(draft_model: Server, bodies: list[Body], outputs: list[list[int]]) -> str:
    """How often a first draft would be accepted, had the server never backed off."""
    agreed = []
    for body, output in zip(bodies, outputs, strict=True):
        prompt = post(draft_model, "/tokenize", {"prompt": body["prompt"]})["tokens"]
        prefixes = [prompt + output[:length] for length in range(len(output))]
        reply = post(draft_model, "/v1/completions", body | {"prompt": prefixes, "max_tokens": 1})
        agreed += [c["token_ids"] == [t] for c, t in zip(reply["choices"], output, strict=True)]
    return f"{sum(agreed)} of {len(agreed)} tokens ({statistics.mean(agreed):.0%})"


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(name: str, plain: list[Run], drafting: list[Run]) -> None:
    pairs = list(zip(plain, drafting, strict=True))
    drafted, accepted = sum(r.drafted for r in drafting), sum(r.accepted for r in drafting)
    same = all(off.tokens == on.tokens for off, on in pairs)
    rates = [statistics.median(r.decoded / r.seconds for r in runs) for runs in (plain, drafting)]
    costs = [on.seconds / on.steps / (off.seconds / off.steps) for off, on in pairs]
    print(
        f"{name}\n"
        f"  output       {'the same' if same else 'DIFFERENT'}\n"
        f"  accepted     {accepted:.0f} of {drafted:.0f} drafts ({accepted / (drafted or 1):.0%})\n"
        f"  drafts/step  {drafted / sum(r.steps for r in drafting):.2f}\n"
        f"  tokens/s     {rates[0]:.1f} without, {rates[1]:.1f} with\n"
        f"  speed-up     {spread([off.seconds / on.seconds for off, on in pairs], '.3f')}\n"
        f"  step cost    {spread(costs, '.3f')} plain steps",
        flush=True,
    )


def real_text(settings: argparse.Namespace, flags: list[str]) -> None:
    def serving(*arguments: str) -> AbstractContextManager[Server]:
        return running([*TAILRACE, *arguments, "--kv-cache-tokens", "4096", *flags])

    def compare(name: str, plain: Server, drafting: Server, bodies: list[Body]) -> Run:
        """The two take turns, so that both meet the same noise."""
        pairs = [(run(plain, bodies), run(drafting, bodies)) for _ in range(settings.rounds)]
        report(name, [off for off, _ in pairs], [on for _, on in pairs])
        return pairs[0][0]

    edits = [
        {"messages": [{"role": "user", "content": edit}], "max_tokens": 96, "temperature": 0}
        for edit in EDITS
    ]
    with serving(SMOLLM) as plain, serving(SMOLLM, "--speculate", "ngram") as drafting:
        compare("SmolLM2-135M-Instruct with ngram, copy and edit", plain, drafting, edits)

    with (
        serving(GPT2) as plain,
        serving(GPT2, "--speculate", DISTILGPT2) as drafting,
        serving(DISTILGPT2) as draft_model,
    ):
        for temperature in (0, 0.8):
            fields = {"max_tokens": 64, "ignore_eos": True, "temperature": temperature}
            bodies = [fields | {"prompt": text} for text in OPENINGS]
            name = f"gpt2 with distilgpt2, temperature {temperature}"
            outputs = compare(name, plain, drafting, bodies).tokens
            print(f"  agreement    {agreement(draft_model, bodies, outputs)}", flush=True)


def step_costs(settings: argparse.Namespace, flags: list[str]) -> None:
    def rounds(**fields: Any) -> list[list[Body]]:
        common = {"max_tokens": settings.tokens, "ignore_eos": True} | fields
        prompts = (
            random.Random(f"{fields}{seed}").choices(range(256), k=settings.prompt_tokens)
            for seed in range(settings.rounds)
        )
        return [[common | {"prompt": prompt, "seed": seed}] for seed, prompt in enumerate(prompts)]

    # A bias steers both models alike. Otherwise two random models never favour the same tokens.
    workloads = {
        "always accepted": rounds(temperature=0, logit_bias={7: 100}),
        "sometimes rejected": rounds(temperature=2, logit_bias=dict.fromkeys(range(7, 10), 100)),
        "never accepted": rounds(temperature=1, top_k=40),
        "nearly always rejected": rounds(
            temperature=2, logit_bias=dict.fromkeys(range(7, 31), 100)
        ),
    }

    def measure(names: list[str], *arguments: str) -> dict[str, list[Run]]:
        with running([*TAILRACE, settings.model, *arguments, *flags]) as server:
            run(server, [{"prompt": [0], "max_tokens": 2}])
            return {name: [run(server, bodies) for bodies in workloads[name]] for name in names}

    names = list(workloads)
    plain = measure(names)
    for speculate, chosen in ("ngram", names), (settings.draft_model, names[:3]):
        for name, drafting in measure(chosen, "--speculate", speculate).items():
            report(f"{speculate}, {name}", plain[name], drafting)


def head_costs(settings: argparse.Namespace, flags: list[str]) -> None:
    """Nothing steers the draws, since a step costs the same however many drafts stand."""
    common, head = (
        [settings.model, "--kv-cache-tokens", "8192", *flags],
        ["--speculate", settings.head],
    )
    commands = [TAILRACE + common, always_drafting(3) + common + head, TAILRACE + common + head]
    samplings = {
        "greedy": {"temperature": 0},
        "sampled": {"temperature": 1},
        "sampled with top-p": {"temperature": 0.8, "top_p": 0.95},
    }

    def compare(name: str, plain: Server, drafting: Server, sampling: Body) -> None:
        pairs = []
        for seed in range(settings.rounds):
            prompt = random.Random(f"{name}{seed}").choices(range(256), k=settings.prompt_tokens)
            body = sampling | {"prompt": prompt, "max_tokens": settings.tokens, "ignore_eos": True}
            pairs.append((run(plain, [body]), run(drafting, [body])))
        report(name, [off for off, _ in pairs], [on for _, on in pairs])

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = list(pool.map(stack.enter_context, map(running, commands)))
        for server in servers:
            run(server, [{"prompt": [0], "max_tokens": 32, "ignore_eos": True}])
        plain, pinned, free = servers
        for name, sampling in samplings.items():
            compare(f"three drafts in every step, {name}", plain, pinned, sampling)
        compare("free to back off, greedy", plain, free, samplings["greedy"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    modes = parser.add_subparsers(required=True)
    text, steps, head = (
        modes.add_parser(name, allow_abbrev=False) for name in ("text", "steps", "head")
    )
    text.set_defaults(main=real_text)
    text.add_argument("--rounds", type=int, default=5)
    for mode, main, drafter in (steps, step_costs, "draft_model"), (head, head_costs, "head"):
        mode.set_defaults(main=main)
        mode.add_argument("model")
        mode.add_argument(drafter)
        for name, default in {"rounds": 3, "tokens": 256, "prompt-tokens": 512}.items():
            mode.add_argument(f"--{name}", type=int, default=default)
    settings, flags = parser.parse_known_args()
    settings.main(settings, flags)
