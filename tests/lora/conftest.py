import pytest

from tests.lora.support import STYLES, save_adapter


@pytest.fixture(scope="package")
def adapters(tiny_model, tmp_path_factory):
    """For the tiny Llama: the PEFT model of each folder."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in STYLES]
    return {
        folder: save_adapter(tiny_model, folder, seed, safe_serialization=seed != 3, **style)
        for seed, (folder, style) in enumerate(zip(folders, STYLES, strict=True))
    }
