from functools import cache

import pytest

from tests.vision.support import FAMILIES, save_checkpoint


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return cache(lambda name: save_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(params=FAMILIES)
def saved(request, checkpoints):
    return checkpoints(request.param)
