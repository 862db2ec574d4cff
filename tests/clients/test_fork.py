"""An LLM in a process that forks."""

import subprocess
import sys

SCRIPT = """
import os, sys, psutil, pytest
from tailrace import LLM, TailraceError

llm = LLM(sys.argv[1], device="cpu")
options = {"max_tokens": 30, "seed": 1, "ignore_eos": True}
[before], started = llm.generate("a", **options), psutil.Process().children(recursive=True)
begun = llm.stream("a", **options)
first = next(begun)
for closes in (False, True):
    if not (child := os.fork()):
        for use in (lambda: llm.generate("a"), lambda: list(llm.stream("a")), lambda: list(begun)):
            with pytest.raises(TailraceError, match="forked child"):
                use()
        if closes:
            llm.close()
        sys.exit()  # which runs the exit handlers
    assert os.waitpid(child, 0)[1] == 0
assert first + "".join(begun) == before.text
assert llm.generate("a", **options) == [before]
assert psutil.Process().children(recursive=True) == started
"""


def test_a_child_is_refused_and_its_exit_leaves_the_parent_working(tiny_folder):
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT, tiny_folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
