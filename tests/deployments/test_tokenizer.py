"""Mistral's tokenizer, for which transformers prefers mistral-common where that is installed."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer, TokenizersBackend
from transformers.models.auto import tokenization_auto

from bench.workload import counting
from deployments.config import Config
from deployments.tokenizer import load_tokenizer

TEXT = "Hello, 12 wörlds"


@pytest.fixture(params=["the server", "the benchmark"])
def load(request):
    if request.param == "the server":
        return lambda folder: load_tokenizer(Config(model=str(folder)))
    return lambda folder: counting.load_tokenizer(str(folder), False)


def describe_as_mistral(folder, tokenizer_class):
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))


class MistralCommonBackend:
    @classmethod
    def from_pretrained(cls, *_, **__):
        return cls()


@pytest.mark.parametrize("tokenizer_class", ["LlamaTokenizerFast", "MistralCommonBackend"])
def test_with_a_stand_in_for_the_package(load, tokenizer_class, small_model, tmp_path, monkeypatch):
    shutil.copy(Path(small_model.name) / "tokenizer.json", tmp_path)
    describe_as_mistral(tmp_path, tokenizer_class)
    name = MistralCommonBackend.__name__
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", name)
    monkeypatch.setitem(tokenization_auto.REGISTERED_TOKENIZER_CLASSES, name, MistralCommonBackend)
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.resolve_mistral_format",
        lambda *_, **__: (True, None),
    )
    assert isinstance(AutoTokenizer.from_pretrained(tmp_path), MistralCommonBackend)
    assert load(tmp_path).backend_tokenizer.encode(TEXT).ids == small_model.tokenizer.encode(TEXT)


@pytest.mark.parametrize("tokenizer_class", [None, "LlamaTokenizerFast", "MistralCommonBackend"])
def test_with_the_package_itself(load, tokenizer_class, tmp_path):
    package = Path(pytest.importorskip("mistral_common").__file__).parent
    shutil.copy(package / "data" / "tekken_240911.json", tmp_path / "tekken.json")
    describe_as_mistral(tmp_path, tokenizer_class)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert not isinstance(theirs, TokenizersBackend)
    assert load(tmp_path).backend_tokenizer.encode(TEXT).ids == theirs.encode(TEXT)
