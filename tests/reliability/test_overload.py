"""More than the server can take, and clients that do not keep up."""

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
from collections import Counter

import aiohttp
import pytest

from tailrace.kv_cache.manager import CacheManager
from tailrace.protocol import StepResult
from tailrace.scheduler.scheduler import Scheduler
from tailrace.scheduler.sequence import Sequence
from tests.reliability import fuzz
from tests.support.server import Server, wait_until


def test_2000_streams_are_served_or_cleanly_refused(tiny_folder):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))  # what many shells hand down
    body = {"prompt": "x", "max_tokens": 4, "temperature": 0, "ignore_eos": True, "stream": True}

    async def read(response):
        if response.status == 429:
            assert int(response.headers["Retry-After"]) > 0
            return (await response.json())["error"]["type"]
        *events, done = [line[6:] async for line in response.content if line.startswith(b"data: ")]
        assert done.strip() == b"[DONE]"
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    async def flood(server):
        (worker,) = server.workers
        worker.suspend()  # so that all of them are open at once
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            url = f"{server.url}/v1/completions"
            responses = await asyncio.gather(*(session.post(url, json=body) for _ in range(2400)))
            worker.resume()
            return Counter(await asyncio.gather(*map(read, responses)))

    with Server(tiny_folder, "--max-num-seqs", 200, "--max-waiting-requests", 1800) as server:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
        text = server.choice(**body | {"stream": False})["text"]
        assert asyncio.run(flood(server)) == {text: 2000, "rate_limit_error": 400}
        assert server.metric("kv_cache_usage_perc") == 0


def test_a_step_does_the_same_work_however_long_the_queue():
    def lines_run(waiting):
        scheduler, lines = Scheduler(CacheManager(20, 4), max_seqs=8, token_budget=64), Counter()
        for _ in range(waiting):
            scheduler.add(Sequence([1] * 9, 12))

        def count(_frame, event, _argument):
            lines[event] += 1
            return count

        sys.settrace(count)
        for _ in range(40):
            step = scheduler.schedule()
            list(scheduler.update(StepResult([2] * len(step.plan.sampled))))
        sys.settrace(None)
        return lines["line"]

    assert lines_run(100) == lines_run(20_000) > 0


def test_a_stalled_reader_holds_up_nobody(tiny_server):
    body = {"prompt": "x", "n": 8, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20}
    content = json.dumps(body | {"stream": True})
    finished = tiny_server.metric("request_success_total")
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", tiny_server.http.base_url.port))
        head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n"
        stalled.sendall((head + content).encode())
        wait_until(lambda: tiny_server.metric("request_success_total") == finished + 8)
        assert tiny_server.metric("kv_cache_usage_perc") == 0
        assert tiny_server.choice(prompt="x", ignore_eos=True)["finish_reason"] == "length"
        received = stalled.makefile("rb").read()
    assert received.count(b'"finish_reason":"length"') == 8


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": [1] * 5_000_000}, "values"),
        ("/v1/completions", {"prompt": "x", "other": [[]] * 3_000_000}, "lists and objects"),
        ("/v1/completions", {"prompt": "x", "stop": ["a"] * 1_000_000}, "stop"),
        ("/v1/completions", {"prompt": '[{\\"' * 2_000_000}, "context length"),
        ("/tokenize", {"prompt": "a" * 15_000_000}, "characters"),
    ],
    ids=range(5),
)
def test_huge_requests_are_refused_for_what_they_are(tiny_server, path, body, cause):
    response = tiny_server.http.post(path, json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_no_request_from_the_openapi_document_is_a_server_error(tiny_folder):
    flags = "--chat-template", "{{ messages[0].content[:4] }}:", "--max-model-len", 24, "--seed", 0
    with Server(tiny_folder, *flags) as server:
        command = [sys.executable, fuzz.__file__, server.url]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "0"})
        assert "Traceback" not in server.log
    called = Counter(output.decode().splitlines())
    for path in fuzz.SOUND:
        assert called[f"{path} 200"], path
        assert called[f"{path} 400"] + called[f"{path} 422"], path
