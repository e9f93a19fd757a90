"""Where weights come from. Each source fills a tensor that the model has already placed."""

from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.config import EngineConfig, StartupError
from engine.models.files import model_file, read_json

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Weights(Protocol):
    def fill(self, name: str, target: Tensor) -> None: ...


class RandomWeights:
    """The same values in every replica, at a scale that keeps activations finite."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def fill(self, name: str, target: Tensor) -> None:
        if "norm" in name:
            target.fill_(1)
        else:
            # With a checkpoint's precision, which a CPU runs faster.
            values = torch.empty_like(target, dtype=torch.bfloat16)
            target.copy_(values.uniform_(-0.03, 0.03, generator=self._generator))


class Checkpoint:
    def __init__(self, config: EngineConfig) -> None:
        # Shards are fetched by the index's list: some repositories hold a second, merged copy.
        index = read_json(config, _INDEX, required=False)
        self._file_of: dict[str, Path] = {}
        for name in sorted(set(index["weight_map"].values())) if index else [_SINGLE_FILE]:
            file = model_file(config, name)
            try:
                with safe_open(file, "pt") as shard:
                    self._file_of |= dict.fromkeys(shard.keys(), file)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read the weights in {name}: {error}") from error

    def fill(self, name: str, target: Tensor) -> None:
        if name not in self._file_of:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        # A mapping per tensor: one held open would keep the whole shard resident.
        with safe_open(self._file_of[name], "pt") as shard:
            stored = shard.get_tensor(name)
            if stored.shape != target.shape:
                raise StartupError(
                    f"{name} has shape {list(stored.shape)} in the checkpoint, "
                    f"but config.json implies {list(target.shape)}"
                )
            target.copy_(stored)


class ModuleWeights:
    """Takes the text part out of a loaded transformers model, freeing each tensor as it goes."""

    def __init__(self, model: Any) -> None:
        head = model.get_output_embeddings().weight
        self.tied = head is model.get_input_embeddings().weight
        self._parameters = dict(model.get_decoder().named_parameters("model"))
        self._parameters["lm_head.weight"] = head

    def fill(self, name: str, target: Tensor) -> None:
        stored = self._parameters[name]
        target.copy_(stored)
        stored.data = stored.new_empty(0)


def open_weights(config: EngineConfig, device: torch.device) -> Weights:
    return RandomWeights(device) if config.load_format == "dummy" else Checkpoint(config)
