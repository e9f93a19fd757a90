"""The dense decoder of Llama, Mistral, Qwen2 and Qwen3."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.interface import Attention, HeadNorms, Kernels, Linear
from engine.models.interface import Shape
from engine.models.rope import Rope
from engine.models.spec import DecoderSpec
from engine.models.weights import Weights


@dataclass(frozen=True, slots=True)
class _Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    window: int
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


def parameter_count(spec: DecoderSpec) -> int:
    """The size of the matrices, which is all but a sliver of the model."""
    attention = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
    vocabulary = spec.vocab_size * (1 if spec.tied_embeddings else 2)
    rows = spec.num_layers * (attention + 3 * spec.intermediate_size) + vocabulary
    return rows * spec.hidden_size


class Decoder:
    def __init__(
        self,
        spec: DecoderSpec,
        weights: Weights,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._spec = spec
        self._kernels = kernels
        self.shape = Shape(*(getattr(spec, name) for name in Shape._fields))
        self._rope = Rope(spec.rope, spec.head_dim, device)
        hidden, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim

        def stacked(rows_by_name: dict[str, int], *columns: int, kind: str = "weight") -> Tensor:
            whole = torch.empty(sum(rows_by_name.values()), *columns, device=device, dtype=dtype)
            parts = whole.split(list(rows_by_name.values()))
            for name, part in zip(rows_by_name, parts, strict=True):
                weights.fill(f"{name}.{kind}", part)
            return whole

        def linear(rows_by_name: dict[str, int], columns: int, bias: bool) -> Linear:
            offsets = stacked(rows_by_name, kind="bias") if bias else None
            return kernels.linear(stacked(rows_by_name, columns), offsets, shared=False)

        def layer(name: str, window: int) -> _Layer:
            attn, mlp = f"{name}.self_attn", f"{name}.mlp"
            qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
            gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
            head_norms = None
            if spec.qk_norm:
                query, key = (stacked({f"{attn}.{head}_norm": spec.head_dim}) for head in "qk")
                head_norms = HeadNorms(query, key, spec.norm_eps)
            return _Layer(
                attention_norm=stacked({f"{name}.input_layernorm": hidden}),
                qkv=linear(qkv, hidden, spec.qkv_bias),
                head_norms=head_norms,
                window=window,
                output=linear({f"{attn}.o_proj": hidden}, queries, spec.output_bias),
                mlp_norm=stacked({f"{name}.post_attention_layernorm": hidden}),
                gate_up=linear(gate_up, hidden, spec.mlp_bias),
                down=linear({f"{mlp}.down_proj": hidden}, inner, spec.mlp_bias),
            )

        self._embedding = stacked({"model.embed_tokens": spec.vocab_size}, hidden)
        self._head = (
            kernels.linear(self._embedding, None, shared=True)
            if spec.tied_embeddings
            else linear({"lm_head": spec.vocab_size}, hidden, bias=False)
        )
        self._layers = [layer(f"model.layers.{i}", window) for i, window in enumerate(spec.windows)]
        self._final_norm = stacked({"model.norm": hidden})

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embedding.index_select(0, token_ids)

    def forward(
        self, embeddings: Tensor, positions: Tensor, attention: Attention, kv_cache: Tensor
    ) -> Tensor:
        kernels, eps = self._kernels, self._spec.norm_eps
        cos, sin = self._rope(positions)
        residual, update = embeddings, None
        for layer, cache in zip(self._layers, kv_cache, strict=True):
            qkv = layer.qkv(kernels.add_rms_norm(residual, update, layer.attention_norm, eps))
            heads = qkv.view(qkv.shape[0], -1, self._spec.head_dim)
            queries = kernels.rotate_and_store(
                heads, cos, sin, layer.head_norms, cache, attention.locations
            )
            update = layer.output(attention(queries, cache, layer.window).flatten(1))
            gate_up = layer.gate_up(kernels.add_rms_norm(residual, update, layer.mlp_norm, eps))
            update = layer.down(kernels.silu_multiply(gate_up))
        return kernels.add_rms_norm(residual, update, self._final_norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)
