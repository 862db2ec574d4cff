import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "soak.py"


def test_a_short_soak(tiny_folder):
    command = [sys.executable, SCRIPT, tiny_folder, "--seconds", "6", "--flags=--device cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["restarts"] == report["kills"] > 0
    assert min(report[name] for name in ("completed", "disconnected", "refused", "preemptions")) > 0
    leaks = "leaked_cache_share", "leaked_sequences", "leaked_descriptors"
    assert max(report[name] for name in ("wrong", *leaks)) == 0
