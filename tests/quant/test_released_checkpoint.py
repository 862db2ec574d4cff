"""What `tailrace quantize` wrote in the first release (09e727f) must keep loading.

The checkpoint is a tiny random Qwen2 at 4 bits, and the logprobs are that release's on a CPU.
Never make either again with newer code.
"""

import json
from pathlib import Path

import pytest

from tailrace import LLM

HERE = Path(__file__).parent


def test_it_loads_whole_and_gives_the_same_logprobs(capfd):
    wanted = json.loads((HERE / "released_logprobs.json").read_text())
    with LLM(HERE / "released_checkpoint", device="cpu") as llm:
        options = {"max_tokens": 8, "temperature": 0, "echo": True, "logprobs": 0}
        [got] = llm.generate("An old checkpoint", **options)
    assert (got.prompt_token_ids, got.token_ids) == (wanted["prompt"], wanted["tokens"])
    # Not to the bit, which depends on the processor.
    assert got.logprobs["token_logprobs"][1:] == pytest.approx(wanted["logprobs"], abs=1e-4)
    assert "no use for" not in capfd.readouterr().err
