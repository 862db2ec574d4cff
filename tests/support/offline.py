"""The real engine and runner, in this process: no server, so no start-up to wait for."""

import asyncio
import gc
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import cloudpickle
import torch
from msgspec.structs import replace

from tailrace.config import EngineSettings
from tailrace.engine.engine import Engine
from tailrace.engine.listener import Listener
from tailrace.protocol import NO_ADAPTER, Sampling, Start
from tailrace.scheduler.sequence import Sequence
from tailrace.worker.startup import LoadedModel


@dataclass
class Output:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached_tokens: int = field(default=0, compare=False)


class _Workers:
    """Stands in for the supervisor. It has one runner, and launches each step as it is sent."""

    def __init__(self, runner):
        self.runner, self.results = runner, None

    def send(self, plan):
        try:
            self.results.put_nowait(self.runner.sample(self.runner.forward(plan), {}))
        except BaseException as error:  # the event loop would only log it
            self.results.put_nowait(error)

    async def next_result(self):
        if isinstance(result := await self.results.get(), BaseException):
            raise result
        return result()


class _Listener(Listener):
    def __init__(self):
        super().__init__()
        self.output, self.done = Output(), asyncio.get_running_loop().create_future()

    def on_token(self, token, logprobs, finish):
        self.output.tokens.append(token)
        self.output.logprobs.append(logprobs)
        if finish:
            self.done.set_result(None)

    def on_error(self, error):
        if not self.done.done():
            self.done.set_exception(error)


class Offline:
    @torch.inference_mode()
    def __init__(self, folder, rank=0, rendezvous="", adapters=(), **settings):
        self.settings = EngineSettings(**{"device": "cpu"} | settings)
        if self.settings.device == "cuda":
            gc.collect()  # earlier models hold memory, and to free a graph would end a capture
        paths = {f"a{number}": str(path) for number, path in enumerate(adapters)}
        start = Start(str(folder), self.settings, 2**30, rank, rendezvous, paths)
        self.model = LoadedModel(start, lambda _: None)
        self.ready = self.model.ready
        self.reset()

    def reset(self, budget=None, blocks=None, **changes):
        """Empty the cache, and perhaps shrink the step or the cache."""
        ready, self.runner = self.ready, self.model.runner
        self._workers = _Workers(self.runner)
        sizes = {"token_budget": budget or ready.token_budget}
        sizes["num_blocks"] = blocks or ready.num_blocks
        self.engine = Engine(self._workers, replace(ready, **sizes | changes), self.settings)
        self.scheduler = self.engine.scheduler
        # A third step flies by the clock, on which ranks would disagree.
        self.engine.brief_step = 0
        return self

    def run(self, prompts, max_tokens, score=False, **sampling):
        return self.run_each([(prompt, sampling) for prompt in prompts], max_tokens, score)

    @torch.inference_mode()
    def run_each(self, requests, max_tokens, score=False):
        """Each request is a prompt and its sampling settings, with any `adapter` and `images`."""
        sequences, start = [], self.ready.decoder_start
        for prompt, sampling in requests:
            source, tokens = ([], list(prompt)) if start is None else (prompt, [start])
            sampling = {"logprobs": 2} | sampling
            own = {"adapter": sampling.pop("adapter", NO_ADAPTER), "source": source}
            own["images"] = sampling.pop("images", [])
            settings, scores = Sampling(**sampling), [] if score else None
            sequences.append(Sequence(tokens, max_tokens, settings, prompt_logprobs=scores, **own))
        outputs = asyncio.run(self._serve(sequences))
        for seq, output in zip(sequences, outputs, strict=True):
            output.prompt_logprobs, output.cached_tokens = seq.prompt_logprobs, seq.cached_tokens
        return outputs

    async def _serve(self, sequences):
        self._workers.results, self.engine.failure = asyncio.Queue(), None
        running, listeners = asyncio.create_task(self.engine.run()), []
        for seq in sequences:
            listeners.append(_Listener())
            self.engine.submit([(seq, listeners[-1])])
        try:
            await asyncio.gather(*(listener.done for listener in listeners))
            while self.scheduler.in_flight:  # noqa: ASYNC110
                await asyncio.sleep(0)
        finally:
            if running.done():
                running.result()
        return [listener.output for listener in listeners]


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
                process.submit(_as_rank, _by_value(function), folder, rank, settings)
                for rank, process in enumerate(self._processes[:ranks])
            ]
            return [future.result(300) for future in futures]

    def close(self):
        for process in self._processes:
            process.shutdown(cancel_futures=True)


def _by_value(function):
    """Else each rank would import the test's module, and with it libraries that take seconds."""
    for name, module in list(sys.modules.items()):
        if name.startswith("tests.") and ".test_" in name:
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(function)


def _as_rank(pickled, folder, rank, settings):
    try:
        return cloudpickle.loads(pickled)(Offline(folder, rank, **settings))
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
