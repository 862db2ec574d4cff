import json
import subprocess
import sys
from pathlib import Path

from tests.lora.support import save_adapter
from tests.retrieval.checkpoints import save_model
from tests.vision.support import TEMPLATE, save_checkpoint

SCRIPT = Path(__file__).parents[2] / "scripts" / "soak.py"


def soak(folder, seconds, flags, *exercised):
    command = [sys.executable, SCRIPT, folder, "--seconds", str(seconds)]
    done = subprocess.run(
        [*command, f"--flags=--device cpu {flags}"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-5000:]
    assert "Traceback" not in done.stderr
    report = json.loads(done.stdout)
    assert report["restarts"] == report["kills"] > 0
    assert min(report[name] for name in ("completed", "disconnected", "refused", *exercised)) > 0
    leaks = "leaked_cache_share", "leaked_sequences", "leaked_requests", "leaked_descriptors"
    assert max(report[name] for name in ("wrong", *leaks)) == 0


def save_everything(folder):
    """A hybrid with experts and a vision tower. Returns flags for two adapters in one place."""
    model = save_checkpoint("qwen3_5_moe", folder).model
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for seed, name in enumerate("ab"):
        save_adapter(model, folder / name, seed, target_modules=["q_proj", "in_proj_qkv"])
    return f"--max-loras 1 --lora-modules a={folder}/a b={folder}/b"


def test_a_short_soak_of_every_api_that_writes(tmp_path):
    apis = "completions", "chat/completions", "responses", "messages"
    soak(tmp_path, 7, save_everything(tmp_path), *apis, "images", "adapters", "preemptions")


def test_a_short_soak_of_embeddings(tmp_path):
    soak(save_model(tmp_path, "bert"), 4, "", "embeddings", "rerank")
