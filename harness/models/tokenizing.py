"""Tokenizers of each kind, and the length of a prompt by transformers' own calls."""

from functools import cache
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer, TokenizersBackend

from harness.models.text import SMOLLM

NAMES = [
    "openai-community/gpt2",
    SMOLLM,
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
    "byte-fallback",
]
TEMPLATE = "{{ bos_token }}[INST] {{ messages[0].content | trim }} [/INST]"


def _trained(across_words):
    """Llama 2's pipeline, with merges learnt from Python's manual."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(spaces)
    if not across_words:
        backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    special = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    lines = [" ".join(line.split()) for text in topics.values() for line in text.splitlines()]
    backend.train_from_iterator(lines, BpeTrainer(vocab_size=3000, special_tokens=special))
    backend.pre_tokenizer = None
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return TokenizersBackend(tokenizer_object=backend, bos_token="<s>", chat_template=TEMPLATE)


@cache
def tokenizer_of(name):
    if "/" in name:
        return AutoTokenizer.from_pretrained(name)
    return _trained(across_words=name == "merges across words")


def as_served(tokenizer, texts, chat=False):
    if not chat:
        return tokenizer(texts, verbose=False).input_ids
    chats = [[{"role": "user", "content": text}] for text in texts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
