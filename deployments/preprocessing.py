"""Loads what prepares a model's prompts: its tokenizer, and its image processor if it has one."""

from functools import partial
from pathlib import Path

from huggingface_hub import constants as hub
from PIL import Image

from deployments.config import Config
from deployments.garbage import collection_paused
from engine.config import StartupError
from engine.models.checkpoints.files import one_line, read_json
from preprocess.families import family_of
from preprocess.families.family import OptionError, VisionFamily
from preprocess.prompts import PromptEncoder

with collection_paused():
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
    from transformers import TokenizersBackend

    from bench.tokenizer import read_tokenizer
    from engine.embedding.recipe import read_recipe
    from engine.models.info import ModelInfo, read_info

_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"


def load_tokenizer(config: Config) -> TokenizersBackend:
    if config.skip_tokenizer_init:
        return _tokenizer_of_ids(config)
    source = config.tokenizer or config.model
    options = config.hub_options
    if config.tokenizer or config.tokenizer_revision:
        options["revision"] = config.tokenizer_revision
    # transformers lists a repository's files without passing `token` on.
    was_off = hub.HF_HUB_DISABLE_IMPLICIT_TOKEN
    hub.HF_HUB_DISABLE_IMPLICIT_TOKEN = was_off or not config.hf_token
    try:
        return read_tokenizer(source, **options)
    except Exception as error:  # Each tokenizer class fails in its own way.
        # transformers does not say which file is damaged.
        if Path(source).is_dir():
            for file in ("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json"):
                read_json(config.model_copy(update={"model": source}), file, required=False)
        raise StartupError(
            f"cannot load the tokenizer of {source!r}: {one_line(error)}; "
            "set tokenizer to a model or folder with a tokenizer.json"
        ) from error
    finally:
        hub.HF_HUB_DISABLE_IMPLICIT_TOKEN = was_off


def _tokenizer_of_ids(config: Config) -> TokenizersBackend:
    """Each id is spelt as its digits, so all that works on text goes on working."""
    if config.tokenizer or config.tokenizer_revision:
        raise StartupError("skip_tokenizer_init excludes tokenizer and tokenizer_revision")
    size = read_info(config).vocab_size
    backend = Tokenizer(models.WordLevel({str(token): token for token in range(size)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return TokenizersBackend(tokenizer_object=backend)


def load_preprocessing(
    config: Config, tokenizer: TokenizersBackend
) -> tuple[PromptEncoder, VisionFamily | None]:
    if config.runner == "pooling":
        return _embedding_encoder(config, tokenizer), None
    info = read_info(config)
    encoder = PromptEncoder(tokenizer, info.vocab_size, info.max_model_len)
    if getattr(info.source, "vision_config", None) is None:
        if config.mm_processor_kwargs:
            raise StartupError("mm_processor_kwargs is for a model that takes images")
        return encoder, None
    # They are imported late, as they bring in seconds of code that a text model does not need.
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        # A vision model's template is its processor's.
        settings, _ = transformers.ProcessorMixin.get_processor_dict(
            config.model, **config.hub_location
        )
        tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
        if (kind := family_of(info.source.model_type)) is None or why_text_only(config, info):
            return encoder, None
        load = partial(AutoImageProcessor.from_pretrained, backend="pil")
        if kind.processor_class:
            load = getattr(transformers, kind.processor_class).from_pretrained
        processor = load(config.model, **config.hub_options)
        is_on_gpu = config.device == "cuda"
        family = kind(info.source, processor, encoder, config.mm_processor_kwargs, is_on_gpu)
        _try_an_image(family)
    except OptionError as error:
        raise StartupError(f"mm_processor_kwargs {error}") from None
    except Exception as error:
        raise StartupError(
            f"cannot prepare this model's images: {one_line(error)}; "
            "set language_model_only to serve its text alone"
        ) from error
    return encoder, family


def why_text_only(config: Config, info: ModelInfo) -> str | None:
    """Why a vision model is to take no images, if there is a reason."""
    if getattr(info.source, "vision_config", None) is None:
        return None
    if config.language_model_only:
        return "language_model_only is set"
    if (kind := family_of(info.source.model_type)) is None:
        return f"Rayloom lacks the vision tower of {info.source.model_type}"
    if kind.needs_native_text and not info.native:
        return "its images need the native family, and it runs as its transformers class"
    if not any(read_json(config, file, required=False) for file in _PROCESSOR_FILES):
        return f"the checkpoint has no {_PROCESSOR_FILES[0]}"
    return None


def _try_an_image(family: VisionFamily) -> None:
    image = Image.new("RGB", (30, 20))
    [positions] = family.expand(family.marker, [(image.size, family.options)], False).positions
    family.tiles(image, positions)
    family.encoder.from_ids(family.content(image.size, family.options).tolist())


def _embedding_encoder(config: Config, tokenizer: TokenizersBackend) -> PromptEncoder:
    recipe, backend = read_recipe(config), tokenizer.backend_tokenizer
    if recipe.lowercases:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return PromptEncoder(
        tokenizer, recipe.source.get_text_config().vocab_size, recipe.max_model_len
    )
