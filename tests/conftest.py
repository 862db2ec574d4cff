import gc
import os
import shutil
import signal

import hypothesis
import pytest
import torch
from hypothesis.internal.conjecture import providers

from tests.support import tiny
from tests.support.offline import RankPool
from tests.support.server import SMOLLM, Server

# Tests run many processes on few cores, where their threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # bitsandbytes would compile for every shape

# A shell starts background jobs with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# Else it draws from the constants of whichever modules the earlier tests have imported.
providers._get_local_constants = providers.Constants


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each full pass of the garbage collector would visit every imported library again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


def lacking(what):
    """CI has everything, so there a skip would hide a broken set-up."""
    (pytest.fail if os.environ.get("TAILRACE_TEST_ALL") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def program():
    """Finds a program by any of its names."""
    return lambda *names: next(filter(None, map(shutil.which, names)), None) or lacking(names[0])


@pytest.fixture(scope="session")
def pool():
    ranks = RankPool(3)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def tiny_model():
    return tiny.tiny_llama()


@pytest.fixture(scope="session")
def tiny_folder(tiny_model, tmp_path_factory):
    return tiny.save(tiny_model, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_server(tiny_folder):
    """A random Llama over bytes: quick, and its output is full of broken UTF-8."""
    with Server(tiny_folder, "--served-model-name", "tiny") as server:
        yield server


@pytest.fixture(scope="session")
def smollm():
    with Server(SMOLLM) as server:
        yield server
