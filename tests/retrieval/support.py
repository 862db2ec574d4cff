"""Checkpoints as sentence-transformers saves them, and a service in this process."""

import numpy as np
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from tailrace.api.http.body import validate
from tailrace.api.retrieval import offline
from tailrace.api.retrieval.embeddings import EmbeddingRequest
from tailrace.api.retrieval.scores import ScoreRequest
from tailrace.generation.defaults import Defaults
from tailrace.generation.service import Service
from tailrace.loading.sentence_transformers import read_pooling
from tailrace.loading.served import Served
from tailrace.text.tokenizer import Tokenizer
from tests.retrieval.checkpoints import WIDTH, save_model
from tests.retrieval.engine import serve
from tests.support.offline import Offline


def save_embedder(folder, family, modes=None, after=(), include_prompt=True, **options):
    """Returns sentence-transformers' model, read back from the folder."""
    transformer = Transformer(str(save_model(folder / "plain", family)), max_seq_length=160)
    modes = modes or ("lasttoken" if family == "qwen3" else "mean")
    modules = [transformer, Pooling(WIDTH, modes, include_prompt), *after]
    SentenceTransformer(modules=modules, device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return SentenceTransformer(str(folder), device="cpu")


class Pooled:
    """A Service on an Offline engine. transformers builds the tokenizer here, which is quicker."""

    def __init__(self, folder, engine=None, **settings):
        self.engine = engine = engine or Offline(folder, **settings)
        built = transformers.AutoTokenizer.from_pretrained(folder)
        typed = "token_type_ids" in built.model_input_names
        tokenizer = Tokenizer(built.backend_tokenizer, {}, gives_token_types=typed)
        self.service = Service(
            model="tiny",
            settings=engine.settings,
            served=Served("tiny", folder, {}, folder),
            tokenizer=tokenizer,
            defaults=Defaults({}, None, frozenset(), None),
            grammars=None,
            pooling=read_pooling(folder, engine.settings),
            info=engine.ready,
            engine=engine.engine,
        )

    def embed(self, texts, **options):
        body = validate({"input": texts} | options, EmbeddingRequest)
        return body.embeddings(self.service, self._vectors(body))

    def score(self, queries, documents, **options):
        body = validate({"queries": queries, "documents": documents} | options, ScoreRequest)
        return np.array(body.scores(self.service, self._vectors(body)))

    def _vectors(self, body):
        self.service.engine = self.engine.engine
        return serve(self.engine, lambda: offline.pooled(self.service, body))[0]
