import pytest

from tests.support.server import Server

KEY, OTHER_KEY = "open-sesame", "second-secret"
FRIEND = "https://friend.example"


@pytest.fixture(scope="session")
def guarded(tiny_folder):
    """A tiny server with two keys, a template from the command line, and room for one sequence."""
    flags = {
        "--api-key": KEY,
        "--allowed-origins": f'["{FRIEND}", "http://[::1]:3000"]',
        "--chat-template": "{% for m in messages %}{{ m.content }};{% endfor %}",
        "--served-model-name": "<i>tiny</i>",
        "--max-num-seqs": 1,
        "--max-waiting-requests": 0,
    }
    words = [word for flag in flags.items() for word in flag]
    with Server(tiny_folder, *words, "--api-key", OTHER_KEY) as server:
        yield server
