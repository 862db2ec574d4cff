"""From a step's result to a reader's writes, with a worker whose steps the test releases."""

import asyncio
import contextlib
import gc
import itertools
import weakref
from types import SimpleNamespace

import pytest
import tokenizers

from tailrace.api.http import responses
from tailrace.api.http.dialect import set_dialect
from tailrace.api.openai.dialect import OPENAI
from tailrace.api.openai.envelope import Envelope, StreamOptions
from tailrace.config import EngineSettings
from tailrace.engine.engine import Engine
from tailrace.errors import EngineError
from tailrace.generation import wakeups
from tailrace.generation.defaults import Defaults
from tailrace.generation.options import Options
from tailrace.generation.prompts import Prompt
from tailrace.generation.service import Service
from tailrace.loading.served import Served
from tailrace.protocol import NO_TOKEN, Ready, StepResult
from tailrace.text.tokenizer import Tokenizer

A, STOP = 97, 98
SAMPLING = "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"


class Workers:
    def __init__(self):
        self.plans, self.tokens = asyncio.Queue(), asyncio.Queue()
        self.send = self.plans.put_nowait

    async def next_result(self):
        token, plan = await self.tokens.get(), await self.plans.get()
        return StepResult([token] * len(plan.sampled))


class Rig:
    def __init__(self, tokenizer):
        self.workers, settings = Workers(), EngineSettings()
        ready = Ready("cpu", "float32", 256, 512, 512, 16, 1024, 0, 0, True)
        self.engine = Engine(self.workers, ready, settings)
        self.service = Service(
            model="m",
            settings=settings,
            served=Served("m", None, {}, None),
            tokenizer=tokenizer,
            defaults=Defaults(dict.fromkeys(SAMPLING, 1), None, frozenset([STOP]), None),
            grammars=None,
            pooling=None,
            info=ready,
            engine=self.engine,
        )

    def start(self, max_tokens):
        return self.service.generate([Prompt([A])], Options(max_tokens=max_tokens))

    async def step(self, *tokens, turns=20):
        for token in tokens:
            self.workers.tokens.put_nowait(token)
        await pass_turns(turns)


async def pass_turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.fixture
def run():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": A, "b": STOP}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = Tokenizer(backend, {})

    async def with_engine(scenario):
        rig = Rig(tokenizer)
        running = asyncio.create_task(rig.engine.run())
        async with asyncio.timeout(60):
            await scenario(rig)
        running.cancel()

    return lambda scenario: asyncio.run(with_engine(scenario))


def stream(generation, on_write):
    async def send(message):
        if "body" in message:
            on_write(message["body"])

    envelope = Envelope(generation, "cmpl", "text", "m", lambda choice: choice.take().text)
    events = envelope.stream(StreamOptions(include_usage=True))
    set_dialect(scope := {}, OPENAI)
    return asyncio.create_task(responses.EventStream(generation, events)(scope, None, send))


@pytest.fixture
def no_comments(monkeypatch):
    monkeypatch.setattr(responses, "_KEEP_ALIVE_SECONDS", 3600)


def test_a_lone_stream_gets_each_token_at_once_and_its_ending_in_one_write(run, no_comments):
    async def scenario(rig):
        writes = []
        reader = stream(rig.start(5), writes.append)
        for count in range(1, 6):
            await rig.step(A)
            assert len(writes) == count
        await reader
        assert all(b'"choices":["a"]' in data for data in writes)
        assert b'"completion_tokens":5' in writes[-1]
        assert writes[-1].endswith(b"data: [DONE]\n\n")

    run(scenario)


@pytest.mark.parametrize(("last", "text"), [(A, "a" * 150), (STOP, "a" * 149)])
def test_unread_tokens_are_all_counted_and_kept(run, last, text):
    async def scenario(rig):
        generation, stats = rig.start(150 if last == A else 200), rig.engine.stats
        for count in range(1, 150):
            await rig.step(A)
            assert generation.usage.completion_tokens == stats.generation_tokens == count
            assert sum(stats.between_tokens.counts) == count - 1
        await rig.step(last)
        (choice,) = await generation.results()
        delta = choice.take()
        assert (delta.text, delta.token_ids) == (text, [A] * 149 + [last])
        assert delta.finish_reason == ("length" if last == A else "stop")

    run(scenario)


def test_a_missing_token_fails_a_request_with_unread_tokens(run):
    async def scenario(rig):
        generation = rig.start(50)
        await rig.step(A, A, A, NO_TOKEN)
        with pytest.raises(EngineError, match="No token"):
            await generation.results()
        assert generation.usage.completion_tokens == 3

    run(scenario)


def test_an_end_is_written_ahead_of_other_streams(run, no_comments):
    async def scenario(rig):
        order, lengths = [], [50] * 100 + [2]
        for index, length in enumerate(lengths):
            stream(rig.start(length), lambda _, index=index: order.append(index))
        await rig.step(A, turns=100)
        order.clear()
        await rig.step(A)
        assert order.index(100) < 20

    run(scenario)


def test_a_silent_stream_gets_comments_until_it_ends(run, monkeypatch):
    monkeypatch.setattr(responses, "_KEEP_ALIVE_SECONDS", 0.001)

    async def scenario(rig):
        writes = asyncio.Queue()
        reader = stream(rig.start(1), writes.put_nowait)
        assert [await writes.get() for _ in range(3)] == [b": keep-alive\n\n"] * 3
        await rig.step(A)
        await reader
        await asyncio.sleep(0.01)
        assert [writes.get_nowait() for _ in range(writes.qsize())][-1].endswith(
            b"data: [DONE]\n\n"
        )

    run(scenario)


def test_an_ended_request_is_freed_without_the_collector(run):
    async def scenario(rig):
        generation = rig.start(2)
        await rig.step(A, A)
        generation.cancel()
        alive = weakref.ref(generation)
        del generation
        assert alive() is None

    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        run(scenario)


@pytest.mark.parametrize("load", [0.5, 1.0])
def test_streams_wait_only_while_the_loop_is_saturated(monkeypatch, load):
    wall, cpu = itertools.count(1), itertools.count(load, load)
    clocks = SimpleNamespace(monotonic=wall.__next__, thread_time=cpu.__next__)
    monkeypatch.setattr(wakeups, "time", clocks)

    async def scenario():
        loop, rests = asyncio.get_running_loop(), []
        loop.call_later = lambda delay, then: (rests.append(delay), loop.call_soon(then))
        mid_stream = wakeups.Wakeups().mid_stream
        waits = [mid_stream.wait() for _ in range(50)]
        await pass_turns(20)
        del loop.call_later
        assert all(wait.done() for wait in waits)
        assert bool(rests) == (load == 1)

    asyncio.run(scenario())


def test_arrivals_take_turns_and_may_leave_the_queue():
    async def scenario():
        arrivals = wakeups.Wakeups().arrivals
        first, gone, last = (arrivals.wait() for _ in range(3))
        gone.cancel()
        await first
        assert not last.done()
        await last

    asyncio.run(scenario())
