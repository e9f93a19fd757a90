"""From a model's files to a decoder on the device, and to a vision tower if it has one."""

from typing import Any

import torch
import transformers

from engine.config import EngineConfig, StartupError
from engine.kernels.interface import Kernels
from engine.layers.context import Scope
from engine.messages import VisionSpec
from engine.models.files import one_line
from engine.models.info import ModelInfo
from engine.models.interface import Model
from engine.models.refusals import refuse_unless
from engine.models.tower import VisionTower
from engine.models.weights import ModuleWeights, open_weights


class Loader:
    def __init__(self, config: EngineConfig, info: ModelInfo, vision: VisionSpec | None) -> None:
        self._config = config
        self._info = info
        self._vision = vision
        # A vision model's text part is native too if it can be, but transformers reads the files.
        self._direct = info.native if info.source.get_text_config() is info.source else None

    def count_parameters(self) -> int:
        """Also refuses a class that cannot be served, before any weights are fetched."""
        if self._direct:
            return self._direct.count_parameters()
        source = self._info.source
        try:
            with torch.device("meta"):
                model = self._from_config(torch.float32)
        except Exception as error:  # as for any model class, it may be of any type
            problem = f"has no usable decoder in transformers: {one_line(error)}"
            raise StartupError(f"model_type {source.model_type!r} {problem}") from error
        name = type(model).__name__
        refuse_unless("architectures", source.architectures, (None, [name]))
        if not model.is_backend_compatible():
            raise StartupError(f"{name} does not support transformers' attention interface")
        return model.num_parameters()

    def load(self, kernels: Kernels, dtype: torch.dtype) -> tuple[Model, VisionTower | None]:
        device, max_model_len = kernels.device, self._info.max_model_len
        if family := self._direct:
            scope = Scope(open_weights(self._config, device), kernels)
            return family.load(scope, max_model_len, family.config.tie_word_embeddings), None
        model = self._load_with_transformers(dtype).eval()
        decoder: Model
        if family := self._info.native:
            text = ModuleWeights(model)
            decoder = family.load(Scope(text, kernels), max_model_len, text.tied)
            model.to(device)
        else:
            # Imported late, because transformers' model code takes seconds to load.
            from engine.models.wrapped import WrappedDecoder

            decoder = WrappedDecoder(model.to(device))
        vision = self._vision
        return decoder, VisionTower(model, vision, self._config, dtype) if vision else None

    @property
    def _auto(self) -> Any:
        if self._vision:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def _from_config(self, dtype: torch.dtype) -> Any:
        trusted = self._config.trust_remote_code
        return self._auto.from_config(self._info.source, dtype=dtype, trust_remote_code=trusted)

    def _load_with_transformers(self, dtype: torch.dtype) -> Any:
        config = self._config
        if config.load_format == "dummy":
            torch.manual_seed(0)
            return self._from_config(dtype)
        options = config.hub_options | {"use_safetensors": True, "output_loading_info": True}
        try:
            model, report = self._auto.from_pretrained(
                config.model, config=self._info.source, dtype=dtype, **options
            )
        except Exception as error:
            raise StartupError(f"cannot read the weights: {one_line(error)}") from error
        # transformers would go on with random values in their place.
        if report["missing_keys"]:
            raise StartupError(f"the checkpoint lacks the tensor {min(report['missing_keys'])}")
        return model
