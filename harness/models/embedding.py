"""Tiny embedding models and classifiers, and sentence-transformers' answers for them."""

import json
import random

import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from harness.models.text import TINY, save_shaken

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
_WORDS = "The loom weaves a Cloth of many threads, Zürich 织布机 🦙 and [SEP] 1066!".split()  # noqa: SIM905


def texts_of(count, most_words, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS, k=rng.randint(1, most_words))) for _ in range(count)]


def write_json(file, fields):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(fields))


def save_embedder(
    folder, family="bert", pooling=None, modules=("Normalize",), tokenizer=MINILM, **changes
):
    """`modules` follow the pooling. Without `pooling`, it has no sentence-transformers files."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    sizes = TINY | {"vocab_size": len(tokenizer), "hidden_size": 48, "pad_token_id": 0}
    save_shaken(AutoModel.from_config(AutoConfig.for_model(family, **sizes | changes)), folder)
    tokenizer.save_pretrained(folder)
    if pooling is None:
        return str(folder)
    kinds = ["Transformer", "Pooling", *modules]
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds[1:], 1))]
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 48} | pooling)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 100})
    return str(folder)


def save_classifier(folder, family, tokenizer, kind=AutoModelForSequenceClassification, **changes):
    """`tokenizer` is a loaded one. Returns the model, which has one label unless told otherwise."""
    torch.manual_seed(0)
    sizes = TINY | {"vocab_size": len(tokenizer), "hidden_size": 48, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **sizes | {"num_labels": 1} | changes)
    save_shaken(model := kind.from_config(config).eval(), folder)
    tokenizer.save_pretrained(folder)
    return model


def cross_encoder(name):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(name), device="cpu", model_kwargs={"dtype": torch.float32})


def sentence_transformer(name):
    # Imported late, because it takes seconds.
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
