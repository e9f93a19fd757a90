"""Tokenizers that need more than transformers does: Mistral's in each form, and Kimi's."""

import base64
import json
import random
import shutil
from pathlib import Path

import pytest
import tiktoken
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.auto import tokenization_auto

from bench.tokenizer import _KIMI_PATTERN
from bench.workload import counting
from deployments.config import Config
from deployments.preprocessing import load_tokenizer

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


def save_tekken(folder, **fields):
    """Its pattern cuts a word before a capital, so only another pattern can give the token "aB"."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"aB"]
    vocabulary = [{"token_bytes": base64.b64encode(one).decode()} for one in pieces]
    sizes = {"default_vocab_size": 1000 + len(pieces), "default_num_special_tokens": 1000}
    config = {"pattern": r"\p{Lu}?\p{Ll}+|.", "version": "v7"} | sizes
    (folder / "tekken.json").write_text(
        json.dumps({"config": config, "vocab": vocabulary} | fields)
    )
    (folder / "config.json").write_text('{"model_type": "mistral3"}')


SPECIALS = ["<unk>", "<s>", "</s>", "[INST]"]
LISTED = {"special_tokens": [{"rank": at, "token_str": one} for at, one in enumerate(SPECIALS)]}
A, B = 1000 + ord("a"), 1000 + ord("B")


@pytest.mark.parametrize("fields", [{}, LISTED], ids=["older", "newer"])
def test_tekken_json_is_enough(load, fields, tmp_path):
    save_tekken(tmp_path, **fields)
    tokenizer = load(tmp_path)
    assert (tokenizer.encode("[INST]aB"), tokenizer.eos_token_id) == ([1, 3, A, B], 2)


@pytest.mark.parametrize(
    ("fields", "expected"), [({}, [A, B]), ({"fix_mistral_regex": False}, [1256])]
)
def test_a_tekken_that_was_converted_with_gpt_4s_pattern_gets_its_own(
    load, fields, expected, tmp_path
):
    save_tekken(tmp_path, **LISTED)
    backend = TokenizersBackend.from_pretrained(tmp_path).backend_tokenizer
    backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    assert backend.encode("aB").ids == [1256]
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(fields))
    assert load(tmp_path).encode("aB", add_special_tokens=False) == expected


@pytest.mark.parametrize("tokenizer_class", [None, "LlamaTokenizerFast", "MistralCommonBackend"])
def test_with_the_package_itself(load, tokenizer_class, tmp_path):
    package = Path(pytest.importorskip("mistral_common").__file__).parent
    shutil.copy(package / "data" / "tekken_240911.json", tmp_path / "tekken.json")
    describe_as_mistral(tmp_path, tokenizer_class)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert not isinstance(theirs, TokenizersBackend)
    assert load(tmp_path).backend_tokenizer.encode(TEXT).ids == theirs.encode(TEXT)


def test_kimis_tokenizer_equals_tiktoken_and_runs_no_code_of_its_repository(load, tmp_path):
    """Every pair of bytes in the alphabet is a token, so any other cut gives other ids."""
    letters, rng = "aBcé'sT 1\n.汉字あ", random.Random(0)
    alphabet = sorted(set(letters.encode()))
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [bytes([first, second]) for first in alphabet for second in alphabet]
    ranks, first = {piece: rank for rank, piece in enumerate(pieces)}, len(pieces)
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for piece, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {"[BOS]": first, "[EOS]": first + 1, "<|im_end|>": first + 4}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            at: {"content": one, "special": True} for one, at in added.items()
        },
    }
    settings |= {"bos_token": "[BOS]", "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs = tiktoken.Encoding(
        "", pat_str=_KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=added
    )
    ours = load(tmp_path)
    assert ours.eos_token_id == first + 1
    assert ours.tokenize("aB汉a") == ["a", "B", "æ", "±ī", "a"]
    for _ in range(200):
        text = "".join(rng.choices([*letters, "<|im_end|>"], k=12))
        assert ours.encode(text) == theirs.encode(text, allowed_special="all"), text
