"""Loads a model's tokenizer, or says why it cannot be used."""

from huggingface_hub import constants as hub

from deployments.config import Config
from deployments.garbage import collection_paused
from engine.config import StartupError
from engine.models.checkpoints.files import one_line

with collection_paused():
    from transformers import AutoTokenizer, TokenizersBackend


def load_tokenizer(config: Config) -> TokenizersBackend:
    source = config.tokenizer or config.model
    options = config.hub_options
    if config.tokenizer or config.tokenizer_revision:
        options["revision"] = config.tokenizer_revision
    # transformers lists a repository's files without passing `token` on.
    was_off = hub.HF_HUB_DISABLE_IMPLICIT_TOKEN
    hub.HF_HUB_DISABLE_IMPLICIT_TOKEN = was_off or not config.hf_token
    try:
        # Where mistral-common is installed, transformers prefers it to `tokenizers`.
        tokenizer = AutoTokenizer.from_pretrained(source, mistral_format=False, **options)
        if type(tokenizer).__name__ == "MistralCommonBackend":  # the model's files ask for it
            tokenizer = TokenizersBackend.from_pretrained(source, **options)
    except Exception as error:  # each tokenizer class fails in its own way
        raise StartupError(f"cannot load the tokenizer of {source!r}: {one_line(error)}") from error
    finally:
        hub.HF_HUB_DISABLE_IMPLICIT_TOKEN = was_off
    if not isinstance(tokenizer, TokenizersBackend):
        raise StartupError(
            f"the tokenizer {type(tokenizer).__name__} has no `tokenizers` back end; "
            "set tokenizer to a model or folder with a tokenizer.json"
        )
    # transformers converts this file without the tokens that begin and end a text.
    if str(tokenizer.init_kwargs.get("vocab_file")).endswith("tekken.json"):
        tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
        tokenizer.add_bos_token = True  # type: ignore[misc]  # it has a setter
    # With no files to read, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise StartupError(f"{source!r} has no tokenizer files; set tokenizer to one that has")
    return tokenizer
