"""Reads and checks a model once, when the app is built, so that no replica fails on it later."""

import contextlib
import hashlib
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deployments.config import Config
from deployments.folder_digests import folder_digests
from deployments.garbage import collection_paused
from deployments.log import log
from deployments.preprocessing import load_preprocessing, load_tokenizer, why_text_only
from engine.config import LoraModule, StartupError
from engine.messages import Adapter
from engine.models.checkpoints.files import MissingFile, model_file, one_line, read_json
from postprocess.markup.formats import CALL_FORMATS, REASONING_FORMATS
from postprocess.markup.message import calls_in
from preprocess.card import EmbeddingCard, ModelCard, NamedCatalogue
from preprocess.catalogues.files import read_batches
from preprocess.catalogues.rows import CatalogueError, Rows, Speller
from preprocess.chat.dialect import ChatTemplate, Dialect, find_dialect, uses_response_template
from preprocess.config import CatalogueFile
from preprocess.families.family import VisionFamily
from preprocess.fields import ModelDefaults
from preprocess.prompts import RESERVED_TEMPLATE_VARIABLES, PromptEncoder, PromptError

with collection_paused():
    from jinja2 import TemplateSyntaxError
    from transformers import TokenizersBackend
    from transformers.utils.chat_parsing import ResponseParser
    from transformers.utils.chat_template_utils import render_jinja_template

    from engine.embedding.recipe import gives_embeddings, read_recipe
    from engine.layers.adapters import MatrixShape
    from engine.models.checkpoints.config import read_config_fields
    from engine.models.draft import draft_config
    from engine.models.heads import plan_head
    from engine.models.info import ModelInfo, read_info
    from engine.models.loading import adapter_shapes
    from engine.models.peft import CONFIG_FILE, PeftAdapter

_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json", "tekken.json", "config.json"
_GENERATION_CONFIG = "generation_config.json"
# transformers' rules on which tokens may come, of which Rayloom has none. Each does nothing if it
# is empty, zero, or the value here.
_UNSUPPORTED = {"typical_p": 1, "encoder_repetition_penalty": 1} | dict.fromkeys(
    (
        *("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings"),
        *("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"),
        *("forced_bos_token_id", "exponential_decay_length_penalty"),
    )
)
_IDENTIFYING_KEYS = (
    *("model", "revision", "tokenizer", "tokenizer_revision"),
    *("dtype", "kv_cache_dtype", "quantization", "hf_overrides"),
)


def pinned(config: Config) -> Config:
    """Every revision of the hub becomes a commit.

    Replicas start at any time, and after a push a new one would load other weights.
    """

    def commit(name: str, revision: str | None, *files: str) -> str | None:
        if Path(name).is_dir() or Path(name).is_absolute():
            if revision:
                log.warning("The revision %r has no effect, as %s is a folder.", revision, name)
            return None
        location = config.model_copy(update={"model": name, "revision": revision})
        for file in files[:-1]:
            with contextlib.suppress(MissingFile):
                return model_file(location, file).parent.name
        # The hub's cache keeps each commit's files in a folder of that name.
        return model_file(location, files[-1]).parent.name

    changes: dict[str, object] = {"revision": commit(config.model, config.revision, "config.json")}
    if config.tokenizer or config.tokenizer_revision:
        source = config.tokenizer or config.model
        changes["tokenizer_revision"] = commit(source, config.tokenizer_revision, *_TOKENIZER_FILES)
    if (draft := config.speculative_config) and draft.model:
        revision = commit(draft.model, draft.revision, "config.json")
        changes["speculative_config"] = draft.model_copy(update={"revision": revision})
    changes["lora_modules"] = [
        one.model_copy(update={"revision": commit(one.path, one.revision, CONFIG_FILE)})
        for one in config.lora_modules
    ]
    return config.model_copy(update=changes)


def read_model(config: Config) -> tuple[ModelCard, TokenizersBackend]:
    if gives_embeddings(config):
        return _read_embedding_model(config)
    if config.pooler_config:
        raise StartupError("pooler_config is for embeddings; set runner to pooling to get those")
    info = read_info(config)
    # These refuse a wrong one before any engine starts.
    draft_config(config, info)
    plan_head(config, info)
    tokenizer = load_tokenizer(config)
    candidates = [*_read_eos_token_ids(config), tokenizer.eos_token_id]
    eos = sorted({token for token in candidates if token in range(info.vocab_size)})
    encoder, family = load_preprocessing(config, tokenizer)
    _check_chat_settings(config, encoder.response_template)
    if text_only := why_text_only(config, info):
        log.info("The model takes no images here: %s.", text_only)
    # An engine has no room for a larger image than its own settings allow.
    largest_image = [family.spec.max_patches] if family and family.options else []
    if family and family.options:
        log.info("An image has at most %d tokens, by mm_processor_kwargs.", *largest_image)
    shapes, template = _adapter_shapes(config, info), _read_chat_template(config)
    card = ModelCard(
        name=config.model_names[0],
        **_identity(config, info.max_model_len, *largest_image),
        vocab_size=info.vocab_size,
        max_model_len=info.max_model_len,
        eos_token_ids=tuple(eos),
        defaults=_read_defaults(config, info.vocab_size),
        vision=family.spec if family else None,
        why_text_only=text_only,
        adapter_shapes=shapes,
        adapters={one.name: _read_adapter(config, one, shapes) for one in config.lora_modules},
        chat_template=template,
        dialect=(dialect := read_dialect(config, encoder, template, family)),
        catalogues={
            name: _check_catalogue(config, name, file, encoder.speller(eos))
            for name, file in config.catalogues.items()
        },
    )
    if not (card.chat_template or tokenizer.chat_template):
        no_tools = "none, as the model has no chat template"
        return replace(card, has_chat_template=False, tool_format=no_tools), tokenizer
    if dialect.has_unknown_calls:
        log.warning(
            "The chat template's way of calling tools is unknown, so the model is told to call "
            "them as Hermes does. Set tool_call_parser if it has one of those formats."
        )
    return replace(card, tool_format=dialect.tool_format), tokenizer


def read_dialect(
    config: Config,
    encoder: PromptEncoder,
    source: str | None = None,
    family: VisionFamily | None = None,
) -> Dialect:
    """The pool's own parser judges the formats, as it is the one that must read the calls."""
    return find_dialect(config, ChatTemplate(config, encoder, source, bool(family)), calls_in)


def _adapter_shapes(config: Config, info: ModelInfo) -> dict[str, MatrixShape]:
    if not (config.takes_adapters and info.native):
        return {}
    if config.lora_dir and not Path(config.lora_dir).is_dir():
        raise StartupError(f"lora_dir: there is no folder {config.lora_dir!r}")
    return adapter_shapes(config, info.native)


def _read_adapter(config: Config, module: LoraModule, shapes: dict[str, MatrixShape]) -> Adapter:
    try:
        digest = PeftAdapter(config, module.path, shapes, module.revision).digest()
    except StartupError as error:
        raise StartupError(f"the adapter {module.name!r}: {error}") from error
    return Adapter(module.name, module.path, digest, module.revision)


def _read_embedding_model(config: Config) -> tuple[ModelCard, TokenizersBackend]:
    if config.takes_adapters or config.speculative_config:
        raise StartupError("a model that gives embeddings takes no LoRA and no speculative_config")
    if config.skip_tokenizer_init:
        raise StartupError("a model that gives embeddings cannot have skip_tokenizer_init")
    if config.prefill_replicas or config.kv_offloading_size:
        raise StartupError(
            "a model that gives embeddings has no KV for prefill_replicas or kv_offloading_size"
        )
    recipe, tokenizer = read_recipe(config), load_tokenizer(config)
    vocab_size = recipe.source.get_text_config().vocab_size
    encoder = PromptEncoder(tokenizer, vocab_size, recipe.max_model_len)
    particulars = [recipe.max_model_len, recipe.modes, recipe.normalizes]
    card = ModelCard(
        name=config.model_names[0],
        **_identity(config, *particulars, *filter(None, [recipe.classifier])),
        vocab_size=vocab_size,
        max_model_len=recipe.max_model_len,
        dialect=read_dialect(config, encoder),
        embedding=EmbeddingCard(
            dimensions=recipe.dimensions,
            shorter_dimensions=recipe.shorter_dimensions,
            normalizes=recipe.normalizes,
            prefix=recipe.prefix,
            classifier=recipe.classifier,
        ),
    )
    if "score" not in card.tasks:
        return card, tokenizer
    template = _pair_template(config, encoder, tokenizer.chat_template)
    if template is None and recipe.modes == ("lasttoken",):
        log.warning(
            "No chat template takes a query and a document, so the two are only joined. If the "
            "model was trained with a prompt around them, set chat_template."
        )
    return replace(card, chat_template=template), tokenizer


def _pair_template(config: Config, encoder: PromptEncoder, own: Any) -> str | None:
    """A chat template that shows the messages of a query and of a document, if there is one."""
    given, said = _read_chat_template(config), {"query": "1357", "document": "2468"}
    messages = [{"role": role, "content": text} for role, text in said.items()]
    if isinstance(template := given or own, str):
        options = config.default_chat_template_kwargs | {"chat_template": template}
        with contextlib.suppress(PromptError):
            prompt = encoder.render_chat(messages, options)
            # A template for chats may write any role that it is given, so it must name these.
            names_roles = given or re.search(r"""["']query["']""", template)
            if names_roles and all(text in prompt for text in said.values()):
                return template
    if given:
        raise StartupError("chat_template must show the messages of the roles query and document")
    return None


def _identity(config: Config, *particulars: object) -> dict[str, Any]:
    """The card's fields that tell these weights from any others."""
    digests = folder_digests(config)
    settings = [getattr(config, key) for key in _IDENTIFYING_KEYS]
    of_folders = hashlib.sha256("".join(digests.values()).encode()).hexdigest() if digests else None
    model_id = repr((*settings, of_folders, config.load_format == "dummy", *particulars))
    model_id += " without a tokenizer" * config.skip_tokenizer_init
    return {"model_id": model_id, "digests": digests}


def _check_catalogue(
    config: Config, name: str, given: str | CatalogueFile, speller: Speller
) -> NamedCatalogue:
    """Only its first rows, since the catalogues' keeper reads them all."""
    file = CatalogueFile(path=given) if isinstance(given, str) else given
    path = Path(file.path).absolute()
    try:
        Rows.join(list(map(speller.rows, islice(read_batches(file), 1))))
    except CatalogueError as error:
        raise StartupError(f"catalogues: {name!r}, in {file.path}: {one_line(error)}") from error
    key = hashlib.sha256(speller.tokenizer.to_str().encode())
    key.update(repr((config.model_names[0], name, file, speller[1:])).encode())
    for part in filter(Path.is_file, [path, *sorted(path.glob("*"))]):
        with part.open("rb") as contents:
            key.update(hashlib.file_digest(contents, "sha256").digest())
    return NamedCatalogue(name, file.model_copy(update={"path": str(path)}), key.hexdigest())


def _read_defaults(config: Config, vocab_size: int) -> ModelDefaults:
    if config.generation_config != "auto":
        return ModelDefaults.model_construct()
    fields = read_json(config, _GENERATION_CONFIG, required=False)
    for name, neutral in _UNSUPPORTED.items():
        if fields.get(name) and fields[name] != neutral:
            raise _refusal(name, "is not supported")
    try:
        defaults = ModelDefaults.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise _refusal(problem["loc"][0], problem["msg"]) from None
    if not all(0 <= token < vocab_size for token in defaults.suppress_tokens):
        raise _refusal("suppress_tokens", f"has an id outside the vocabulary of {vocab_size}")
    return defaults


def _read_eos_token_ids(config: Config) -> list[Any]:
    """Takes the ids from the first place that has any."""
    places = (
        config.hf_overrides,
        read_json(config, _GENERATION_CONFIG, required=False),
        read_config_fields(config),
    )
    for fields in places:
        for part in (fields, fields.get("text_config") or {}):
            if (declared := part.get("eos_token_id")) is not None:
                return declared if isinstance(declared, list) else [declared]
    return []


def _refusal(field: object, problem: str) -> StartupError:
    return StartupError(
        f"{_GENERATION_CONFIG}: {field}: {problem}; set generation_config to vllm to ignore it"
    )


def _read_chat_template(config: Config) -> str | None:
    """The text of the template that the config names, if it names one."""
    if (source := config.chat_template) is None:
        return None
    try:
        text = source if "{{" in source or "{%" in source else Path(source).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read chat_template: {one_line(error)}") from error
    # Only its syntax is at stake here. What it refuses to render is found by probing.
    try:
        render_jinja_template([], chat_template=text)
    except TemplateSyntaxError as error:
        raise StartupError(f"chat_template, line {error.lineno}: {error.message}") from error
    return text


def _check_chat_settings(config: Config, response_template: Any) -> None:
    for key, known in (
        ("tool_call_parser", ["auto", "hf", *CALL_FORMATS]),
        ("reasoning_parser", ["auto", "hf", "none", *REASONING_FORMATS]),
    ):
        if (name := getattr(config, key)) not in known:
            raise StartupError(f"{key} {name!r} is not supported; there are {', '.join(known)}")
        if name == "hf" and not response_template:
            raise StartupError(f"{key} is hf, but the tokenizer has no response_template")
    if reserved := RESERVED_TEMPLATE_VARIABLES & config.default_chat_template_kwargs.keys():
        raise StartupError(f"default_chat_template_kwargs may not set {min(reserved)}")
    if response_template and uses_response_template(config):
        try:
            ResponseParser(response_template, prefix="")
        except (ValueError, TypeError) as error:
            raise StartupError(
                f"cannot use the tokenizer's response_template: {one_line(error)}; "
                "name a tool_call_parser to do without it"
            ) from error
