"""Models whose files are unusual or damaged, as the app's builder finds them."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend

from deployments.app import plan
from deployments.config import Config
from deployments.server_folder import ServerFolder
from engine.config import StartupError
from harness.models.text import save_tiny
from tests.pipeline import Pipeline

ITEMS = [f"<{level}_{code}>" for level in "abc" for code in range(8)]


@pytest.mark.parametrize("items_are", ["plain", "added", "special"])
def test_a_vocabulary_needs_no_word(tmp_path, items_are):
    tokens = ["<unk>", "<eos>", *ITEMS]
    reference = save_tiny(tmp_path, "llama", vocab_size=len(tokens), max_position_embeddings=1024)
    plain = tokens if items_are == "plain" else tokens[:2]
    backend = Tokenizer(models.WordLevel({one: at for at, one in enumerate(plain)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = TokenizersBackend(tokenizer_object=backend, unk_token="<unk>", eos_token="<eos>")
    tokenizer.add_tokens(tokens[len(plain) :], special_tokens=items_are == "special")
    tokenizer.save_pretrained(tmp_path)

    prompt, pipeline = "<a_1> <b_2> <c_3>", Pipeline(tmp_path)
    ids = tokenizer.encode(prompt)
    body = {"prompt": prompt, "max_tokens": 9, "temperature": 0, "ignore_eos": True}
    [choice] = pipeline.ask(**body, skip_special_tokens=False)["choices"]
    assert prompt + choice["text"] == tokenizer.decode(ids + reference.greedy(ids, 9))


@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("config.json", "[]", "cannot read config.json: it is not a JSON object"),
        ("generation_config.json", "[]", "cannot read generation_config.json: it is not a JSON"),
        ("tokenizer.json", '{"model": ', "cannot read tokenizer.json: Expecting value"),
        ("tokenizer_config.json", "", "cannot read tokenizer_config.json: Expecting value"),
        ("model.safetensors.index.json", json.dumps({"weight_map": {"a": 1}}), "has no 1"),
    ],
    ids=lambda value: value[:22],
)
def test_a_damaged_file_is_named(small_model, tmp_path, file, text, named):
    folder = shutil.copytree(small_model.name, tmp_path / "model")
    (folder / file).write_text(text)
    with pytest.raises(StartupError, match=named):
        plan([Config(model=str(folder), device="cpu")], ServerFolder(tmp_path))
