"""From a model's files to a decoder on the device, and to a vision tower if it has one."""

from dataclasses import replace
from typing import NamedTuple

import torch

from engine.config import EngineConfig, StartupError
from engine.kernels.interface import Kernels
from engine.kernels.quantized import Encoding
from engine.kernels.reference.backend import TorchKernels
from engine.layers.adapters import AdapterStore, MatrixShape
from engine.layers.context import Scope
from engine.layers.decoder import Decoder, Model
from engine.messages import VisionSpec
from engine.models.checkpoints.weights import Checkpoint, HeadersOnly, ShapesOnly, open_weights
from engine.models.classes import ModelClass
from engine.models.families import ModelFamily
from engine.models.formats import AT_LOAD, Floats
from engine.models.formats.tensors import FLOATS
from engine.models.heads import plan_head
from engine.models.info import ModelInfo
from engine.models.tower import VisionTower
from engine.sharding.ranks import ALONE, Ranks

# Where checkpoints keep the text model and its head.
TEXT_MODELS = (
    "model",
    "model.language_model",
    "language_model.model",
    "model.text_model",
    "backbone",
)
HEADS = "lm_head", "language_model.lm_head"


class WeightBytes(NamedTuple):
    """The memory that the matrices take, which is all but a sliver of a model's."""

    # Without the table that serves as the head too.
    embedding: int = 0
    head: int = 0
    experts: int = 0
    other_layers: int = 0


class Loader:
    def __init__(
        self, config: EngineConfig, info: ModelInfo, vision: VisionSpec | None, ranks: Ranks = ALONE
    ) -> None:
        self._ranks = ranks
        self._config = config
        self._info = info
        self._vision = vision
        self._class = ModelClass(config, info.source, takes_images=vision is not None)
        self._head = plan_head(config, info)
        # What the matrices are in memory: those of experts, and the others.
        self._expert_encoding = info.format.encoding or AT_LOAD.get(config.quantization or "")
        self._encoding = None if info.format.only_experts else self._expert_encoding
        # Whether one matrix is both the embedding and the head. The files have the last word.
        configs = info.source, info.source.get_text_config()
        self._is_tied = any(getattr(one, "tie_word_embeddings", False) for one in configs)

    def weight_bytes(self, device: torch.device, dtype: torch.dtype) -> WeightBytes:
        """This rank's bytes. It also refuses a class that cannot be served, before any download."""
        if (family := self._info.native) is None:
            return WeightBytes(other_layers=self._class.count_parameters() * dtype.itemsize)
        shape = (self._head or family).shape.part(self._ranks.shard)
        stored = getattr(self._info.source, "dtype", None)
        float_bits = 8 * dtype.itemsize
        if device.type == "cpu" and stored in (torch.bfloat16, torch.float16):
            float_bits = 16  # A CPU keeps these as they are, whatever the dtype.

        def size(parameters: int, encoding: Encoding | None) -> int:
            return int(parameters * (encoding.bits if encoding else float_bits)) // 8

        head = size(len(shape.tokens) * shape.hidden_size, None)
        return WeightBytes(
            embedding=(0 if self._is_tied else head) + size(shape.per_layer_parameters, None),
            head=head,
            experts=size(shape.expert_parameters, self._expert_encoding),
            other_layers=size(shape.layer_parameters - shape.expert_parameters, self._encoding),
        )

    def load(self, kernels: Kernels, dtype: torch.dtype) -> tuple[Model, VisionTower | None]:
        vision = self._vision
        decoder: Model
        if family := self._info.native:
            root = replace(self._open(kernels), adapters=_adapter_store(self._config, kernels))
            decoder = self._load_native(family, root)
            _refuse_unread(family, root)
            model = self._class.load_without_text(dtype).to(kernels.device) if vision else None
        else:
            # Imported late, because transformers' model code takes seconds to load.
            from engine.models.wrapped import WrappedDecoder

            decoder = WrappedDecoder(model := self._class.load(dtype).to(kernels.device))
        context = self._info.max_model_len
        return decoder, VisionTower(model, vision, self._config, dtype, context) if vision else None

    def check_checkpoint(self) -> None:
        """Download it, and refuse what its headers show to be wrong. This takes no memory."""
        headers = HeadersOnly(self._config)
        # Unpacking a quantized format can depend on its values.
        if (family := self._info.native) and self._info.format.encoding is None:
            kernels = TorchKernels(torch.device("meta"), torch.float32)
            self._load_native(family, Scope(headers, Floats(), kernels))

    def load_without_head(self, family: ModelFamily, kernels: Kernels) -> Model:
        """Loads a model of which only the hidden states are wanted."""
        root = self._open(kernels)
        decoder = family.load(_text_model(root), None)
        _refuse_unread(family, root)
        return decoder

    def _open(self, kernels: Kernels) -> Scope:
        weights, encoding = open_weights(self._config, kernels.device), self._expert_encoding
        group_size = encoding.group_size if encoding else None
        root = Scope(weights, self._info.format, kernels, ranks=self._ranks, group_size=group_size)
        is_random = self._config.load_format == "dummy"
        if is_random or self._info.format.encoding is None:
            root = replace(root, expert_encoding=self._expert_encoding, encoding=self._encoding)
        return replace(root, format=Floats()) if is_random else root

    def _load_native(self, family: ModelFamily, root: Scope) -> Decoder:
        model = _text_model(root)
        head = next((root / name for name in HEADS if (root / name).exists), root / "lm_head")
        stored = [one for one in (model / family.embedding_name, head) if one.exists]
        # As in transformers, a tie yields to a head that differs. Merged fine-tunes have one.
        self._is_tied = self._is_tied and (len(stored) < 2 or _are_equal(*stored))
        decoder = (
            family.load(model, None, *stored[:1]) if self._is_tied else family.load(model, head)
        )
        if self._head:
            self._head.add_to(decoder, root, model)
        return decoder


def adapter_shapes(config: EngineConfig, family: ModelFamily) -> dict[str, MatrixShape]:
    """The shapes that the model's `AdapterStore` will have, found without reading any weights."""
    kernels = TorchKernels(torch.device("meta"), torch.float32)
    store = _adapter_store(config, kernels)
    assert store is not None
    family.load(Scope(ShapesOnly(), Floats(), kernels, adapters=store), None)
    names = {word for name in store.shapes for word in name.split(".")}
    if unknown := set(config.lora_target_modules) - names:
        raise StartupError(f"lora_target_modules: the model has no {min(unknown)!r}")
    return store.shapes


def _adapter_store(config: EngineConfig, kernels: Kernels) -> AdapterStore | None:
    if not config.takes_adapters:
        return None
    return AdapterStore(kernels, config.max_loras, config.max_lora_rank, config.lora_target_modules)


def _text_model(root: Scope) -> Scope:
    """A checkpoint that has no head may have its tensors at the top."""
    models = root, *(root / name for name in TEXT_MODELS)
    return next((one for one in models if (one / "layers").exists), root / "model")


def _are_equal(one: Scope, other: Scope) -> bool:
    """False if either is quantized, or if only their headers are at hand."""
    if (shape := one.shape_of("weight")) is None or shape != other.shape_of("weight"):
        return False
    pair = one.read("weight", *shape), other.read("weight", *shape)
    return all(each.dtype in FLOATS and not each.is_meta for each in pair) and torch.equal(*pair)


def _refuse_unread(family: ModelFamily, root: Scope) -> None:
    # Only the first rank reads the bias of a matrix whose product the ranks add up.
    if isinstance(root.weights, Checkpoint) and root.ranks.shard.rank == 0:
        layers = _text_model(root) / "layers"
        root.weights.refuse_unread_in(tuple(f"{layers.prefix}{one}." for one in family.layers))
