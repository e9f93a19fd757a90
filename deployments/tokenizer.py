"""Loads a model's tokenizer, or says why it cannot be used."""

from deployments.config import Config
from deployments.garbage import collection_paused
from engine.config import StartupError
from engine.models.files import one_line

with collection_paused():
    from transformers import AutoTokenizer, TokenizersBackend


def load_tokenizer(config: Config) -> TokenizersBackend:
    source = config.tokenizer or config.model
    revision = None if config.tokenizer else config.revision
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=config.trust_remote_code
        )
    except Exception as error:  # each tokenizer class fails in its own way
        raise StartupError(f"cannot load the tokenizer of {source!r}: {one_line(error)}") from error
    if not isinstance(tokenizer, TokenizersBackend):
        raise StartupError(
            f"the tokenizer {type(tokenizer).__name__} has no `tokenizers` back end; "
            "set tokenizer to a model or folder with a tokenizer.json"
        )
    # With no files to read, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise StartupError(f"{source!r} has no tokenizer files; set tokenizer to one that has")
    return tokenizer
