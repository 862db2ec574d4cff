import os
import shutil

import pytest

from tests.deploy.cluster import can_make_namespaces


def lacking(what):
    """CI has everything, so there a skip would hide a broken set-up."""
    (pytest.fail if os.environ.get("TAILRACE_TEST_ALL") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def program():
    return lambda name: shutil.which(name) or lacking(f"the program {name}")


@pytest.fixture(scope="session")
def namespaces():
    if not can_make_namespaces():
        lacking("root and iproute2, to keep Ray inside network namespaces")
