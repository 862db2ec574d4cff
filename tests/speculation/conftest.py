import pytest

from tests.speculation.support import save_pair


@pytest.fixture(scope="package")
def pair(tmp_path_factory):
    """The folders of a model and of its draft model."""
    return save_pair(tmp_path_factory.mktemp("pair"))


@pytest.fixture(scope="package", params=["ngram", "model"])
def speculate(request, pair):
    return "ngram" if request.param == "ngram" else str(pair[1])
