from tailrace.cli.batch.job import Job
from tailrace.config import EngineSettings


def test_an_edit_to_a_file_that_a_flag_names_makes_another_job(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = EngineSettings(chat_template="~/chat.jinja", generation_config=str(tmp_path))

    def job(template, defaults):
        (tmp_path / "chat.jinja").write_text(template)
        (tmp_path / "generation_config.json").write_text(defaults)
        return Job.of({1: b"{}"}, str(tiny_folder), settings, {})

    first = job("a", "{}")
    assert job("a", "{}") == first
    assert first.difference(str(job("b", "{}"))) == "other flags"
    assert first.difference(str(job("a", '{"top_k": 1}'))) == "other flags"
