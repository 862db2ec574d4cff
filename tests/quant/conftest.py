import os

import pytest

from tests.support.offline import RankPool

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # bitsandbytes would compile for every shape


@pytest.fixture(scope="package")
def pool():
    ranks = RankPool(3)
    yield ranks
    ranks.close()
