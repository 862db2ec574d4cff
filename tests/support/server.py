"""A real `tailrace serve` process on a free loopback port."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
TAILRACE = [sys.executable, "-m", "tailrace"]


def run_cli(*arguments, **options):
    command = [*TAILRACE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def read_events(response):
    """The payloads of a server-sent event stream, parsed unless they are [DONE]."""
    for line in response.iter_lines():
        if line.startswith("data:"):
            data = line.removeprefix("data:").strip()
            yield data if data == "[DONE]" else json.loads(data)


def _is_worker(process):
    with contextlib.suppress(psutil.Error):
        return process.name() == "tailrace-worker" and process.status() != psutil.STATUS_ZOMBIE


def workers_of(process):
    return list(filter(_is_worker, process.children(recursive=True)))


class Server:
    def __init__(self, model, *flags, device="cpu", command=TAILRACE, **popen):
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        arguments = ["serve", model, "--port", 0, "--device", device, *flags]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)], stdout=log, stderr=log, **popen
            )
        try:
            self.name, self.url = wait_until(self._address, 500).groups()
        except BaseException:
            self.process.kill()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def _address(self):
        assert self.process.poll() is None, self.log
        return re.search(r'Serving (.+) at (http://[^\s"]+)["\n]', self.log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.openai.close()
        self.process.kill()
        self.process.wait()
        self._scratch.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def workers(self):
        return workers_of(psutil.Process(self.process.pid))

    def complete(self, **body):
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def choice(self, **body):
        return self.complete(**body)["choices"][0]

    def chat(self, messages, **body):
        """`messages` may be just the user's text."""
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        response = self.http.post("/v1/chat/completions", json=body | {"messages": listed})
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]

    def stream(self, path="/v1/completions", **body):
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            return list(read_events(response))

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        values = [s.value for f in families for s in f.samples if s.name == f"tailrace:{name}"]
        assert values, f"no metric {name}"
        return sum(values)
