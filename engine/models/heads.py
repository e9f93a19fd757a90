"""Finds a draft head's weights: in the served model's checkpoint (MTP), or in their own (EAGLE-3).

A head's layer is built as if the model had one more, so that its cache is the last of the model's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LlamaConfig

from engine.config import EngineConfig, SpeculativeConfig, StartupError
from engine.layers.attention import Projections
from engine.layers.context import Scope
from engine.layers.decoder import Decoder
from engine.layers.draft_heads import Eagle3Head, MtpHead, tap_layers
from engine.layers.linear import Linear
from engine.layers.vocabulary import Embedding
from engine.models.checkpoints.config import read_quantization
from engine.models.checkpoints.files import one_line, read_json
from engine.models.checkpoints.weights import Checkpoint, HeadersOnly, open_weights
from engine.models.families import ModelFamily
from engine.models.families.llama import Llama
from engine.models.formats import format_of
from engine.models.info import ModelInfo
from engine.models.refusals import refuse_unless

_FULL = "full_attention"


class _MtpNames(NamedTuple):
    embedding_norm: str
    features_norm: str
    projection: str
    final_norm: str
    # The module that has those, and the layer. None if all are in a layer after the model's last.
    module: str | None = None


_QWEN = _MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", module="mtp")
_DEEPSEEK = _MtpNames("enorm", "hnorm", "eh_proj", "shared_head.norm")
_MTP_NAMES = dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _QWEN)
_MTP_NAMES |= dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), _DEEPSEEK)
# Variants of EAGLE-3 that a config may turn on.
_UNSUPPORTED = "norm_before_fc", "fc_norm", "norm_output", "parallel_drafting", "sliding_window"


def plan_head(config: EngineConfig, info: ModelInfo) -> "Mtp | Eagle3 | None":
    """It reads no weights, and refuses what the configs show to be wrong."""
    if not (speculation := config.speculative_config) or not speculation.has_head:
        return None
    if info.native is None:
        raise StartupError(f"the method {speculation.method} needs a model of a native family")
    if speculation.draft_tensor_parallel_size not in (None, ranks := config.tensor_parallel_size):
        raise StartupError(
            f"a draft head is split as the model is, so draft_tensor_parallel_size must be {ranks}"
        )
    if speculation.method == "mtp":
        return Mtp(info.native)
    return Eagle3(config, speculation, info.native)


def is_eagle3(fields: dict[str, Any]) -> bool:
    return "draft_vocab_size" in fields or "eagle3" in str(fields.get("architectures")).lower()


class Mtp:
    """Of several such layers in a checkpoint, the first drafts every token."""

    def __init__(self, served: ModelFamily) -> None:
        config = deepcopy(served.config)
        if config.model_type not in _MTP_NAMES:
            raise StartupError(
                f"the method mtp is for models of the types {', '.join(_MTP_NAMES)}, "
                f"and this is a {config.model_type}"
            )
        config.num_hidden_layers += 1
        if getattr(config, "layer_types", None):
            config.layer_types = [*config.layer_types, _FULL]
        self._family = type(served)(config, served.max_model_len)
        # With the head's layer.
        self.shape = self._family.shape

    def add_to(self, decoder: Decoder, root: Scope, model: Scope) -> None:
        family, index, width = self._family, self._family.layers[-1], self.shape.hidden_size
        names = _MTP_NAMES[family.config.model_type]
        module = root / names.module if names.module else model / f"layers.{index}"
        module = replace(module, adapters=None)
        if isinstance(root.weights, Checkpoint) and not module.exists:
            raise StartupError(
                f"the method mtp needs tensors named {module.prefix}*, and finds none"
            )
        layer = module / "layers.0" if names.module else module
        # The places of an image's tokens are only in the model's own table.
        [table] = decoder.rope_tables
        rope = family.rope(module, _FULL)._replace(table=table)
        decoder.draft_head = MtpHead(
            model=decoder,
            embedding=decoder.embedding,
            embedding_norm=family.norm(module, names.embedding_norm),
            features_norm=family.norm(module, names.features_norm),
            projection=Linear.read(module / names.projection, width, 2 * width),
            layer=family.layer(layer, index, rope),
            final_norm=family.norm(module, names.final_norm),
        )
        _add_cache(decoder, family)


class _Eagle3Layer(Llama):
    def projections(self) -> Projections:
        return replace(super().projections(), input_size=2 * self.config.hidden_size)


class Eagle3:
    """In the layout of the paper's code and of SpecForge, or in that of `speculators`."""

    def __init__(
        self, config: EngineConfig, speculation: SpeculativeConfig, served: ModelFamily
    ) -> None:
        shared = config.model_dump(include={"download_dir", "load_format", "hf_token"})
        self._config = EngineConfig(
            **shared, **speculation.model_dump(include={"model", "revision"})
        )
        with self._naming_errors():
            self._fields = fields = read_json(self._config, "config.json")
            if not is_eagle3(fields):
                raise StartupError("its config.json is not that of an EAGLE-3 head")
            refuse_unless("method", fields.get("speculators_model_type"), (None, "eagle3"))
            self._format = format_of(read_quantization(self._config))
            refuse_unless("quantization", speculation.quantization, (None, *self._format.names))
            self._family = family = _eagle3_family(fields, served)
            self._layer_ids = _tapped_layers(fields, len(served.layers))
            if obstacle := family.why_not_split(ranks := config.tensor_parallel_size):
                raise StartupError(f"its {obstacle} cannot be split {ranks} ways")
        own, width = family.shape, family.shape.hidden_size
        self._num_tokens = fields.get("draft_vocab_size") or own.vocab_size
        added = own.layer_parameters // len(family.layers) + (self._num_tokens + 4 * width) * width
        # With the head's parameters.
        self.shape = replace(served.shape, layer_parameters=served.shape.layer_parameters + added)

    def add_to(self, decoder: Decoder, root: Scope, model: Scope) -> None:
        """`root` is the served model's."""
        with self._naming_errors():
            if isinstance(root.weights, HeadersOnly):
                scope = Scope(HeadersOnly(self._config), self._format, root.kernels)
                if self._format.encoding:  # Unpacking it can depend on its values.
                    return
            else:
                weights, encoding = (
                    open_weights(self._config, root.kernels.device),
                    self._format.encoding,
                )
                group_size = encoding.group_size if encoding else None
                scope = Scope(
                    weights, self._format, root.kernels, ranks=root.ranks, group_size=group_size
                )
            decoder.draft_head = self._load(
                decoder, scope / "model" if (scope / "model").exists else scope, scope
            )
            # Training may have left copies of the served model's own.
            scope.skip("verifier_norm", "verifier_lm_head")
            if type(scope.weights) is Checkpoint and root.ranks.shard.rank == 0:
                scope.weights.refuse_unread_in(("",))
        _add_cache(decoder, self._family)

    def _load(self, decoder: Decoder, scope: Scope, root: Scope) -> Eagle3Head:
        family, served = self._family, decoder.shape
        width, table = family.shape.hidden_size, scope / "embed_tokens"
        module = scope / "midlayer" if (scope / "midlayer").exists else scope / "layers.0"
        layer = family.layer(module, family.layers[-1], family.rope(scope, _FULL))
        embedding = decoder.embedding
        if table.exists or width != served.hidden_size:
            embedding = Embedding(table, served.vocab_size, width)
        return Eagle3Head(
            embedding=embedding,
            embedding_norm=layer.attention_norm,
            features_norm=family.norm(module, "hidden_norm"),
            projection=Linear.read(scope / "fc", width, len(self._layer_ids) * served.hidden_size),
            layer=layer,
            final_norm=family.norm(scope, "norm"),
            lm_head=Linear.read(root / "lm_head", self._num_tokens, width),
            tokens=self._read_tokens(root, served.vocab_size),
            norm_before_residual=bool(self._fields.get("norm_before_residual")),
            tapped=tap_layers(decoder, self._layer_ids),
        )

    def _read_tokens(self, scope: Scope, vocab_size: int) -> Tensor:
        """`d2t` has how far each of its tokens is from its own number."""
        tokens = torch.arange(self._num_tokens)
        is_needed = isinstance(scope.weights, Checkpoint) and len(tokens) != vocab_size
        if is_needed or scope.shape_of("d2t"):
            offsets = scope.read("d2t", len(tokens))
            tokens += 0 if offsets.is_meta else offsets.long()
        if tokens.min() < 0 or tokens.max() >= vocab_size:
            raise StartupError(f"it drafts tokens that are not among the model's {vocab_size}")
        return tokens.to(scope.kernels.device)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            raise StartupError(f"the EAGLE-3 head {self._config.model!r}: {error}") from error


def _eagle3_family(fields: dict[str, Any], served: ModelFamily) -> ModelFamily:
    of_layer = fields.get("transformer_layer_config") or fields
    settings = of_layer | fields | (fields.get("eagle_config") or {})
    # SpecForge's layer is always Llama's, though its config may name the served model's type.
    if of_layer is not fields:
        refuse_unless("model_type", of_layer.get("model_type"), (None, "llama"))
    refuse_unless("num_hidden_layers", of_layer.get("num_hidden_layers"), (None, 1))
    refuse_unless("use_aux_hidden_state", settings.get("use_aux_hidden_state"), (None, True))
    for name in _UNSUPPORTED:
        # Configs that began as Qwen's name a window that they do not use.
        if name != "sliding_window" or settings.get("use_sliding_window") is not False:
            refuse_unless(name, settings.get(name), (None, False))
    try:
        unused = dict.fromkeys(("layer_types", "bos_token_id", "eos_token_id", "pad_token_id"))
        own = {"model_type": "llama", "num_hidden_layers": len(served.shape.caches) + 1}
        config = LlamaConfig(**of_layer | unused | own)
    except Exception as error:  # transformers' validators raise classes of their own
        raise StartupError(f"cannot read config.json: {one_line(error)}") from error
    trained_for = config.vocab_size, fields.get("target_hidden_size") or config.hidden_size
    if trained_for != (found := (served.shape.vocab_size, served.shape.hidden_size)):
        sizes = "{} tokens and a hidden size of {}".format
        raise StartupError(f"it is for {sizes(*trained_for)}, and the model has {sizes(*found)}")
    family = _Eagle3Layer(config, served.max_model_len)
    refuse_unless("rope_type", family.shape.short_context and "longrope", (None,))
    return family


def _tapped_layers(fields: dict[str, Any], count: int) -> list[int]:
    """Those of the model's layers whose inputs it takes."""
    name = "eagle_aux_hidden_state_layer_ids"
    # SpecForge's field names the layers whose outputs those are.
    before = (fields.get("eagle_config") or {}).get(name)
    given = fields.get(name) or before or [2, count // 2, count - 3]
    if not isinstance(given, list) or not all(isinstance(one, int) for one in given):
        raise StartupError(f"its {name} is not a list of numbers")
    indices = sorted(one + (given is before) for one in given)
    if indices[0] < 0 or indices[-1] > count:
        raise StartupError(f"it reads the layers {given}, and the model has {count}")
    return indices


def _add_cache(decoder: Decoder, family: ModelFamily) -> None:
    own = family.shape.caches[-1].part(decoder.shape.shard)
    decoder.shape = replace(decoder.shape, caches=(*decoder.shape.caches, own))
