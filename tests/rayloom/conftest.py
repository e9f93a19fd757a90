import pytest
from transformers import AutoTokenizer

from harness.models.embedding import MINILM, save_classifier, save_embedder
from tests.pipeline import Pipeline
from tests.rayloom.in_process import llm_of


@pytest.fixture(scope="package")
def adapter_folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("links"))


@pytest.fixture(scope="package")
def pipeline(small_model, adapter_folder):
    return Pipeline(small_model.name, keys={"lora_dir": adapter_folder})


@pytest.fixture
def llm(pipeline, adapter_folder):
    with llm_of(pipeline, adapter_folder=adapter_folder) as llm:
        yield llm


@pytest.fixture(scope="package")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    return Pipeline(save_embedder(folder, pooling={"pooling_mode_mean_tokens": True}))


@pytest.fixture(scope="package")
def ranker(tmp_path_factory):
    """Its pipeline, its model and its tokenizer."""
    folder, tokenizer = tmp_path_factory.mktemp("ranker"), AutoTokenizer.from_pretrained(MINILM)
    model = save_classifier(folder, "bert", tokenizer)
    return Pipeline(folder), model, tokenizer
