#!/usr/bin/env python3
"""Run Codex and Claude Code against a scripted model, in a network namespace with no route out.

npm install --prefix /tmp/agents @openai/codex @anthropic-ai/claude-code
scripts/check_coding_agents.py --codex /tmp/agents/node_modules/.bin/codex \\
    --claude /tmp/agents/node_modules/.bin/claude
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.agents.support import KEY, MODEL, ScriptedServer, call

MAX_LEN = 2**17  # a token is a byte here
TASK, FOLLOW_UP = "Work out the sum.", "Say it again."
COMMAND, OUTPUT = "echo sum=$((40 + 2))", "sum=42"
THOUGHT, ANSWER = "The shell can add.", "The sum is forty-two."

# Codex compacts before the next turn, if it puts the history, at 4 bytes a token, past the context.
FLOODS = {"Codex": ["b " * 250_000, FOLLOW_UP], "Claude Code": ["b " * 15_000] * 3 + [FOLLOW_UP]}

CODEX_CONFIG = """
model = "{model}"
model_provider = "tailrace"
model_context_window = {max_len}

[model_providers.tailrace]
name = "Tailrace"
base_url = "{url}/v1"
env_key = "TAILRACE_API_KEY"
"""

Turn = Callable[..., str]


def run(command: list[str], home: Path, variables: dict[str, str], text: str) -> str:
    environment = {"HOME": str(home), "PATH": os.environ["PATH"]} | variables
    done = subprocess.run(
        command, cwd=home, env=environment, input=text, capture_output=True, text=True, timeout=180
    )
    return done.stdout + (done.stderr if done.returncode else "")


def codex(program: str, server: ScriptedServer, home: Path) -> Turn:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        CODEX_CONFIG.format(model=MODEL, url=server.url, max_len=MAX_LEN)
    )

    def turn(text: str, resume: bool) -> str:
        words = [program, "exec", "--skip-git-repo-check", *["resume", "--last"] * resume, "-"]
        return run(words, home, {"TAILRACE_API_KEY": KEY}, text)

    return turn


def claude(program: str, server: ScriptedServer, home: Path) -> Turn:
    variables = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_AUTH_TOKEN": KEY}
    variables |= {f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("OPUS", "SONNET", "HAIKU")}
    variables |= {"ANTHROPIC_MODEL": MODEL, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}

    def turn(text: str, resume: bool) -> str:
        words = [program, "--print", "--allowedTools", "Bash(echo:*)", *["--continue"] * resume]
        return run(words, home, variables, text)

    return turn


def generations(server: ScriptedServer) -> list[dict[str, int]]:
    lines = map(json.loads, server.log.splitlines())
    return [line for line in lines if "prompt_tokens" in line]


def check(name: str, turn: Turn, server: ScriptedServer, shell_call: str) -> None:
    server.says({TASK: f"<think>{THOUGHT}</think>{shell_call}", OUTPUT: ANSWER, FOLLOW_UP: ANSWER})
    earlier = len(generations(server))
    for text in (TASK, FOLLOW_UP):
        said = turn(text, resume=text != TASK)
        assert ANSWER in said, said
    requests = generations(server)[earlier:]
    assert len(requests) == 3, requests
    assert all(OUTPUT in prompt and THOUGHT in prompt for prompt in server.prompts[1:])
    for before, after in pairwise(requests):
        print(f"{name}: {after['cached_tokens']} of {after['prompt_tokens']} tokens were cached")
        assert after["cached_tokens"] > before["prompt_tokens"] - 64


def check_overflow(name: str, turn: Turn, server: ScriptedServer) -> None:
    """A history that cannot fit must not end the conversation: the agent compacts, and goes on."""
    server.says(f"<summary>{ANSWER}</summary>")
    for text in FLOODS[name]:
        said = turn(text, resume=True)
    assert ANSWER in said, said
    assert FOLLOW_UP in server.prompts[-1]
    assert OUTPUT not in server.prompts[-1]  # only the summary is left
    print(f"{name}: went on from a summary after its history overflowed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codex", help="the program")
    parser.add_argument("--claude", help="the program")
    args = parser.parse_args()
    if not (args.codex or args.claude):
        parser.error("name --codex, --claude or both")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    agents = [
        ("Codex", args.codex, codex, call("exec_command", cmd=COMMAND)),
        ("Claude Code", args.claude, claude, call("Bash", command=COMMAND)),
    ]
    with (
        tempfile.TemporaryDirectory() as scratch,
        ScriptedServer(Path(scratch, "model"), MAX_LEN, "--log-format", "json") as server,
    ):
        for name, program, set_up, shell_call in agents:
            if program:
                home = Path(tempfile.mkdtemp(dir=scratch))
                turn = set_up(os.path.abspath(program), server, home)
                check(name, turn, server, shell_call)
                check_overflow(name, turn, server)


if __name__ == "__main__":
    main()
