"""Ids, special tokens and templates are transformers', whichever file they come from."""

import json
import shutil
import subprocess

import pytest
import transformers

from tailrace.errors import StartupError
from tailrace.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.text.conftest import sentencepiece_tokenizer

TEXTS = ["Hello  world\n", " a <new> b<end>c</s>d <s> e", "<old><image>é🐟 ", "<|endoftext|>x"]


def edit(folder, name, **changes):
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def assert_same(folder):
    ours, theirs = Tokenizer.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
    assert ours.special_tokens == theirs.special_tokens_map
    assert ours.truncation_side == theirs.truncation_side
    return ours


@pytest.fixture
def folder(tmp_path):
    tiny.save_tokenizer(tmp_path / "model")
    return tmp_path / "model"


def test_tokens_that_only_the_settings_list(folder):
    added = {str(tiny.VOCAB): {"content": "<new>", "special": False}}
    edit(
        folder,
        "tokenizer_config.json",
        added_tokens_decoder=added,
        eos_token="<end>",
        extra_special_tokens={"image_token": "<image>"},
        truncation_side="left",
    )
    tokenizer = assert_same(folder)
    assert tokenizer.encode("<new>", False) == [tiny.VOCAB]
    assert tokenizer.special_tokens["image_token"] == "<image>"
    assert tokenizer.size == tiny.VOCAB + 3


def test_the_older_files_and_the_defaults_of_a_class(folder):
    (folder / "tokenizer_config.json").write_text('{"add_prefix_space": true, "bos_token": "<s>"}')
    edit(folder, "config.json", model_type="gpt2")
    edit(folder, "added_tokens.json", **{"<old>": tiny.VOCAB})
    edit(folder, "special_tokens_map.json", bos_token="</s>")
    tokenizer = assert_same(folder)
    assert tokenizer.special_tokens["bos_token"] == "</s>"
    assert tokenizer.special_tokens["eos_token"] == "<|endoftext|>"
    # No file has that token, so the model cannot know it.
    assert (tokenizer.size, tokenizer.role_id("eos_token")) == (tiny.VOCAB + 1, None)


def test_sentencepiece_alone_and_then_beside_a_legacy_file(tmp_path):
    reference = sentencepiece_tokenizer(tmp_path)
    edit(tmp_path, "tokenizer_config.json", tokenizer_class="LlamaTokenizer", chat_template="a")
    assert assert_same(tmp_path).chat_templates == {"default": "a"}
    reference.backend_tokenizer.pre_tokenizer.prepend_scheme = "always"
    reference.save_pretrained(tmp_path)
    edit(tmp_path, "tokenizer_config.json", legacy=False)
    assert_same(tmp_path)


def test_a_class_that_cannot_read_the_vocabulary_is_not_used(folder):
    edit(folder, "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert Tokenizer.load(folder).encode("a b", False) == list(b"a b")


def test_templates(folder):
    def check():
        theirs = transformers.AutoTokenizer.from_pretrained(folder).chat_template
        named = {"default": theirs} if isinstance(theirs, str) else theirs or {}
        assert Tokenizer.load(folder).chat_templates == named

    check()
    edit(folder, "tokenizer_config.json", chat_template=[{"name": "rag", "template": "a"}])
    check()
    (folder / "chat_template.jinja").write_text("")
    check()
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("b")
    check()


def test_remote_code_runs_only_with_trust_and_is_not_kept(folder):
    (folder / "custom.py").write_text(
        "from transformers import TokenizersBackend\n"
        "class Custom(TokenizersBackend):\n"
        "    @classmethod\n"
        "    def convert_to_native_format(cls, **kwargs):\n"
        "        return super().convert_to_native_format(**kwargs) | {'pad_token': '<s>'}\n"
    )
    remote = {"AutoTokenizer": [None, "custom.Custom"]}
    edit(folder, "tokenizer_config.json", tokenizer_class="Custom", auto_map=remote)
    assert Tokenizer.load(folder, trust_remote_code=True).special_tokens["pad_token"] == "<s>"
    assert "pad_token" not in Tokenizer.load(folder).special_tokens


def test_the_cache(folder, tmp_path, monkeypatch):
    def builds(source):
        sizes = []
        assert Tokenizer.load(source, on_wait=sizes.append).encode("a") == [tiny.BOS, 97]
        return sizes == [tiny.VOCAB]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert builds(folder)
    copy = shutil.copytree(folder, tmp_path / "copy")
    for path in copy.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "Popen")
        assert not builds(copy)
    (entry,) = (tmp_path / "cache" / "tailrace" / "tokenizers").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b":97,", b":98,").replace(b": 97,", b": 98,"))
    assert builds(folder)
    assert not builds(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # no folder can be made in a file
    assert builds(folder)


def test_a_damaged_file_is_named(folder):
    path = folder / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(StartupError, match=f"Cannot read {path}"):
        Tokenizer.load(folder)
