"""What the API needs to know of the model, read once when the app is built."""

from dataclasses import dataclass

from pydantic import ValidationError
from transformers import AutoTokenizer, TokenizersBackend

from deployments.api.schema import ModelDefaults
from deployments.config import Config
from engine.config import StartupError
from engine.models.files import one_line, read_json
from engine.models.spec import read_spec


@dataclass(frozen=True)
class ModelCard:
    name: str
    # Replicas work together only if this is the same, which it is for the same model and context.
    model_id: str
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    defaults: ModelDefaults


def load_tokenizer(config: Config) -> TokenizersBackend:
    source = config.tokenizer or config.model
    revision = None if config.tokenizer else config.revision
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False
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


def read_model(config: Config) -> tuple[ModelCard, TokenizersBackend]:
    spec = read_spec(config)
    tokenizer = load_tokenizer(config)
    generation = read_json(config, "generation_config.json", required=False)
    try:
        defaults = ModelDefaults.model_validate(
            generation if config.generation_config == "auto" else {}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise StartupError(
            f"generation_config.json: {problem['loc'][0]}: {problem['msg']}; "
            "set generation_config to vllm to ignore it"
        ) from None

    declared = generation.get("eos_token_id", read_json(config, "config.json").get("eos_token_id"))
    candidates = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    eos = sorted({token for token in candidates if token in range(spec.vocab_size)})
    name = config.served_model_name or config.model
    sources = config.model, config.revision, config.tokenizer, config.load_format == "dummy"
    model_id = repr((*sources, spec.max_model_len))
    card = ModelCard(name, model_id, spec.vocab_size, spec.max_model_len, tuple(eos), defaults)
    return card, tokenizer
