"""Model folders with no weights, in the shapes of SmolLM2, Llama 3.2 1B and Llama 3.1 8B."""

import json
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig

from tests.models import SMOLLM

_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "135m": (30, 576, 1536, 9, 3, 49152, True),
    "1b": (16, 2048, 8192, 32, 8, 128256, True),
    "8b": (32, 4096, 14336, 32, 8, 128256, False),
}


def save_shape(name: str, folder: Path) -> str:
    config = LlamaConfig(
        **dict(zip(_KEYS, SHAPES[name], strict=True)),
        architectures=["LlamaForCausalLM"],
        max_position_embeddings=8192,
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    # Random weights sample any id, and one without text would spare a server its detokenizing.
    tokenizer = json.loads((file := folder / "tokenizer.json").read_bytes())
    words = tokenizer["model"]["vocab"]
    words |= {f"Ġword{number}": number for number in range(len(words), config.vocab_size)}
    file.write_text(json.dumps(tokenizer))
    return str(folder)
