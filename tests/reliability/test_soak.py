import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "soak.py"


def test_a_short_soak(tiny_folder):
    command = [sys.executable, SCRIPT, tiny_folder, "--seconds", "16", "--flags=--device cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert '"kills": 0' not in done.stdout
