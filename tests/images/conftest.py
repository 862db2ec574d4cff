import json

import pytest

from tailrace.config import EngineSettings
from tailrace.loading.hub import fetch_model
from tests.images.support import web_server
from tests.support.server import Server
from tests.vision.support import TEMPLATE, save_checkpoint


@pytest.fixture(scope="session")
def listed():
    with web_server("127.0.0.1") as server:
        yield server


@pytest.fixture(scope="session")
def unlisted():
    with web_server("127.0.0.2") as server:
        yield server


@pytest.fixture(scope="session")
def tiny_vlm_folder(tmp_path_factory):
    """For what needs no real weights: SmolVLM takes seconds for each image."""
    folder = save_checkpoint("qwen3_vl", tmp_path_factory.mktemp("qwen3_vl")).folder
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def tiny_vlm(tiny_vlm_folder):
    with Server(tiny_vlm_folder) as server:
        yield server


@pytest.fixture(scope="session")
def smolvlm_folder(tmp_path_factory):
    """The real SmolVLM, with one tile for an image in place of 17."""
    folder = tmp_path_factory.mktemp("smolvlm")
    for file in fetch_model("HuggingFaceTB/SmolVLM-256M-Instruct", EngineSettings()).iterdir():
        if file.name == "preprocessor_config.json":
            config = json.loads(file.read_text()) | {"do_image_splitting": False}
            (folder / file.name).write_text(json.dumps(config))
        else:
            (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="session")
def smolvlm(smolvlm_folder):
    flags = "--limit-mm-per-prompt.image", 20, "--allowed-media-domains", "127.0.0.1"
    with Server(smolvlm_folder, *flags, "--max-model-len", 1024) as server:
        yield server
