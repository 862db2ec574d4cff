"""What the cache can stand in for when the hub fails."""

import pytest

from tailrace.config import EngineSettings
from tailrace.errors import StartupError
from tailrace.loading import hub


@pytest.mark.parametrize(
    "weights", [["model.safetensors"], ["quantize_config.json", "gptq_model-4bit.safetensors"]]
)
def test_a_download_that_was_cut_off_gives_its_cause(weights, tmp_path, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(28, "No space left on device")

    (config := tmp_path / "config.json").touch()
    monkeypatch.setattr(hub.hub, "try_to_load_from_cache", lambda *_, **__: str(config))
    monkeypatch.setattr(hub.hub, "model_info", fill_the_disk)
    with pytest.raises(StartupError, match="No space left"):
        hub.fetch_model("some/model", EngineSettings())
    for name in weights:
        (tmp_path / name).touch()
    assert hub.fetch_model("some/model", EngineSettings()) == tmp_path
