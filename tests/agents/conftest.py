import pytest

from tests.agents.support import TOOL_LOOP, ScriptedServer

MAX_LEN = 4096


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    with ScriptedServer(tmp_path_factory.mktemp("scripted"), MAX_LEN) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(scripted):
    scripted.says(TOOL_LOOP)
    return scripted
