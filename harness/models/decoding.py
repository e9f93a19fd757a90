"""One tokenizer of each kind, strategies for ids, and one-shot decoding to compare with."""

import re
from functools import cache

from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from harness.models.text import SMOLLM
from postprocess.vocabulary import Vocabulary

KINDS = ["byte-level", "byte-fallback", "metaspace"]
FRAGMENTS = [
    " the",
    "a",
    "b",
    "ab",
    " ",
    "\n",
    "é",
    "日本語",
    "🦜",
    "👩‍👩‍👧",
    "\ufffd",
    "<tool>",
    ".",
]


def _byte_fallback():
    """Llama 2's pipeline over a small vocabulary."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "t", "h", "e", "é", "本", "\ufffd", "ab", "▁t", "he", "▁the", "▁▁"]
    merges = [("a", "b"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


@cache
def vocabulary_of(kind):
    hub_names = {"byte-level": SMOLLM, "metaspace": "google-t5/t5-small"}
    tokenizer = (
        Tokenizer.from_pretrained(hub_names[kind]) if kind in hub_names else _byte_fallback()
    )
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    return Vocabulary(tokenizer.to_str())


def encode(kind, text):
    return vocabulary_of(kind).tokenizer.encode(text, add_special_tokens=False).ids


def ids_of_text(kind):
    pieces = st.lists(st.sampled_from([*FRAGMENTS, "<s>", "</s>"]), max_size=8)
    return pieces.map(lambda parts: encode(kind, "".join(parts)))


def any_ids(kind):
    """Runs of text, cut anywhere, among single bytes, any tokens and ids that do not exist."""
    size = vocabulary_of(kind).tokenizer.get_vocab_size()
    cut = st.builds(
        lambda ids, a, b: ids[a:b], ids_of_text(kind), st.integers(0, 3), st.integers(1, 12)
    )
    loose = st.one_of(st.integers(0, 270), st.integers(0, size - 1), st.integers(size, size + 9))
    return st.lists(cut | st.lists(loose, max_size=4), max_size=5).map(
        lambda runs: [token for run in runs for token in run]
    )


def in_context(kind, prompt, output, skip_special_tokens=True):
    decode = vocabulary_of(kind).tokenizer.decode
    before, after = (decode(ids, skip_special_tokens) for ids in (prompt, prompt + output))
    assert after.startswith(before)
    return after[len(before) :]


def after_any_text(kind, output, skip_special_tokens=True):
    """The output's text in the middle of a document, with Python's handling of invalid bytes."""
    if kind != "byte-fallback":
        return in_context(kind, encode(kind, "a"), output, skip_special_tokens)
    # This decoder replaces a whole run of bytes if one is invalid, so it cannot be the judge.
    raw = b""
    for spelling in map(vocabulary_of(kind).tokenizer.id_to_token, output):
        if spelling is None or (skip_special_tokens and spelling in ("<s>", "</s>")):
            continue
        is_byte = re.fullmatch("<0x..>", spelling)
        raw += bytes.fromhex(spelling[3:5]) if is_byte else spelling.replace("▁", " ").encode()
    return raw.decode(errors="replace")
