"""A step's grammar masks are spread over turns of the event loop, which changes no output."""

import asyncio
import re

import psutil
import pytest

from tailrace import LLM
from tailrace.engine import engine
from tailrace.generation.choice import Choice

PATTERN, CHOICES = "([a-c]{3}-[0-9]{2} ){3}", 32


def generate(llm):
    options = {"n": CHOICES, "seed": 1, "max_tokens": 40, "logprobs": 1}
    return llm.generate("x", structured_outputs={"regex": PATTERN}, **options)


@pytest.fixture(scope="module")
def llm(tiny_folder):
    others = set(psutil.Process().children())
    with LLM(tiny_folder, device="cpu", step_timeout=30) as llm:
        (fork_server,) = set(psutil.Process().children()) - others
        (llm.worker,) = fork_server.children()
        llm.wanted = generate(llm)
        assert all(re.fullmatch(PATTERN, result.text) for result in llm.wanted)
        assert len({result.text for result in llm.wanted}) == CHOICES
        yield llm


@pytest.fixture
def before_each_mask(monkeypatch):
    """Every mask then uses up a whole turn's time."""

    def install(hook, real=Choice.allowed_tokens):
        monkeypatch.setattr(engine, "_MASKING_SECONDS", -1)
        monkeypatch.setattr(Choice, "allowed_tokens", lambda choice: hook() or real(choice))

    return install


def test_other_work_runs_between_slow_masks(llm, before_each_mask, monkeypatch):
    order, flying = [], []

    def on_result(self, result, real=engine.Engine._on_result):
        flying.append(len(self.scheduler.in_flight))
        real(self, result)

    def note():
        order.append("mask")
        asyncio.get_running_loop().call_soon(order.append, "other")

    before_each_mask(note)
    monkeypatch.setattr(engine.Engine, "_on_result", on_result)
    assert generate(llm) == llm.wanted
    assert len(order) >= 2 * sum(len(result.text) for result in llm.wanted)
    assert order == ["mask", "other"] * (len(order) // 2)
    assert min(flying[5:15]) == 2, "the next plan follows the masks, without waiting for a result"


def test_a_worker_that_dies_between_two_masks_of_a_step(llm, before_each_mask):
    running, restarts_at_masks = llm._background.service.engine, []
    stats, killed_at = running.stats, 5 * CHOICES + 2

    def kill_once():
        assert not running.recovering, "the lost step's masks went on"
        restarts_at_masks.append(stats.restarts)
        if len(restarts_at_masks) == killed_at:
            llm.worker.kill()
            running._workers._ranks.reap()  # until the fork server has reported it

    before_each_mask(kill_once)
    assert generate(llm) == llm.wanted
    assert stats.restarts == 1
    assert killed_at < restarts_at_masks.index(1) < 6 * CHOICES, "the step had masks to come"
