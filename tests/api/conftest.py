from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.server import Server


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A tiny model whose template knows tools and thoughts, and whose markers are special."""
    folder = tiny.save(tiny.tiny_llama(eos_token_id=[tiny.EOS, 0]), tmp_path_factory.mktemp("chat"))
    tiny.save_tokenizer(folder, ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    (folder / "chat_template.jinja").write_text(Path(__file__).with_name("chat.jinja").read_text())
    return folder


@pytest.fixture(scope="session")
def chat_server(chat_folder):
    with Server(chat_folder) as server:
        yield server
