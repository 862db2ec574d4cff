"""Published checkpoints over HTTP, against sentence-transformers and under LangChain."""

import cohere
import numpy as np
import pytest
from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.server import Server

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "A tailrace carries water away from a mill's wheel.",
    "Berlin is well known for its museums.",
    "Berlin has a population of about 3.7 million inhabitants.",
    "  Ünïcode, 中文 and 🙂 [SEP] stay as they are.\n",
    "The council met on Monday and voted to repair the old mill before winter. " * 50,
]
TRUNCATE = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def embedder():
    with Server(EMBEDDER) as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with Server(RERANKER) as server:
        yield server


def test_embeddings(embedder):
    reply = embedder.openai.embeddings.create(model=EMBEDDER, input=DOCUMENTS, extra_body=TRUNCATE)
    wanted = SentenceTransformer(EMBEDDER, device="cpu").encode(DOCUMENTS)
    assert_allclose(np.array([each.embedding for each in reply.data]), wanted, atol=1e-5)


def test_scores(reranker):
    reply = reranker.http.post("/score", json={"text_1": QUERY, "text_2": DOCUMENTS} | TRUNCATE)
    wanted = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, each) for each in DOCUMENTS])
    assert_allclose([each["score"] for each in reply.json()["data"]], wanted, atol=1e-4)
    refusal = reranker.http.post("/v1/embeddings", json={"input": "a"})
    assert "is a cross-encoder" in refusal.json()["error"]["message"]


def test_langchain_retrieves_and_reranks(embedder, reranker):
    embeddings = OpenAIEmbeddings(
        model=EMBEDDER,
        base_url=f"{embedder.url}/v1",
        api_key="unused",
        check_embedding_ctx_length=False,  # or it sends the ids of OpenAI's tokenizer
    )
    found = InMemoryVectorStore.from_texts(DOCUMENTS[:4], embeddings).similarity_search(QUERY, 2)
    assert [each.page_content for each in found] == [DOCUMENTS[2], DOCUMENTS[1]]
    client = cohere.ClientV2("unused", base_url=reranker.url)
    (best,) = CohereRerank(client=client, model=RERANKER, top_n=1).compress_documents(
        found[::-1], QUERY
    )
    assert best.page_content == DOCUMENTS[2]
    assert best.metadata["relevance_score"] > 5
