"""A real `tailrace serve` process on a free loopback port."""

import contextlib
import json
import re
import socket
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


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _descendants(process, name):
    def matches(child):
        with contextlib.suppress(psutil.Error):
            return child.name() == name and not is_gone(child)

    return list(filter(matches, process.children(recursive=True)))


def workers_of(process):
    return _descendants(process, "tailrace-worker")


def fork_server_of(process):
    """Waits for it. A front process that is starting may have other children too."""
    return wait_until(lambda: _descendants(process, "tailrace-forker"))[0]


@contextlib.contextmanager
def suspended(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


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
    def front(self):
        return psutil.Process(self.process.pid)

    @property
    def workers(self):
        return workers_of(self.front)

    def advance(self, workers, tokens):
        """Lets suspended workers write that many tokens and few more, however late the test is.

        They run only while the front process does not, so a turn is just the steps in flight.
        """

        def take_turn():
            with suspended(self.front):
                for worker in workers:
                    worker.resume()
                time.sleep(0.02)
                for worker in workers:
                    worker.suspend()
            return self.metric("generation_tokens_total") >= goal

        goal = self.metric("generation_tokens_total") + tokens
        wait_until(take_turn)

    def send(self, path, **body):
        """Waits for no reply. Closing the socket that it returns abandons the request."""
        content = json.dumps(body)
        connection = socket.create_connection(("127.0.0.1", self.http.base_url.port))
        headers = f"Content-Length: {len(content)}\r\n"
        if key := self.http.headers.get("Authorization"):
            headers += f"Authorization: {key}\r\n"
        connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n{content}".encode())
        return connection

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
