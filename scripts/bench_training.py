"""Times what a trainer waits for: an update from disk, and a sleep and a wake at each level.

    python scripts/random_checkpoint.py 8b /tmp/8b
    python scripts/bench_training.py /tmp/8b

Nothing else should use the GPU, since its memory is read as a whole.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tailrace import LLM

_PROMPTS = [list(range(100, 250)), [5, 6]]


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.monotonic()
    work(*arguments)
    return round(time.monotonic() - began, 2)


def read_files(folder: Path) -> None:
    buffer = bytearray(2**24)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def gpu_gib() -> float:
    query = "nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits"
    return round(max(map(int, subprocess.check_output(query.split()).split())) / 1024, 2)


def main(folder: Path, settings: dict[str, Any]) -> None:
    with LLM(folder, enable_admin=True, **settings) as llm:
        first = llm.generate(_PROMPTS, max_tokens=8, seed=0, logprobs=1)

        def report(**figures: object) -> None:
            same = llm.generate(_PROMPTS, max_tokens=8, seed=0, logprobs=1) == first
            print(json.dumps(figures | {"same_bits": same}), flush=True)

        report(update_s=seconds(llm.update_weights_from_disk, folder))
        for level in 1, 2:
            sleep = seconds(llm.sleep, level)
            asleep = None if settings.get("device") == "cpu" else gpu_gib()
            report(level=level, sleep_s=sleep, asleep_gib=asleep, wake_s=seconds(llm.wake_up))
        report(read_files_s=seconds(read_files, folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--settings", type=json.loads, default={}, help="LLM's, as a JSON object")
    given = parser.parse_args()
    main(given.folder, given.settings)
