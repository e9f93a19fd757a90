"""Nemotron-H, and so Nemotron Nano 2 and Nemotron 3.

Each layer has one part: Mamba-2, attention without RoPE, an MLP or experts. MLPs have no gates.
"""

from copy import copy
from dataclasses import replace
from typing import Any

from engine.kernels.experts import RouterSpec
from engine.kernels.interface import SQUARED_RELU, Activation
from engine.kv_cache import CacheSpec, StateSpec
from engine.layers.context import Scope
from engine.layers.decoder import DecoderLayer
from engine.layers.linear import Linear
from engine.layers.linear_attention import Mamba2
from engine.layers.rope import Rope
from engine.layers.shape import ModelShape
from engine.models.families.family import MLP, Mixer
from engine.models.families.moe import MoeFamily
from engine.models.refusals import refuse_unless

_CACHING = "full_attention", "linear_attention"


class NemotronH(MoeFamily):
    architecture = "NemotronHForCausalLM"
    layer_types = *_CACHING, "mlp", "moe"
    embedding_name, final_norm_name, attention_name = "embeddings", "norm_f", "mixer"
    mlp_names = expert_names = "up_proj", "down_proj"

    def __init__(self, config: Any, max_model_len: int) -> None:
        refuse_unless("mamba_hidden_act", config.mamba_hidden_act, ("silu", "swish"))
        refuse_unless("sliding_window", config.sliding_window, (None,))
        config = copy(config)
        config.rms_norm_eps = config.layer_norm_epsilon
        super().__init__(config, max_model_len)

    def measure(self) -> ModelShape:
        shape = super().measure()
        layers = zip(shape.caches, self.kinds, strict=True)
        return replace(shape, caches=tuple(spec for spec, kind in layers if kind in _CACHING))

    def activation(self, field: str = "mlp_hidden_act") -> Activation:
        refuse_unless(field, getattr(self.config, field), ("relu2",))
        return SQUARED_RELU

    def rope_parameters(self, kind: str) -> dict[str, Any]:
        return {"rope_type": "default"}

    def has_rope(self) -> bool:
        return False

    def cache_spec(self, layer: int) -> CacheSpec:
        if self.kinds[layer] != "linear_attention":
            return super().cache_spec(layer)
        return StateSpec(
            rule="selective_scan",
            num_key_heads=self.config.n_groups,
            num_value_heads=self.config.mamba_num_heads,
            key_dim=self.config.ssm_state_size,
            value_dim=self.config.mamba_head_dim,
            taps=self.config.conv_kernel,
        )

    def router_spec(self) -> RouterSpec:
        config = self.config
        rule = {"renormalize": config.norm_topk_prob, "scale": config.routed_scaling_factor}
        groups = {"num_groups": config.n_group, "top_groups": config.topk_group}
        return replace(super().router_spec(), sigmoid=True, **rule, **groups)

    def has_experts(self, layer: int) -> bool:
        return self.kinds[layer] == "moe"

    def expert_sizes(self) -> tuple[int, int, int]:
        count, hidden, width = super().expert_sizes()
        return count, self.config.moe_latent_size or hidden, width

    def expert_width(self) -> int:
        return self.config.moe_intermediate_size

    def mlp_width(self, layer: int) -> int:
        shared = self.config.moe_shared_expert_intermediate_size
        return {"mlp": self.config.intermediate_size, "moe": shared}.get(self.kinds[layer], 0)

    def layer(self, scope: Scope, index: int, rope: Rope | None) -> DecoderLayer:
        if self.kinds[index] in _CACHING:
            part = self.attention(scope, sum(kind in _CACHING for kind in self.kinds[:index]), None)
        else:
            part = self.mlp(scope, index)
        norm = self.norm(scope, "norm")
        return DecoderLayer(
            kernels=scope.kernels, ranks=scope.ranks, attention_norm=norm, attention=part
        )

    def attention(self, layer: Scope, index: int, rope: Rope | None) -> Mixer:
        """`index` counts only the layers that have a cache."""
        if not isinstance(spec := self.shape.caches[index], StateSpec):
            return super().attention(layer, index, rope)
        return Mamba2(
            layer / "mixer",
            layer=index,
            spec=spec,
            hidden_size=self.shape.hidden_size,
            norm_eps=self.config.rms_norm_eps,
            bias=self.config.use_bias,
            conv_bias=self.config.use_conv_bias,
            step_limits=self.config.time_step_limit,
        )

    def mlp(self, layer: Scope, index: int) -> MLP:
        mixer, bias = layer / "mixer", self.config.mlp_bias
        if not self.has_experts(index):
            return self.gated_mlp(mixer, index, bias=bias)
        latent, hidden = None, self.shape.hidden_size
        if size := self.config.moe_latent_size:
            # The ranks' results are added up, so only one of them adds the last bias.
            is_first = layer.ranks.shard.rank == 0
            latent = (
                Linear.read(mixer / "fc1_latent_proj", size, hidden, bias),
                Linear.read(mixer / "fc2_latent_proj", hidden, size, bias and is_first),
            )
        count = self.config.n_routed_experts
        return self.mixture(
            mixer / "gate",
            mixer / "experts",
            choice_bias=(mixer / "gate").read_floats("e_score_correction_bias", count),
            shared=self.gated_mlp(mixer / "shared_experts", index, bias=bias),
            latent=latent,
        )
