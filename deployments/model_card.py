"""What the API needs to know of the model, read once when the app is built."""

from dataclasses import dataclass

from PIL import Image
from pydantic import ValidationError

from deployments.api.schema import ModelDefaults
from deployments.config import Config
from deployments.garbage import collection_paused
from deployments.tokenizer import load_tokenizer
from engine.config import StartupError
from engine.messages import VisionSpec
from engine.models.files import one_line, read_json
from preprocess.families import family_of
from preprocess.families.family import Family
from preprocess.prompts import PromptEncoder

with collection_paused():
    from transformers import TokenizersBackend

    from engine.models.info import read_info


@dataclass(frozen=True)
class ModelCard:
    name: str
    # Replicas work together only if this is the same, which it is for the same model and context.
    model_id: str
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    defaults: ModelDefaults
    vision: VisionSpec | None


def load_preprocessing(
    config: Config, tokenizer: TokenizersBackend
) -> tuple[PromptEncoder, Family | None]:
    info = read_info(config)
    encoder = PromptEncoder(tokenizer, info.vocab_size, info.max_model_len)
    if (kind := family_of(info.source.model_type)) is None:
        return encoder, None
    # Imported late, because these bring in seconds of code that a text model does not need.
    from transformers import ProcessorMixin
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        # A vision model's template is its processor's.
        settings, _ = ProcessorMixin.get_processor_dict(config.model, revision=config.revision)
        tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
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
    info = read_info(config)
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
    eos = sorted({token for token in candidates if token in range(info.vocab_size)})
    name = config.model_names[0]
    sources = config.model, config.revision, config.tokenizer, config.load_format == "dummy"
    model_id = repr((*sources, info.max_model_len))
    _, family = load_preprocessing(config, tokenizer)
    sizes, vision = (info.vocab_size, info.max_model_len), family.spec if family else None
    card = ModelCard(name, model_id, *sizes, tuple(eos), defaults, vision)
    return card, tokenizer
