"""A small GRPO loop that teaches a model to write digits, with Tailrace as its sampler.

    tailrace serve MODEL --enable-admin --logprobs-mode processed_logprobs
    python examples/grpo_loop.py MODEL

It prints a JSON line for each step. With one seed, every run prints the same rollouts.
"""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import torch
from sampler import Sampler
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["My favourite number is", "Here is a list:", "The answer is", "Count with me:"]
GROUP, MAX_TOKENS, TEMPERATURE = 4, 12, 0.8


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def logprobs_of(model: Any, prompt: list[int], completion: list[int], known: int) -> torch.Tensor:
    """The server draws only from the tokenizer's `known` tokens, though a head may have more."""
    ids = torch.tensor([prompt + completion], device=model.device)
    logits = model(ids[:, :-1]).logits[0, len(prompt) - 1 :, :known].float() / TEMPERATURE
    return logits.log_softmax(1).gather(1, ids[0, len(prompt) :, None])[:, 0]


def train(path: str, url: str, steps: int, seed: int, rate: float) -> Iterator[dict[str, Any]]:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32),
        AutoTokenizer.from_pretrained(path),
    )
    optimizer, sampler = torch.optim.Adam(model.parameters(), rate), Sampler(url, model)
    prompts = tokenizer(PROMPTS)["input_ids"]
    # The checkpoint's own defaults, such as a top-p, would change what the logprobs mean.
    options = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    options |= {"temperature": TEMPERATURE, "n": GROUP, "max_tokens": MAX_TOKENS}
    sampler.send_weights()
    for step in range(steps):
        choices = sampler.generate(prompts, seed=seed * steps + step, **options)
        rewards = torch.tensor([reward(choice["text"]) for choice in choices]).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        gap = 0.0
        for choice, advantage in zip(choices, advantages.flatten().tolist(), strict=True):
            ours = logprobs_of(
                model, choice["prompt_token_ids"], choice["token_ids"], len(tokenizer)
            )
            log_ratio = ours - ours.new_tensor(choice["logprobs"]["token_logprobs"])
            (-advantage * log_ratio.exp().mean() / len(choices)).backward()
            gap = max(gap, log_ratio.abs().max().item())
        optimizer.step()
        optimizer.zero_grad()
        sampler.send_weights()
        yield {
            "reward": rewards.mean().item(),
            "logprob_gap": gap,  # the largest between the server and the trainer
            "rollouts": [choice["token_ids"] for choice in choices],
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train MODEL, which the server must have too.")
    parser.add_argument("model")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    given = parser.parse_args()
    for line in train(given.model, given.url, given.steps, given.seed, given.learning_rate):
        print(json.dumps(line), flush=True)
