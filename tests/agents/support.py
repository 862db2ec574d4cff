import json
import sys
from pathlib import Path

import anthropic

from tests.support import tiny
from tests.support.server import Server

HERE = Path(__file__).parent
MODEL, KEY, OTHER_KEY = "scripted", "first-key", "second-key"
MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]

QUESTION, THOUGHT, RESULT = "When is high tide in Tromsø?", "A table knows.", "At 06:12"
ANSWER = "High tide is at twelve past six. 🌊"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


def call(name, **arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


TOOL_LOOP = {QUESTION: f"<think>{THOUGHT}</think>{call('tide', port='Tromsø')}", RESULT: ANSWER}


def save_model(folder, **config):
    tiny.save(tiny.tiny_llama(**config), folder)
    tiny.save_tokenizer(folder, MARKERS)
    (folder / "chat_template.jinja").write_text((HERE / "template.jinja").read_text())
    return folder


class AgentServer(Server):
    def __init__(self, folder, *flags, **options):
        keys = "--api-key", KEY, "--api-key", OTHER_KEY
        super().__init__(folder, "--served-model-name", MODEL, *keys, *flags, **options)
        self.http.headers["Authorization"] = f"Bearer {KEY}"
        self.openai.api_key = KEY
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0)

    def __exit__(self, *details):
        self.anthropic.close()
        super().__exit__(*details)

    def events(self, path, **body):
        """Each one's `event:` line must name its type, and nothing else may be in the stream."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        events = []
        for block in response.text.split("\n\n"):
            if block and not block.startswith(":"):
                name, data = block.split("\n")
                events.append(json.loads(data.removeprefix("data: ")))
                assert name == f"event: {events[-1]['type']}"
        return events

    def refusal(self, path, status=400, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()["error"]


class ScriptedServer(AgentServer):
    def __init__(self, folder, max_len, *flags, **options):
        self._folder = save_model(folder)
        command = [sys.executable, str(HERE / "scripted.py")]
        super().__init__(folder, "--max-model-len", max_len, *flags, command=command, **options)

    def says(self, script):
        """A reply, or replies by their cues."""
        cues = {"": script} if isinstance(script, str) else script
        (self._folder / "script.json").write_text(json.dumps(cues))
        (self._folder / "prompts.jsonl").write_text("")

    @property
    def prompts(self):
        """Since the last script."""
        return list(map(json.loads, (self._folder / "prompts.jsonl").read_text().splitlines()))
