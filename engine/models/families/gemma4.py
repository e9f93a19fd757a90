"""Gemma 4. Its two kinds of attention have heads of different sizes.

The small models give each layer an embedding of its own, and their last layers read the keys and
values of earlier ones. One model has experts beside each MLP.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from engine.kernels.experts import RouterSpec
from engine.kernels.interface import AttentionSpec
from engine.layers.attention import Projections, SelfAttention
from engine.layers.context import ForwardContext, Scope
from engine.layers.decoder import Decoder, DecoderLayer, RMSNorm
from engine.layers.mlp import MixtureOfExperts
from engine.layers.per_layer_embeddings import PerLayerEmbeddings, PerLayerGate
from engine.layers.rope import Rope
from engine.layers.shape import ModelShape
from engine.models.families.family import MLP, Mixer
from engine.models.families.gemma import Gemma2
from engine.models.families.moe import MoeFamily
from engine.models.refusals import refuse_unless


class _Experts(NamedTuple):
    mixture: MixtureOfExperts
    router_norm: RMSNorm
    input_norm: RMSNorm
    output_norm: RMSNorm
    # For the output of the MLP beside them.
    mlp_output_norm: RMSNorm


@dataclass(frozen=True, kw_only=True)
class _Layer(DecoderLayer):
    attention_output_norm: RMSNorm
    mlp_norm: RMSNorm
    mlp: MLP
    mlp_output_norm: RMSNorm
    experts: _Experts | None
    gate: PerLayerGate | None
    # What the whole residual is multiplied by at the end.
    scalar: float

    def __call__(self, residual: Tensor, update: Tensor | None, context: ForwardContext) -> Any:
        """It leaves no update for the next layer to add."""
        update = self._summed(self.attention(self.attention_norm(residual, update), context))
        x = self.mlp_norm(residual, self.attention_output_norm(update))
        update, mixed = self._summed(self.mlp(x, context)), None
        if experts := self.experts:
            x, routed = experts.input_norm(residual), experts.router_norm(residual)
            mixed = experts.output_norm(self._summed(experts.mixture(x, context, routed)))
            update = experts.mlp_output_norm(update)
        total = self.kernels.add_rms_norm(residual, self.mlp_output_norm(update, mixed), None, 0)
        if self.gate:
            self.kernels.add_rms_norm(residual, self.gate(total, context), None, 0)
        self.kernels.add_rms_norm(residual, residual, None, 0, self.scalar - 1)


class Gemma4(Gemma2, MoeFamily):
    architecture = "Gemma4ForCausalLM"
    norm_offset, has_plain_caches = 0.0, False

    def __init__(self, config: Any, max_model_len: int) -> None:
        self._first_shared = config.num_hidden_layers - config.num_kv_shared_layers
        self._embedding_width = getattr(config, "hidden_size_per_layer_input", 0) or 0
        if self._embedding_width:
            tokens = config.vocab_size_per_layer_input
            refuse_unless("vocab_size_per_layer_input", tokens, (config.vocab_size,))
        super().__init__(config, max_model_len)
        # A model that drafts for another has no cache of its own for some kind of layer.
        usable = range(len(self.layers) - max(map(self.kinds.index, self.kinds)))
        refuse_unless("num_kv_shared_layers", config.num_kv_shared_layers, tuple(usable))

    def measure(self) -> ModelShape:
        shape = super().measure()
        tables = shape.vocab_size * len(self.layers) * self._embedding_width
        return replace(
            shape, caches=shape.caches[: self._first_shared], per_layer_parameters=tables
        )

    def heads_of(self, kind: str) -> tuple[int, int]:
        own = self.config.per_layer_config[kind]
        return own.num_key_value_heads, own.head_dim

    def attention_spec(self, window: int) -> AttentionSpec:
        return AttentionSpec(scale=1.0, window=window)

    def projections(self) -> Projections:
        return replace(super().projections(), norms="each head", value_norm=True)

    def mlp_width(self, layer: int) -> int:
        is_doubled = self.config.use_double_wide_mlp and layer >= self._first_shared
        return self.config.intermediate_size * (1 + is_doubled)

    def has_experts(self, layer: int) -> bool:
        return getattr(self.config, "enable_moe_block", False)

    def router_spec(self) -> RouterSpec:
        return RouterSpec(num_experts=self.config.num_experts, top_k=self.config.top_k_experts)

    def expert_width(self) -> int:
        return self.config.moe_intermediate_size

    def load(self, model: Scope, lm_head: Scope | None, table: Scope | None = None) -> Decoder:
        decoder = super().load(model, lm_head, table)
        if self._embedding_width:
            decoder.per_layer_embeddings = PerLayerEmbeddings(model, self.config)
        return decoder

    def layer(self, scope: Scope, index: int, rope: Rope | None) -> DecoderLayer:
        gate = None
        if width := self._embedding_width:
            norm = self.norm(scope, "post_per_layer_input_norm")
            gate = PerLayerGate(scope, index, self.shape, width, norm)
        scalar = scope.read("layer_scalar", 1)
        return _Layer(
            **vars(super().layer(scope, index, rope)),
            experts=self._experts(scope) if self.has_experts(index) else None,
            gate=gate,
            scalar=1.0 if scalar.is_meta else float(scalar),
        )

    def attention(self, layer: Scope, index: int, rope: Rope | None) -> Mixer:
        kind, scope = self.kinds[index], layer / "self_attn"
        # The last layer of its kind that has a cache.
        owner = max(
            at for at in range(min(index + 1, self._first_shared)) if self.kinds[at] == kind
        )
        values_are_keys = self.config.attention_k_eq_v and kind == "full_attention"
        if owner != index:
            # Google's checkpoints have these all the same.
            scope.skip("k_proj", "v_proj", "k_norm")
        kv_heads, head_dim = self.heads_of(kind)
        spec = self.attention_spec(self.shape.caches[owner].window)
        return SelfAttention(
            scope,
            layer=owner,
            shape=replace(self.shape, num_kv_heads=kv_heads, head_dim=head_dim),
            # An image's tokens see its later ones only in the layers that have a window.
            spec=replace(spec, always_causal=kind == "full_attention"),
            projections=replace(self.projections(), values_are_keys=values_are_keys),
            rope=rope,
            norm_eps=self.config.rms_norm_eps,
            norm_offset=0.0,
            owner=None if owner == index else layer.beside(str(owner)) / "self_attn",
        )

    def mlp(self, layer: Scope, index: int) -> MLP:
        return self.gated_mlp(layer / "mlp", index)

    def _experts(self, layer: Scope) -> _Experts:
        router, hidden = layer / "router", self.shape.hidden_size
        scales = router.read_floats("per_expert_scale", self.config.num_experts)
        weight = router.read_floats("scale", hidden) * hidden**-0.5
        names = "pre_feedforward_layernorm_2", *(f"post_feedforward_layernorm_{n}" for n in (2, 1))
        return _Experts(
            self.mixture(router / "proj", layer / "experts", expert_scales=scales),
            RMSNorm(layer.kernels, weight, self.config.rms_norm_eps),
            *(self.norm(layer, name) for name in names),
        )


class Gemma4Unified(Gemma4):
    architecture = "Gemma4UnifiedForCausalLM"
