"""The LLM class."""

import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tailrace import LLM, TailraceError
from tests.support.server import is_gone, wait_until

SEEDED = {"seed": 1, "max_tokens": 12, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_folder):
    """So small a queue that any batch overflows it."""
    limits = {"max_num_seqs": 4, "max_waiting_requests": 1}
    template = "{{ bos_token }}{{ messages[0].content }}"
    with LLM(tiny_folder, device="cpu", chat_template=template, **limits) as llm:
        yield llm


def test_results_are_the_servers_in_order(llm, tiny_server):
    prompts = [str(number) * number for number in range(12)]
    wanted = tiny_server.complete(prompt=prompts, n=2, return_token_ids=True, **SEEDED)["choices"]
    results = llm.generate(prompts, n=2, **SEEDED)
    assert [(r.text, r.token_ids, r.finish_reason) for r in results] == [
        (c["text"], c["token_ids"], c["finish_reason"]) for c in wanted
    ]
    assert llm.generate(results[2].prompt_token_ids, **SEEDED) == results[2:3]
    assert llm.generate([]) == []


def test_stream_and_chat_agree_with_generate(llm):
    (result,) = llm.generate("Hello", **SEEDED)
    assert "".join(llm.stream("Hello", **SEEDED)) == result.text
    assert "".join(llm.stream(HELLO, **SEEDED)) == result.text
    assert llm.chat(HELLO, **SEEDED) == result
    assert llm.chat([HELLO, HELLO], **SEEDED) == [result, result]


def stream_that_stays_open(llm, monkeypatch):
    """The engine launches no step after its first result."""
    engine = llm._background.service.engine
    wait_until(lambda: not engine.scheduler.in_flight)

    def freeze(result, real=engine._on_result):
        monkeypatch.setattr(engine, "frozen", True)
        real(result)

    monkeypatch.setattr(engine, "_on_result", freeze)
    return llm.stream("x", max_tokens=100, logit_bias={ord("a"): 100})


def test_leaving_a_stream_stops_it(llm, monkeypatch):
    engine = llm._background.service.engine
    finished = engine.stats.finished.total()
    for _ in stream_that_stays_open(llm, monkeypatch):
        assert engine.scheduler.running
        break
    wait_until(lambda: not (engine.scheduler.running or engine.scheduler.in_flight))
    assert engine.stats.finished.total() == finished


def test_it_works_inside_an_event_loop_and_from_threads(llm):
    async def cell():
        return llm.generate("x", **SEEDED)

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: asyncio.run(cell()), range(3))
    assert others == [first, first]


def test_mistakes_are_named(llm, tiny_folder):
    for options, cause in [({"max_token": 1}, "max_token"), ({"temperature": -1}, "temperature")]:
        with pytest.raises(ValueError, match=cause):
            llm.generate("x", **options)
    with pytest.raises(ValueError, match="context length"):
        llm.generate(["x", "x" * 2000])
    for settings, cause in [({"port": 1}, "port"), ({"max_num_seqs": "many"}, "max_num_seqs")]:
        with pytest.raises(TailraceError, match=cause):
            LLM(tiny_folder, **settings)
    assert llm.generate("x", **SEEDED)


def test_closing_ends_the_workers_and_open_streams(tiny_folder, monkeypatch):
    before = set(psutil.Process().children())
    with LLM(tiny_folder, device="cpu") as llm:
        (fork_server,) = set(psutil.Process().children()) - before
        (worker,) = fork_server.children()
        pieces = stream_that_stays_open(llm, monkeypatch)
        next(pieces)
    assert not worker.is_running()
    assert not fork_server.is_running()
    for use in (lambda: list(pieces), lambda: llm.generate("x")):
        with pytest.raises(TailraceError, match="has been closed"):
            use()


SCRIPT = """
import sys
import tailrace
assert "fastapi" not in sys.modules
llm = tailrace.LLM(sys.argv[1], device="cpu")
llm.generate("x")
assert not {"torch", "transformers"} & set(sys.modules)
print("ready", flush=True)
if input() == "work":
    llm.generate(["x"] * 20000, max_tokens=8)
"""


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_a_plain_script_leaves_no_process(tiny_folder, tmp_path, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, tmp_path / "script.py", tiny_folder]
    with subprocess.Popen(command, text=True, **pipes) as script:
        assert script.stdout.readline() == "ready\n", script.stderr.read()
        (fork_server,) = psutil.Process(script.pid).children()
        (worker,) = fork_server.children()
        print("work" if ending else "end", file=script.stdin, flush=True)
        if ending:
            assert any(line.startswith("Generating: ") for line in script.stderr)
            script.send_signal(ending)
        errors = script.stderr.read()  # ends when the worker, which shares the pipe, has gone too
    assert script.returncode == -(ending or 0)
    assert errors.count("Traceback") == (ending == signal.SIGINT), errors
    wait_until(lambda: is_gone(worker))
