import pytest

from tests.conftest import lacking
from tests.deploy.cluster import can_make_namespaces
from tests.lora.support import save_adapter
from tests.vision.support import TEMPLATE, save_checkpoint


@pytest.fixture(scope="session")
def ray_model(tmp_path_factory):
    """A model that takes images, with an adapter in its folder `tuned`."""
    saved = save_checkpoint("qwen3_vl", tmp_path_factory.mktemp("ray_model"))
    (saved.folder / "chat_template.jinja").write_text(TEMPLATE)
    save_adapter(saved.model, saved.folder / "tuned", target_modules=["q_proj", "down_proj"])
    return saved.folder


@pytest.fixture(scope="session")
def namespaces():
    if not can_make_namespaces():
        lacking("root and iproute2, to keep Ray inside network namespaces")
