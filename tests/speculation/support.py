"""A model with a draft model that is often right, and the real engine without a server."""

import asyncio
import copy

import torch
from msgspec.structs import replace

from tailrace.engine.engine import Engine
from tailrace.protocol import Sampling
from tailrace.scheduler.sequence import Sequence
from tests.support import tiny
from tests.support.offline import Output


def save_pair(folder, **config):
    """The draft model is the first layer of six, and the other five change little."""
    model = tiny.tiny_llama(num_hidden_layers=6, **config)
    with torch.no_grad():
        for layer in model.model.layers[1:]:
            layer.self_attn.o_proj.weight *= 0.05
            layer.mlp.down_proj.weight *= 0.05
    draft = copy.deepcopy(model)
    draft.model.layers, draft.config.num_hidden_layers = draft.model.layers[:1], 1
    return tiny.save(model, folder / "large"), tiny.save(draft, folder / "draft")


class _Workers:
    """Stands in for the supervisor, and launches each step as it is sent."""

    def __init__(self, runner):
        self._runner, self._results = runner, asyncio.Queue()

    def send(self, plan):
        self._results.put_nowait(self._runner.sample(self._runner.forward(plan), {}))

    async def next_result(self):
        return (await self._results.get())()


class _Listener:
    def __init__(self):
        self.output, self.done = Output(), asyncio.Event()

    def on_token(self, token, logprobs, finish):
        self.output.tokens.append(token)
        self.output.logprobs.append(logprobs)
        if finish:
            self.done.set()

    def on_error(self, error):
        self.done.set()


@torch.inference_mode()
def generate(offline, *batches, tokens=48, **ready):
    """Run batches of (prompt, sampling) in turn on an empty cache. Returns outputs and engine.

    Drafts count as free, so that the scheduler never backs off.
    """
    drafter = offline.ready.drafter
    free = drafter and replace(drafter, row_cost=0, wait_cost=0, pass_cost=0)
    ready = replace(offline.ready, **{"drafter": free} | ready)

    async def serve():
        engine, outputs = Engine(_Workers(offline.runner), ready, offline.settings), []
        async with asyncio.timeout(120), asyncio.TaskGroup() as group:
            running = group.create_task(engine.run())
            for batch in batches:
                listeners = {
                    Sequence(prompt, tokens, Sampling(**{"logprobs": 2} | sampling)): _Listener()
                    for prompt, sampling in batch
                }
                engine.submit(list(listeners.items()))
                for listener in listeners.values():
                    await listener.done.wait()
                    outputs.append(listener.output)
            running.cancel()
        return outputs, engine

    return asyncio.run(serve())


def assert_mixed_verdicts(stats):
    assert 0 < stats.accepted_tokens < stats.draft_tokens
