"""all-MiniLM-L6-v2 from a request's body to its reply, against sentence-transformers."""

import numpy as np

from harness.models.embedding import MINILM, sentence_transformer, texts_of
from tests.pipeline import Pipeline


def test_vectors_equal_sentence_transformers():
    texts = [*texts_of(12, 20), *texts_of(2, 400, seed=5), "", " \n"]
    reply = (
        Pipeline(MINILM)
        .client()
        .embeddings.create(model=MINILM, input=texts, extra_body={"truncate_prompt_tokens": -1})
    )
    model = sentence_transformer(MINILM)
    lengths = list(map(len, model.tokenizer(texts, truncation=True).input_ids))
    assert (reply.usage.prompt_tokens, max(lengths)) == (sum(lengths), 256)
    np.testing.assert_allclose(
        [one.embedding for one in reply.data], model.encode(texts), atol=1e-4
    )
