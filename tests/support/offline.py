"""The real scheduler and runner, stepped in this process: no server, so no start-up to wait for."""

import multiprocessing
import tempfile
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import torch

from tailrace.config import EngineSettings
from tailrace.kv_cache.manager import CacheManager
from tailrace.protocol import Sampling, Start
from tailrace.scheduler.scheduler import Scheduler
from tailrace.scheduler.sequence import Sequence
from tailrace.worker.startup import load_runner


@dataclass
class Output:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached_tokens: int = field(default=0, compare=False)


class Offline:
    @torch.inference_mode()
    def __init__(self, folder, rank=0, rendezvous="", **settings):
        self.settings = EngineSettings(**{"device": "cpu"} | settings)
        start = Start(str(folder), self.settings, 2**30, rank, rendezvous)
        self.runner, self.ready = load_runner(start, lambda _: None)
        self.reset()

    def reset(self, budget=None, blocks=None):
        """Empty the cache, and perhaps shrink the step or the cache."""
        ready = self.ready
        cache = CacheManager(blocks or ready.num_blocks, ready.block_size, ready.reuses_prefixes)
        self.scheduler = Scheduler(cache, self.settings.max_num_seqs, budget or ready.token_budget)
        return self

    @torch.inference_mode()
    def run(self, prompts, max_tokens, score=False, **sampling):
        outputs, start = {}, self.ready.decoder_start
        for prompt in prompts:
            source, tokens = ([], list(prompt)) if start is None else (prompt, [start])
            seq = Sequence(
                tokens, max_tokens, Sampling(**{"logprobs": 2} | sampling), source=source
            )
            seq.prompt_logprobs = [] if score else None
            outputs[seq] = Output()
            self.scheduler.add(seq)
        in_flight = deque()
        while True:
            while len(in_flight) < 2 and (step := self.scheduler.schedule()):
                in_flight.append((step, self.runner.sample(self.runner.forward(step.plan), {})))
            if not in_flight:
                break
            step, wait = in_flight.popleft()
            self._apply(step, wait(), outputs)
        for seq, output in outputs.items():
            assert seq.finished
            output.prompt_logprobs, output.cached_tokens = seq.prompt_logprobs, seq.cached_tokens
        return list(outputs.values())

    def _apply(self, step, result, outputs):
        for chunk, entries in zip(step.plan.scored, result.prompt_logprobs, strict=True):
            step.sequences[chunk].add_prompt_logprobs(step.plan.starts[chunk], entries)
        for index, chunk in enumerate(step.plan.sampled):
            seq = step.sequences[chunk]
            if not seq.finished:
                self.scheduler.confirm(seq, result.tokens[index])
                outputs[seq].tokens.append(result.tokens[index])
                outputs[seq].logprobs.append(result.logprobs.get(index))


class RankPool:
    """Long-lived processes that take turns at being the ranks of different models."""

    def __init__(self, size):
        context = multiprocessing.get_context("spawn")
        self._processes = [ProcessPoolExecutor(1, context) for _ in range(size)]

    def run(self, ranks, function, folder, **settings):
        """Call function(Offline) on each rank, and return the results in rank order."""
        with tempfile.TemporaryDirectory() as scratch:
            settings |= {"tensor_parallel_size": ranks, "rendezvous": f"{scratch}/rendezvous"}
            futures = [
                process.submit(_as_rank, function, folder, rank, settings)
                for rank, process in enumerate(self._processes[:ranks])
            ]
            return [future.result(300) for future in futures]

    def close(self):
        for process in self._processes:
            process.shutdown(cancel_futures=True)


def _as_rank(function, folder, rank, settings):
    try:
        return function(Offline(folder, rank, **settings))
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def reference_logprobs(model, prompt, tokens):
    """transformers' logprobs before each prompt token (if it has them) and each output token."""
    as_batch = lambda ids: torch.tensor([ids], device=model.device)  # noqa: E731
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            shifted = as_batch([model.config.decoder_start_token_id, *tokens[:-1]])
            logits = model(input_ids=as_batch(prompt), decoder_input_ids=shifted).logits
        else:
            logits = model(input_ids=as_batch(prompt + tokens[:-1])).logits
    return logits[0].float().log_softmax(1).cpu()


def logprob_errors(model, prompt, output):
    """How far each chosen and top logprob is from transformers', and each token from its best."""
    wanted = reference_logprobs(model, prompt, output.tokens)
    entries = (output.prompt_logprobs or []) + output.logprobs
    tokens, wanted = (prompt + output.tokens)[-len(entries) :], wanted[-len(entries) :]
    ids = torch.tensor([[token, *e.top_ids] for token, e in zip(tokens, entries, strict=True)])
    got = torch.tensor([[e.chosen, *e.top_values] for e in entries])
    regret = (wanted.amax(1) - wanted.gather(1, ids)[:, 0])[-len(output.tokens) :]
    return torch.cat([(got - wanted.gather(1, ids)).abs().flatten(), regret])
