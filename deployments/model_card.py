"""Reads the `ModelCard`, once when the app is built, and loads what prepares prompts."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from deployments.api.card import EmbeddingCard, ModelCard
from deployments.api.jobs.forms.catalogues import Items, read_items
from deployments.config import Config
from deployments.garbage import collection_paused
from deployments.log import log
from deployments.tokenizer import load_tokenizer
from engine.config import LoraModule, StartupError
from engine.messages import Adapter, Catalogue
from engine.models.checkpoints.files import one_line
from preprocess.families import family_of
from preprocess.families.family import Family
from preprocess.prompts import PromptEncoder

with collection_paused():
    from tokenizers import normalizers
    from transformers import TokenizersBackend

    from deployments.api.jobs.chats import Chats
    from deployments.chat_settings import check_chat_settings, read_chat_template
    from deployments.folder_digests import folder_digests
    from deployments.generation_config import read_defaults, read_eos_token_ids
    from engine.embedding.recipe import gives_embeddings, read_recipe
    from engine.layers.adapters import MatrixShape
    from engine.models.draft import draft_config
    from engine.models.info import ModelInfo, read_info
    from engine.models.loading import adapter_shapes
    from engine.models.peft import PeftAdapter

_IDENTIFYING_KEYS = (
    *("model", "revision", "tokenizer", "tokenizer_revision"),
    *("dtype", "kv_cache_dtype", "quantization", "hf_overrides"),
)


def load_preprocessing(
    config: Config, tokenizer: TokenizersBackend
) -> tuple[PromptEncoder, Family | None]:
    if config.runner == "pooling":
        return _embedding_encoder(config, tokenizer), None
    info = read_info(config)
    encoder = PromptEncoder(tokenizer, info.vocab_size, info.max_model_len)
    kind = family_of(info.source.model_type)
    if kind is None and not hasattr(info.source, "vision_config"):
        return encoder, None
    # Imported late, because these bring in seconds of code that a text model does not need.
    from transformers import ProcessorMixin
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        # A vision model's template is its processor's.
        settings, _ = ProcessorMixin.get_processor_dict(config.model, **config.hub_location)
        tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
        if kind is None:
            return encoder, None
        processor = AutoImageProcessor.from_pretrained(
            config.model, backend="pil", **config.hub_options
        )
        family = kind(info.source, processor, encoder)
        family.tiles(Image.new("RGB", (30, 20)))
        encoder.from_ids(family.content((30, 20)).tolist())
    except Exception as error:
        raise StartupError(f"cannot prepare this model's images: {one_line(error)}") from error
    return encoder, family


def read_model(config: Config) -> tuple[ModelCard, TokenizersBackend]:
    if gives_embeddings(config):
        return _read_embedding_model(config)
    if config.pooler_config:
        raise StartupError("pooler_config is for embeddings; set runner to pooling to get those")
    info = read_info(config)
    draft_config(config, info)  # so that a wrong one is refused before any engine starts
    tokenizer = load_tokenizer(config)
    candidates = [*read_eos_token_ids(config), tokenizer.eos_token_id]
    eos = sorted({token for token in candidates if token in range(info.vocab_size)})
    encoder, family = load_preprocessing(config, tokenizer)
    check_chat_settings(config, encoder.response_template)
    is_wrapper = hasattr(info.source, "vision_config")
    shapes = _adapter_shapes(config, info)
    card = ModelCard(
        name=config.model_names[0],
        **_identity(config, info.max_model_len),
        vocab_size=info.vocab_size,
        max_model_len=info.max_model_len,
        eos_token_ids=tuple(eos),
        defaults=read_defaults(config, info.vocab_size),
        vision=family.spec if family else None,
        missing_tower=None if family or not is_wrapper else info.source.model_type,
        adapter_shapes=shapes,
        adapters={one.name: _read_adapter(config, one, shapes) for one in config.lora_modules},
        chat_template=read_chat_template(config),
        catalogues={
            name: _read_catalogue(name, Path(path), encoder, info.vocab_size, eos)
            for name, path in config.catalogues.items()
        },
    )
    if not (card.chat_template or tokenizer.chat_template):
        return replace(card, tool_format="none, as the model has no chat template"), tokenizer
    dialect = Chats(config, card, encoder, family).dialect
    if dialect.has_unknown_calls:
        log.warning(
            "The chat template's way of calling tools is unknown, so the model is told to call "
            "them as Hermes does. Set tool_call_parser if it has one of those formats."
        )
    return replace(card, tool_format=dialect.tool_format), tokenizer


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
    recipe = read_recipe(config)
    card = ModelCard(
        name=config.model_names[0],
        **_identity(config, recipe.max_model_len, recipe.modes, recipe.normalizes),
        vocab_size=recipe.source.get_text_config().vocab_size,
        max_model_len=recipe.max_model_len,
        embedding=EmbeddingCard(
            dimensions=recipe.dimensions,
            shorter_dimensions=recipe.shorter_dimensions,
            normalizes=recipe.normalizes,
            prefix=recipe.prefix,
        ),
    )
    return card, load_tokenizer(config)


def _embedding_encoder(config: Config, tokenizer: TokenizersBackend) -> PromptEncoder:
    recipe, backend = read_recipe(config), tokenizer.backend_tokenizer
    if recipe.lowercases:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return PromptEncoder(
        tokenizer, recipe.source.get_text_config().vocab_size, recipe.max_model_len
    )


def _identity(config: Config, *particulars: object) -> dict[str, Any]:
    """The card's fields that tell these weights from any others."""
    digests = folder_digests(config)
    settings = [getattr(config, key) for key in _IDENTIFYING_KEYS]
    of_folders = hashlib.sha256("".join(digests.values()).encode()).hexdigest() if digests else None
    model_id = repr((*settings, of_folders, config.load_format == "dummy", *particulars))
    return {"model_id": model_id, "digests": digests}


def _read_catalogue(
    name: str, path: Path, encoder: PromptEncoder, vocab_size: int, eos: list[int]
) -> Catalogue:
    try:
        return Items.compile(read_items(path), encoder, vocab_size, eos).catalogue
    except (OSError, ValueError) as error:
        raise StartupError(f"catalogues: {name!r}, in {path}: {one_line(error)}") from error
