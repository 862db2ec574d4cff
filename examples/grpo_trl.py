"""TRL's GRPOTrainer, as it is, with Tailrace behind its `rollout_func`. It needs no vLLM or GPU.

tailrace serve MODEL --enable-admin --logprobs-mode processed_logprobs
python examples/grpo_trl.py MODEL
"""

import argparse
import tempfile
from typing import Any

from datasets import Dataset
from grpo_loop import GROUP, MAX_TOKENS, PROMPTS, TEMPERATURE, reward
from sampler import Sampler
from trl import GRPOConfig, GRPOTrainer


def digits(completions: list[str], **_: Any) -> list[float]:
    return list(map(reward, completions))


def train(path: str, url: str, steps: int, rate: float, output: str) -> GRPOTrainer:
    def rollouts(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        """Each prompt comes `num_generations` times in a row."""
        settings = trainer.args
        sampler.send_weights()
        choices = sampler.generate(
            trainer.processing_class(text=prompts[:: settings.num_generations])["input_ids"],
            n=settings.num_generations,
            max_tokens=settings.max_completion_length,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            min_p=settings.min_p or 0,
            repetition_penalty=settings.repetition_penalty,
            seed=settings.seed * steps + trainer.state.global_step,
        )
        return {
            "prompt_ids": [choice["prompt_token_ids"] for choice in choices],
            "completion_ids": [choice["token_ids"] for choice in choices],
            "logprobs": [choice["logprobs"]["token_logprobs"] for choice in choices],
        }

    config = GRPOConfig(
        output_dir=output,
        max_steps=steps,
        learning_rate=rate,
        num_generations=GROUP,
        per_device_train_batch_size=GROUP * len(PROMPTS),
        max_completion_length=MAX_TOKENS,
        temperature=TEMPERATURE,
        bf16=False,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
    )
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    trainer = GRPOTrainer(path, digits, config, dataset, rollout_func=rollouts)
    sampler = Sampler(url, trainer.model)
    trainer.train()
    sampler.send_weights()
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train MODEL, which the server must have too.")
    parser.add_argument("model")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(given.model, given.url, given.steps, given.learning_rate, scratch)
