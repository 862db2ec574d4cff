"""`tailrace serve` with a worker that says what a script tells it. All else is real."""

import asyncio
import json

import tokenizers

from tailrace.generation import launch
from tailrace.main import main
from tailrace.protocol import Masks, Ready, StepResult

BLOCK_SIZE = 16


class ScriptedWorkers:
    """Of the script's cues, the last in a prompt chooses the reply. The first is the default."""

    def __init__(self, settings, _executor):
        self._max_len, self._inbox, self._texts = settings.max_model_len, asyncio.Queue(), {}
        self._masked, self.standing = asyncio.Event(), {}

    def load(self, folder, tokenizer_size, adapters):
        self._folder, self._vocab_size = folder, tokenizer_size
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._eos = self._tokenizer.token_to_id("</s>")

    async def wait_until_ready(self, _on_progress):
        sizes = self._vocab_size, self._max_len, 4096, BLOCK_SIZE, self._max_len
        return Ready("cpu", "float32", *sizes, 0, 0, True)

    def close(self):
        pass

    def send(self, message):
        if isinstance(message, Masks):
            self._masked.set()
            return
        for admitted in message.admissions:
            prompt = admitted.tokens[: admitted.prompt_len]
            self._texts[admitted.seq_index] = prompt + self._reply(prompt)
        tokens = []
        for chunk in message.sampled:
            text = self._texts[message.seq_indices[chunk]]
            at = message.starts[chunk] + message.counts[chunk]
            tokens.append(text[at] if at < len(text) else self._eos)
        self._inbox.put_nowait((StepResult(tokens), message.awaits_masks))

    async def next_result(self):
        result, awaits_masks = await self._inbox.get()
        await asyncio.sleep(0)
        if awaits_masks:
            await self._masked.wait()
            self._masked.clear()
        return result

    def _reply(self, ids):
        prompt = self._tokenizer.decode(ids, skip_special_tokens=False)
        with (self._folder / "prompts.jsonl").open("a") as prompts:
            print(json.dumps(prompt), file=prompts)
        script = json.loads((self._folder / "script.json").read_text())
        reply = script[max(script, key=prompt.rfind)]
        return self._tokenizer.encode(reply, add_special_tokens=False).ids


if __name__ == "__main__":
    launch.Supervisor = ScriptedWorkers
    main()
