import pytest

from tests.conftest import lacking
from tests.deploy.cluster import can_make_namespaces


@pytest.fixture(scope="session")
def namespaces():
    if not can_make_namespaces():
        lacking("root and iproute2, to keep Ray inside network namespaces")
