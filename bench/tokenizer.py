"""Loads a tokenizer on its `tokenizers` back end.

The server loads its own with this too, since the benchmark must count tokens as the server does.
"""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import AutoTokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import cached_file

# Tekken is Mistral's tokenizer. Its older files do not list their special tokens, which are these.
_TEKKEN_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}*{_SMALL}+|[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}+{_SMALL}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Kimi's repositories have their pattern only in their code. It keeps Han characters apart.
_KIMI_CAPITAL, _KIMI_SMALL = (one[:-1] + r"&&[^\p{Han}]]" for one in (_CAPITAL, _SMALL))
_KIMI_PATTERN = r"\p{Han}+|" + "".join(
    rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    for word in (f"{_KIMI_CAPITAL}*{_KIMI_SMALL}+", f"{_KIMI_CAPITAL}+{_KIMI_SMALL}*")
)
_KIMI_PATTERN += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def read_tokenizer(source: str, **options: Any) -> TokenizersBackend:
    """`options` are for `from_pretrained`. Each tokenizer class fails with errors of its own."""
    if not _find(source, "tokenizer.json", options) and (
        tekken := _find(source, "tekken.json", options)
    ):
        return _convert_tekken(Path(tekken), source, options)
    settings = get_tokenizer_config(source, **options)
    wants_fix = settings.get("fix_mistral_regex", True)
    # transformers' own fix goes by the hub's tags, so it misses fine-tunes and needs a network.
    options["fix_mistral_regex"] = False
    if "tokenization_kimi." in str(settings.get("auto_map")):
        ranks = cached_file(source, "tiktoken.model", **options)
        kimi = TokenizersBackend.from_pretrained(source, vocab_file=ranks, **options)
        kimi.backend_tokenizer.pre_tokenizer[0] = _split_by(_KIMI_PATTERN)
        return kimi
    # Where mistral-common is installed, transformers prefers it to `tokenizers`.
    tokenizer = AutoTokenizer.from_pretrained(source, mistral_format=False, **options)
    if type(tokenizer).__name__ == "MistralCommonBackend":  # the model's files ask for it
        tokenizer = TokenizersBackend.from_pretrained(source, **options)
    if not isinstance(tokenizer, TokenizersBackend):
        raise ValueError(f"{type(tokenizer).__name__} has no `tokenizers` back end")
    # With no files to read, transformers builds one that knows only its special tokens.
    has_only_added = len(tokenizer) <= len(tokenizer.added_tokens_decoder)
    if has_only_added and not _find(source, "tokenizer.json", options):
        raise ValueError("it has no tokenizer files")
    if wants_fix and _is_tekken_with_gpt_4s_pattern(backend := tokenizer.backend_tokenizer):
        backend.pre_tokenizer[0] = _split_by(_TEKKEN_PATTERN)
    return tokenizer


def _split_by(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def _find(source: str, name: str, options: dict[str, Any]) -> str | None:
    with suppress(OSError):
        return cached_file(source, name, **options)
    return None


def _convert_tekken(file: Path, source: str, options: dict[str, Any]) -> TokenizersBackend:
    """transformers converts only a file that lists its special tokens, and adds no BOS itself."""
    listed = [{"rank": rank, "token_str": one} for rank, one in enumerate(_TEKKEN_SPECIAL_TOKENS)]
    fields = json.loads(file.read_bytes())
    fields["special_tokens"] = fields.get("special_tokens") or listed
    options = options | {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    with TemporaryDirectory() as folder:
        (complete := Path(folder, "tekken.json")).write_text(json.dumps(fields))
        return TokenizersBackend.from_pretrained(
            source, vocab_file=str(complete), fix_mistral_regex=False, **options
        )


def _is_tekken_with_gpt_4s_pattern(backend: Tokenizer) -> bool:
    """Early conversions to tokenizer.json gave it that pattern in place of its own."""
    # Tekken has its 256 bytes in order, after 1,000 special tokens.
    is_tekken = [backend.id_to_token(1000 + byte) for byte in b"\0a\xff"] == ["Ā", "a", "ÿ"]
    return is_tekken and b"(?i:'s|" in backend.pre_tokenizer.__getstate__()
