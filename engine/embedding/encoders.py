"""Loads what gives an input's pooled states: our own layers, or else the transformers class."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.config import EngineConfig, StartupError
from engine.embedding.bert import Bert, count_parameters, is_plain_bert
from engine.embedding.decoder import UncachedDecoder
from engine.embedding.packing import SHORTEST_SHARE_IN_TRANSFORMERS, PackedInputs
from engine.embedding.recipe import Recipe, own_class
from engine.execution.startup.device import choose_dtype
from engine.execution.startup.kernels import KernelChooser, first_kernels
from engine.execution.startup.memory import check_weights_fit
from engine.layers.context import Scope
from engine.models.checkpoints.config import read_quantization
from engine.models.checkpoints.weights import open_weights
from engine.models.classes import ModelClass
from engine.models.families import ModelFamily
from engine.models.formats import Floats
from engine.models.info import ModelInfo, attends_both_ways, read_info
from engine.models.loading import Loader
from engine.models.refusals import refuse_unless
from engine.sharding.ranks import ALONE

# It gives a row of float32 for each input.
Encoder = Callable[[PackedInputs], Tensor]


class LoadedEncoder(NamedTuple):
    encoder: Encoder
    dtype: torch.dtype
    weight_bytes: int
    # The names of the GPU kernels that failed their trial.
    fallbacks: tuple[str, ...] = ()


def load_encoder(config: EngineConfig, recipe: Recipe, device: torch.device) -> LoadedEncoder:
    source, modes = recipe.source, recipe.modes
    config = config.model_copy(update={"runner": "pooling", "max_model_len": recipe.max_model_len})
    is_quantized = bool(config.quantization or read_quantization(config))
    is_bert = is_plain_bert(source) and not is_quantized and config.model_impl != "transformers"
    if not is_bert and (info := _native_decoder(config, is_quantized)):
        return _load_decoder(config, info, modes, device)
    dtype = choose_dtype(config, device, source.model_type)
    if is_bert:
        kernels = first_kernels(device, dtype, dtype)
        bert = Bert(Scope(open_weights(config, device), Floats(), kernels), source, modes)
        return LoadedEncoder(bert, dtype, count_parameters(source) * dtype.itemsize)
    model = (
        ModelClass(config, source, takes_images=False, classifies=not modes).load(dtype).to(device)
    )
    model.config.use_cache = False
    if attends_both_ways(source):
        _refuse_if_causal(model.base_model)
    weight_bytes = model.num_parameters() * dtype.itemsize
    return LoadedEncoder(partial(_through_transformers, model, modes), dtype, weight_bytes)


def _native_decoder(config: EngineConfig, is_quantized: bool) -> ModelInfo | None:
    if config.model_impl == "transformers" and not is_quantized:
        return None
    try:
        info = read_info(config.model_copy(update={"model_impl": "native"}))
        assert info.native is not None
        _refuse_unless_plain_attention(info.native)
    except StartupError as error:
        if is_quantized:
            raise StartupError(f"quantized weights need a native decoder, but {error}") from error
        if config.model_impl == "native":
            raise
        return None
    return info


def _load_decoder(
    config: EngineConfig, info: ModelInfo, modes: tuple[str, ...], device: torch.device
) -> LoadedEncoder:
    assert info.native is not None
    loader = Loader(config, info, vision=None)
    dtype = choose_dtype(config, device, info.native.config.model_type, info.format.encoding)
    sizes = loader.weight_bytes(device, dtype)
    check_weights_fit(config, device, ALONE, weight_bytes := sum(sizes) - sizes.embedding)
    chooser = KernelChooser(config, kernels := first_kernels(device, dtype, dtype))
    model = loader.load_without_head(info.native, kernels)
    chooser.adopt_kernels(model, ALONE)
    return LoadedEncoder(
        UncachedDecoder(model, modes), dtype, weight_bytes, tuple(chooser.fallbacks)
    )


@torch.inference_mode()
def _refuse_if_causal(model: Any) -> None:
    """Some classes pass over `is_causal`. Their first token then does not see the second."""
    pairs = torch.tensor([[0, 1], [0, 2]]) + model.get_input_embeddings().num_embeddings // 2
    states = (model(input_ids=pair[None].to(model.device)).last_hidden_state for pair in pairs)
    if torch.equal(*(one[0, 0] for one in states)):
        raise StartupError(f"the model attends both ways, which {type(model).__name__} cannot")


def _through_transformers(model: Any, modes: tuple[str, ...], inputs: PackedInputs) -> Tensor:
    """Without modes, the class pools by itself and gives logits."""
    parts, padding = [], getattr(model.config, "pad_token_id", None)
    types = inputs.token_types if getattr(model.config, "type_vocab_size", 0) > 1 else None
    for group in inputs.groups(SHORTEST_SHARE_IN_TRANSFORMERS):
        token_ids = group.padded(inputs.token_ids)
        mask = torch.ones_like(token_ids) if group.is_real is None else group.is_real.long()
        if not modes and padding is not None:  # Some heads find the last token by this.
            token_ids = token_ids.where(mask.bool(), padding)
        more = {} if types is None else {"token_type_ids": group.padded(types)}
        output = model(input_ids=token_ids, attention_mask=mask, **more)
        parts.append(group.unpadded(output.last_hidden_state) if modes else output.logits)
    return inputs.pool(modes, torch.cat(parts)) if modes else torch.cat(parts).float()


def _refuse_unless_plain_attention(family: ModelFamily) -> None:
    features = {
        "linear attention": family.shape.has_states,
        "latents, or layers that share a cache": not family.has_plain_caches,
        "longrope": family.shape.short_context,
        "attention sinks": family.projections().sinks,
        "attn_logit_softcapping": family.attention_spec(0).softcap,
        "a class of its own": own_class(family.config),
    }
    for name, is_used in features.items():
        refuse_unless(f"embedding model with {name}", bool(is_used), (False,))
