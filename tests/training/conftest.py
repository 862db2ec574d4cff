import pytest

from tests.support import tiny
from tests.support.server import Server
from tests.training.support import KEY, post, retrained


@pytest.fixture(scope="package")
def new_model():
    return retrained(tiny.tiny_llama())


@pytest.fixture(scope="package")
def new_folder(new_model, tmp_path_factory):
    """As a trainer saves it, with no tokenizer."""
    new_model.save_pretrained(folder := tmp_path_factory.mktemp("retrained"))
    return folder


@pytest.fixture(scope="package")
def admin_server(tiny_folder):
    flags = "--enable-admin", "--api-key", KEY, "--logprobs-mode", "processed_logprobs"
    with Server(tiny_folder, *flags) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture
def server(admin_server, tiny_folder, monkeypatch):
    """Awake, and on the tiny model."""
    monkeypatch.setenv("TAILRACE_API_KEY", KEY)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    post(admin_server, "/update_weights_from_disk", model_path=str(tiny_folder))
    post(admin_server, "/wake_up")
    post(admin_server, "/resume")
    return admin_server
