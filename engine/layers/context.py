"""What a layer is given when it is loaded, and what it is given in each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from engine.kernels.interface import Attention, BatchLayout, Kernels
from engine.kernels.quantized import INPUTS_MULTIPLE, Encoding, Part, Weight, quantize, take_part
from engine.kernels.recurrence import Runs
from engine.kv_cache import KVCache, LayerCache, Shape
from engine.layers.adapters import AdapterStore
from engine.sharding.ranks import ALONE, Ranks


class Weights(Protocol):
    def read(self, name: str, shape: Shape) -> Tensor:
        """The tensor in the dtype that it is stored in. The caller copies what it keeps."""

    def shape_of(self, name: str) -> Shape | None:
        """None if there is no such tensor."""

    def skip(self, module: str) -> None:
        """Marks a module's tensors as having no use, if there are any."""

    def has_module(self, name: str) -> bool:
        """Whether any tensor's name starts with this one and a dot."""


class Format(Protocol):
    def read_matrix(self, module: "Scope", shape: Shape, part: Part) -> Weight:
        """A part of a layer's weight, from whichever tensors the checkpoint keeps it in."""


@dataclass(frozen=True)
class Scope:
    """A place among a checkpoint's names, as in `scope / "layers.0" / "mlp"`."""

    weights: Weights
    format: Format
    kernels: Kernels
    # What float matrices become as they are read: those of experts, and the others.
    expert_encoding: Encoding | None = None
    encoding: Encoding | None = None
    ranks: Ranks = ALONE
    # How many inputs share a scale in most quantized matrices, if not all.
    group_size: int | None = None
    adapters: AdapterStore | None = None
    prefix: str = ""

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def beside(self, name: str) -> Self:
        """Another child of the same parent."""
        return replace(self, prefix=f"{self.prefix[: self.prefix.rfind('.', 0, -1) + 1]}{name}.")

    def skip(self, *modules: str) -> None:
        for module in modules:
            self.weights.skip(self.prefix + module)

    @property
    def as_stored(self) -> Self:
        """For a matrix that is too small or too sensitive to be quantized."""
        return replace(self, encoding=None)

    @property
    def exists(self) -> bool:
        return self.weights.has_module(self.prefix.removesuffix("."))

    def shape_of(self, name: str) -> Shape | None:
        return self.weights.shape_of(self.prefix + name)

    def read(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(self.prefix + name, shape)

    def read_floats(self, name: str, *shape: int) -> Tensor:
        """A float32 copy on the device."""
        return self.read(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def own_columns(self, width: int) -> range:
        """This rank's part of an MLP's hidden layer."""
        return self.ranks.shard.columns(width, self.group_size)

    def read_matrix(self, shape: Shape, part: Part) -> Weight:
        # A scale may depend on all the inputs of its output, and so may the order of codes.
        whole_rows, own_inputs = Part(part.outputs, range(shape[-1])), part.inputs
        rest_of_cut = Part(range(len(part.outputs)), own_inputs)
        if shape[-1] % INPUTS_MULTIPLE:  # No kernel takes codes of this shape.
            weight = self.format.read_matrix(self, shape, whole_rows)
            return rest_of_cut.of(weight if isinstance(weight, Tensor) else weight.dequantized())
        if self.encoding is None:
            return self.format.read_matrix(self, shape, part)
        floats = self.format.read_matrix(self, shape, whole_rows)
        assert isinstance(floats, Tensor)
        return take_part(quantize(floats.to(self.kernels.device), self.encoding), rest_of_cut)


class Deepstack(NamedTuple):
    """Features from inside a vision tower, which are added to the rows of image tokens."""

    rows: Tensor
    # [rows, hidden size], to add after each of the first layers.
    features: Sequence[Tensor]


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardContext:
    """All that a forward pass knows of its step, beside the embeddings."""

    positions: Tensor
    kv_cache: KVCache
    # For each group of layers, which has a block table of its own.
    layouts: Sequence[BatchLayout]
    # By group, for those that keep keys and values.
    attentions: Mapping[int | None, Attention]
    # Which state each row belongs to. None if the model has no states.
    runs: Runs | None = None
    # Which rows use which adapter, as `group_rows` gives it. None if the model takes none.
    adapter_groups: Tensor | None = None
    # No graph holds a step that has these.
    deepstack: Deepstack | None = None
    # For per-layer embeddings: each row's token, or -1 in an image, and what the model makes of it.
    token_ids: Tensor | None = None
    per_layer_inputs: Tensor | None = None

    def paged(self, layer: int) -> tuple[Attention, LayerCache]:
        """For a layer that keeps keys and values."""
        cache = self.kv_cache
        return self.attentions[cache.layout.places[layer].group], cache.layers[layer]
