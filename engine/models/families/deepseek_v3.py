"""DeepSeek V3 and the models built like it: latent attention, and experts as GLM-4.5 has them."""

import math
from typing import Any

from engine.kv_cache import CacheSpec, LatentCacheSpec
from engine.layers.context import Scope
from engine.layers.latent_attention import LatentAttention
from engine.layers.rope import Rope
from engine.models.families.family import Mixer
from engine.models.families.glm4 import Glm4Moe
from engine.models.refusals import refuse_unless


class DeepseekV3(Glm4Moe):
    architecture = "DeepseekV3ForCausalLM"
    partial_rope, has_plain_caches = False, False

    def __init__(self, config: Any, max_model_len: int) -> None:
        # Only the code in the models' own repositories reads these.
        for name, usual in {
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
        }.items():
            refuse_unless(name, getattr(config, name, usual), (usual,))
        super().__init__(config, max_model_len)
        self.interleaved_rope = config.rope_interleave

    def heads_of(self, kind: str) -> tuple[int, int]:
        """Only the rotary part of a key is a head, which all the queries share."""
        return 1, self.config.qk_rope_head_dim

    def cache_spec(self, layer: int) -> CacheSpec:
        heads, rope_dim = self.config.num_attention_heads, self.config.qk_rope_head_dim
        width = self.config.kv_lora_rank + rope_dim
        return LatentCacheSpec(num_heads=heads, head_dim=width, rope_dim=rope_dim)

    def attention_parameters(self, kind: str) -> int:
        config, hidden = self.config, self.config.hidden_size
        query_rank, rank = config.q_lora_rank or 0, config.kv_lora_rank
        per_head = (query_rank or hidden) * config.qk_head_dim + hidden * config.v_head_dim
        per_head += rank * (config.qk_nope_head_dim + config.v_head_dim)
        return config.num_attention_heads * per_head + hidden * (query_rank + rank)

    def attention(self, layer: Scope, index: int, rope: Rope | None) -> Mixer:
        assert rope is not None
        scale, scaling = self.config.qk_head_dim**-0.5, self.config.rope_parameters
        if scaling["rope_type"] != "default" and (slope := scaling.get("mscale_all_dim")):
            scale *= (1 + 0.1 * slope * math.log(max(scaling["factor"], 1))) ** 2
        return LatentAttention(layer / "self_attn", self.config, index, scale, rope)


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash."""

    architecture = "Glm4MoeLiteForCausalLM"

    def has_experts(self, layer: int) -> bool:
        # The layers that draft come after those that the config lists.
        return self.config.mlp_layer_types[layer:][:1] != ["dense"]
