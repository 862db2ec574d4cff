import io
from pathlib import Path

import pytest
import sentencepiece
import transformers

from tests.support.server import GPT2


def sentencepiece_tokenizer(folder):
    """Llama 2's kind of tokenizer, trained on a file of the standard library."""
    model = io.BytesIO()
    corpus = Path(io.__file__).with_name("argparse.py").read_text()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return transformers.LlamaTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session", params=["byte-level", "byte-fallback", "unigram"])
def tokenizer_folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer") / request.param
    folder.mkdir()
    if request.param == "byte-fallback":
        reference = sentencepiece_tokenizer(folder)
    else:
        name = GPT2 if request.param == "byte-level" else "google-t5/t5-small"
        reference = transformers.AutoTokenizer.from_pretrained(name)
    reference.save_pretrained(folder)
    return folder
