"""Where weights come from. Each source is a `Weights`, which layers read by name."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.config import EngineConfig, StartupError
from engine.layers.context import Weights
from engine.models.files import is_on_disk, model_file, read_json

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class RandomWeights:
    """The same values in every replica, at a scale that keeps activations finite."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        # In the dtype that most checkpoints have, since a CPU's speed depends on it.
        values = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        if "norm" in name:
            return values.fill_(1)
        return values.uniform_(-0.03, 0.03, generator=self._generator)


class Checkpoint:
    def __init__(self, config: EngineConfig) -> None:
        # With the one file at hand, a start needs no word from the hub that there is no index.
        is_whole = is_on_disk(config, _SINGLE_FILE) and not is_on_disk(config, _INDEX)
        # Shards are fetched by the index's list: some repositories hold a second, merged copy.
        index = {} if is_whole else read_json(config, _INDEX, required=False)
        self._file_of: dict[str, Path] = {}
        for name in sorted(set(index["weight_map"].values())) if index else [_SINGLE_FILE]:
            file = model_file(config, name)
            try:
                with safe_open(file, "pt") as shard:
                    self._file_of |= dict.fromkeys(shard.keys(), file)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read the weights in {name}: {error}") from error

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._file_of:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        # A mapping per tensor: one held open would keep the whole shard resident.
        with safe_open(self._file_of[name], "pt") as shard:
            stored = shard.get_tensor(name)
        if stored.shape != shape:
            raise StartupError(
                f"{name} has shape {list(stored.shape)} in the checkpoint, "
                f"but config.json implies {list(shape)}"
            )
        return stored


class ModuleWeights:
    """Takes the text part out of a loaded transformers model, freeing each tensor as it goes."""

    def __init__(self, model: Any) -> None:
        head = model.get_output_embeddings().weight
        self.tied = head is model.get_input_embeddings().weight
        self._parameters = dict(model.get_decoder().named_parameters("model"))
        self._parameters["lm_head.weight"] = head

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        parameter = self._parameters[name]
        stored, parameter.data = parameter.data, parameter.new_empty(0)
        return stored


def open_weights(config: EngineConfig, device: torch.device) -> Weights:
    return RandomWeights(device) if config.load_format == "dummy" else Checkpoint(config)
