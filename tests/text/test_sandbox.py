import time

import pytest

from tailrace.text import sandbox


def work(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


def test_the_time_limit_counts_work_and_not_waiting():
    sandbox.call(work, 0)  # starts the process, and imports this module there
    with sandbox.time_limit(0.1):
        sandbox.call(time.sleep, 0.15)
        sandbox.call(work, 0.15)
        with pytest.raises(sandbox.TooComplexError):
            sandbox.call(work, 0)
