"""Loads a model as its transformers class: whole, or only for its vision tower."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
import transformers

from engine.config import EngineConfig, StartupError
from engine.layers.attention import KEY_SCALE_NAMES
from engine.models.checkpoints.files import one_line
from engine.models.checkpoints.weights import TRAINED, Checkpoint
from engine.models.families import WRAPPERS
from engine.models.refusals import refuse_unless, refuse_unused

_USES_SAFETENSORS = {"safetensors": True, "pt": False}
# The ends of names that only a quantized layer has.
_SCALES = "weight_scale", "weight_scale_inv", "scales"
_VISION_PARTS = "vision", "visual", "multi_modal_projector", "connector"


class ModelClass:
    def __init__(
        self, config: EngineConfig, source: Any, takes_images: bool, classifies: bool = False
    ) -> None:
        """`source` is transformers' config of the model."""
        self._config, self._source, self._classifies = config, source, classifies
        self._is_wrapper = takes_images or source.model_type in WRAPPERS

    def count_parameters(self) -> int:
        """Also refuses a class that cannot be served."""
        source = self._source
        try:
            with torch.device("meta"):
                model = self._from_config(source, torch.float32)
        except Exception as error:  # a model's class may raise anything
            problem = f"has no usable decoder in transformers: {one_line(error)}"
            raise StartupError(f"model_type {source.model_type!r} {problem}") from error
        name = type(model).__name__
        refuse_unless("architectures", source.architectures, (None, [name]))
        if not model.is_backend_compatible():
            raise StartupError(f"{name} does not support transformers' attention interface")
        return model.num_parameters()

    def load(self, dtype: torch.dtype) -> Any:
        model, unread = self._load(self._source, dtype)
        _refuse_unread_in_layers(model, unread)
        for name in unread:
            if self._config.kv_cache_dtype == "fp8" and name.endswith(KEY_SCALE_NAMES):
                raise StartupError(f"an FP8 cache with the scale {name} needs a native family")
        return model

    def load_without_text(self, dtype: torch.dtype) -> Any:
        """Loads only the vision part, since the text runs on native layers and may be quantized."""
        source = deepcopy(self._source)
        text = source.get_text_config()
        text.num_hidden_layers = 0
        if getattr(text, "layer_types", None):
            text.layer_types = []
        if hasattr(text, "num_kv_shared_layers"):
            # Gemma 4's per-layer embeddings are its largest matrix, and no request has audio.
            text.per_layer_config = source.audio_config = None
            text.num_kv_shared_layers = text.hidden_size_per_layer_input = 0
        for config in (source, text):
            vars(config).pop("quantization_config", None)
        try:
            with _only_errors():  # transformers would list every tensor of the text as unexpected
                model, unread = self._load(source, dtype)
            for name in unread:
                if name.endswith(_SCALES) and any(part in name for part in _VISION_PARTS):
                    raise StartupError(f"a quantized vision tower is not supported: it has {name}")
            _refuse_unread_in_layers(model, unread)
        except StartupError as error:
            raise StartupError(
                f"{error}; set language_model_only to serve the text alone"
            ) from error
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data = table.weight.new_empty(0)
        return model

    @property
    def _auto(self) -> Any:
        if self._classifies:
            return transformers.AutoModelForSequenceClassification
        if self._config.runner == "pooling":
            return transformers.AutoModel
        if self._is_wrapper:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def _from_config(self, source: Any, dtype: torch.dtype) -> Any:
        trusted = self._config.trust_remote_code
        return self._auto.from_config(source, dtype=dtype, trust_remote_code=trusted)

    def _load(self, source: Any, dtype: torch.dtype) -> tuple[Any, list[str]]:
        """The model, and the names of the checkpoint's tensors that it has no place for."""
        config = self._config
        if config.load_format == "dummy":
            torch.manual_seed(0)
            return self._from_config(source, dtype).eval(), []
        try:
            model, report = self._auto.from_pretrained(
                config.model,
                config=source,
                dtype=dtype,
                use_safetensors=_USES_SAFETENSORS.get(config.load_format),
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                # If peft is installed, it looks for an adapter's file, and not in `cache_dir`.
                adapter_kwargs={"cache_dir": config.download_dir},
                **config.hub_options,
            )
        except Exception as error:
            Checkpoint(config)  # It names a damaged file, which transformers does not.
            raise StartupError(f"cannot read the weights: {one_line(error)}") from error
        # transformers would go on with random values in their place.
        for name, _, shape in sorted(report["mismatched_keys"]):
            checkpoint = Checkpoint(config)
            if checkpoint.shape_of(name):
                checkpoint.read(name, tuple(shape))  # It refuses, and names the file.
            raise StartupError(f"{name} does not have the shape {list(shape)} of config.json")
        # BERT's own pooler plays no part in an embedding, and many checkpoints leave it out.
        if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
            raise StartupError(f"the checkpoint lacks the tensor {min(missing)}")
        return model.eval(), sorted(report["unexpected_keys"])


def _refuse_unread_in_layers(model: Any, unread: list[str]) -> None:
    layers = tuple(f"{name}." for name, _ in model.named_modules() if name[-1:].isdigit())
    for name in unread:
        if name.startswith(layers) and name.endswith(TRAINED):
            refuse_unused(name)


@contextmanager
def _only_errors() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
