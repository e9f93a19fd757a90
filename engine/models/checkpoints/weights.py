"""Where weights come from. Each source is a `Weights`, which layers read by name."""

import math
import pickle
import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from engine.config import EngineConfig, StartupError
from engine.container import return_freed_memory
from engine.layers.context import Shape, Weights
from engine.models.checkpoints.config import own_file_stems
from engine.models.checkpoints.files import MissingFile, is_on_disk, model_file, one_line, read_json
from engine.models.refusals import refuse_unused
from engine.progress import Progress

_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
_FILES = {"auto": (_SAFETENSORS, _PICKLE), "safetensors": (_SAFETENSORS,), "pt": (_PICKLE,)}
# What has been read stays in memory until its file is closed. Opening takes time, and a model with
# experts has tens of thousands of tensors, so a file is opened anew only after so many bytes.
_BYTES_PER_OPENING = 32 * 2**20
# The ends of names that a layer was trained with. Its other tensors are caches and calibrations.
TRAINED = ".weight", "proj.bias"


class ShapesOnly:
    """Tensors that have no values, to find out what a model is made of."""

    def read(self, name: str, shape: Shape) -> Tensor:
        return torch.empty(shape, device="meta")

    def shape_of(self, name: str) -> None:
        return None

    def skip(self, module: str) -> None:
        pass

    def has_module(self, name: str) -> bool:
        return False


class RandomWeights(ShapesOnly):
    """The same values in every replica and rank, at a scale that keeps activations finite."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def read(self, name: str, shape: Shape) -> Tensor:
        # They have the dtype of most checkpoints, since a CPU's speed depends on it.
        values = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        if "norm" in name:
            return values.fill_(1)
        self._generator.manual_seed(zlib.crc32(name.encode()))
        return values.uniform_(-0.03, 0.03, generator=self._generator)


class _Stored(NamedTuple):
    file: Path
    shape: Shape


class Checkpoint:
    def __init__(self, config: EngineConfig, folder: str = "") -> None:
        """`folder` is one within the model's."""
        self._stored: dict[str, _Stored] = {}
        for file in _weight_files(config, folder):
            with errors_naming(file):
                self._stored |= {name: _Stored(file, shape) for name, shape in shapes_in(file)}
        self._modules = {
            name[:at] for name in self._stored for at, letter in enumerate(name) if letter == "."
        }
        self._open: tuple[Path, Callable[[str], Tensor]] | None = None
        self._bytes_read = 0
        self._unread = set(self._stored)
        self._numbers_left = sum(math.prod(one.shape) for one in self._stored.values())
        self._progress = Progress(desc="Loading the weights", total=self._numbers_left)

    def read(self, name: str, shape: Shape) -> Tensor:
        file = self._file_of(name, shape)
        with errors_naming(file):
            if self._open is None or self._open[0] != file:
                return_freed_memory()
                self._open, self._bytes_read = (file, _reader_of(file)), 0
            tensor = self._open[1](name)
        self._unread.discard(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _BYTES_PER_OPENING and _is_mapped(file):
            self._open = None
        # A few tensors are read more than once.
        self._progress.update(numbers := min(tensor.numel(), self._numbers_left))
        self._numbers_left -= numbers
        return tensor

    def skip(self, module: str) -> None:
        self._unread = {name for name in self._unread if not name.startswith(f"{module}.")}

    def refuse_unread_in(self, layers: tuple[str, ...]) -> None:
        """GPTQ's writers give each matrix a bias of zeros, which may stay unread."""
        for name in sorted(self._unread):
            is_needed = name.startswith(layers) and name.endswith(TRAINED)
            if is_needed and self.read(name, self._stored[name].shape).float().any():
                refuse_unused(name)

    def _file_of(self, name: str, shape: Shape) -> Path:
        if name not in self._stored:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        file, stored_shape = self._stored[name]
        if stored_shape != shape:
            raise StartupError(
                f"{name} has shape {list(stored_shape)} in {file.name}, "
                f"but config.json implies {list(shape)}"
            )
        return file

    def shape_of(self, name: str) -> Shape | None:
        return self._stored[name].shape if name in self._stored else None

    def has_module(self, name: str) -> bool:
        return name in self._modules


class HeadersOnly(Checkpoint):
    """Refuses a missing tensor or a wrong shape as a load would, but reads no values."""

    def read(self, name: str, shape: Shape) -> Tensor:
        self._file_of(name, shape)
        return torch.empty(shape, device="meta")


def open_weights(config: EngineConfig, device: torch.device, folder: str = "") -> Weights:
    return RandomWeights(device) if config.load_format == "dummy" else Checkpoint(config, folder)


def _weight_files(config: EngineConfig, folder: str) -> list[Path]:
    usual, absences = _FILES[config.load_format], {}
    # These come first, as the folder may still have the files of the model that was quantized.
    own = [stem + Path(name).suffix for name in usual for stem in own_file_stems(config)]
    for name in dict.fromkeys([*own, *usual]):
        single = posixpath.join(folder, name)
        index_name = f"{single}.index.json"
        # With the one file at hand, a start needs no word from the hub that there is no index.
        is_whole = is_on_disk(config, single) and not is_on_disk(config, index_name)
        # Shards are fetched by the index's list: some repositories hold a second, merged copy.
        if not is_whole and (index := read_json(config, index_name, required=False)):
            if not isinstance(index.get("weight_map"), dict):
                raise StartupError(f"cannot read {index_name}: it has no weight_map")
            shards = set(map(str, index["weight_map"].values()))
            return [model_file(config, shard) for shard in sorted(shards)]
        try:
            return [model_file(config, single)]
        except MissingFile as absence:
            absences[name] = absence
    raise MissingFile(f"{absences[usual[0]]}{''.join(f', nor {name}' for name in own[:2])}")


@contextmanager
def errors_naming(file: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        problem = "it is damaged, or holds more than tensors, which is not safe to load"
        raise StartupError(f"cannot read the weights in {file.name}: {problem}") from error
    except Exception as error:  # a damaged pickle may raise anything
        problem = one_line(error) or "it ends too soon"
        raise StartupError(f"cannot read the weights in {file.name}: {problem}") from error


def _is_mapped(file: Path) -> bool:
    """A pickle from before torch 1.6 can only be read whole."""
    return file.suffix == ".safetensors" or zipfile.is_zipfile(file)


def _unpickle(file: Path) -> dict[str, Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=_is_mapped(file))


def shapes_in(file: Path) -> list[tuple[str, Shape]]:
    if file.suffix != ".safetensors":
        return [(name, tuple(tensor.shape)) for name, tensor in _unpickle(file).items()]
    with safe_open(file, "pt") as shard:
        names = shard.keys()
        return [(name, tuple(shard.get_slice(name).get_shape())) for name in names]


def _reader_of(file: Path) -> Callable[[str], Tensor]:
    if file.suffix != ".safetensors":
        return _unpickle(file).__getitem__
    return safe_open(file, "pt").get_tensor
