"""Model folders with no weights, shaped as SmolLM2, Llama 3.2 1B, Llama 3.1 8B or one layer."""

import json
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from harness.models.shapes import save_config
from harness.models.text import SMOLLM

SHAPES = ("one-layer", "135m", "1b", "8b")


def save_shape(name: str, folder: Path) -> str:
    config = AutoConfig.from_pretrained(
        save_config(name, folder, architectures=["LlamaForCausalLM"])
    )
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    # Random weights sample any id, and one without text would spare a server its detokenizing.
    tokenizer = json.loads((file := folder / "tokenizer.json").read_bytes())
    words = tokenizer["model"]["vocab"]
    words |= {f"Ġword{number}": number for number in range(len(words), config.vocab_size)}
    file.write_text(json.dumps(tokenizer))
    return str(folder)
