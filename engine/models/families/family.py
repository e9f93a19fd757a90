"""What most decoders have in common. A family overrides the methods where it differs."""

from typing import Any, ClassVar

from torch import Tensor

from engine.kernels.interface import AttentionSpec
from engine.layers.attention import Projections, SelfAttention
from engine.layers.context import Scope
from engine.layers.decoder import Decoder, DecoderLayer
from engine.layers.linear import Embedding, Linear
from engine.layers.mlp import GatedMLP
from engine.layers.norm import RMSNorm
from engine.layers.rope import ROPE_TYPES, make_rope_table
from engine.layers.shape import ModelShape
from engine.models.refusals import refuse_unless


class Family:
    # The class that config.json names under `architectures`.
    architecture: ClassVar[str]
    # The values of the config's `layer_types` that `window` honours.
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)

    def __init__(self, config: Any) -> None:
        """From transformers' config of the text model. Refuses what the layers cannot do."""
        self.config = config
        refuse_unless("hidden_act", config.hidden_act, ("silu", "swish"))
        rope = config.rope_parameters
        refuse_unless("rope_type", rope.get("rope_type"), ROPE_TYPES)
        refuse_unless("partial_rotary_factor", rope.get("partial_rotary_factor"), (None, 1))
        softcap = getattr(config, "attn_logit_softcapping", None)
        refuse_unless("attn_logit_softcapping", softcap, (None,))
        for kind in getattr(config, "layer_types", None) or ():
            refuse_unless("layer_types", kind, self.layer_types)
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        attention = 2 * (heads + config.num_key_value_heads) * head_dim
        per_layer = (attention + 3 * config.intermediate_size) * config.hidden_size
        self.shape = ModelShape(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            num_layers=config.num_hidden_layers,
            num_heads=heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            layer_parameters=config.num_hidden_layers * per_layer,
            intermediate_size=config.intermediate_size,
        )

    def count_parameters(self) -> int:
        """The size of the matrices, which is all but a sliver of the model."""
        shape = self.shape
        tables = 1 if self.config.tie_word_embeddings else 2
        return shape.layer_parameters + tables * shape.vocab_size * shape.hidden_size

    def load(self, scope: Scope, max_model_len: int, tied_embeddings: bool) -> Decoder:
        shape, model = self.shape, scope / "model"
        rope_table = make_rope_table(self.config, shape.head_dim, max_model_len)
        rope_table = rope_table.to(scope.kernels.device)
        embedding = Embedding(model, shape.hidden_size, {"embed_tokens": shape.vocab_size})
        head: Linear = embedding
        if not tied_embeddings:
            head = Linear(scope, shape.hidden_size, {"lm_head": shape.vocab_size})
        layers = [
            self.layer(model / f"layers.{index}", index, rope_table)
            for index in range(shape.num_layers)
        ]
        final_norm = self.norm(model / "norm")
        return Decoder(
            shape=shape, embedding=embedding, layers=layers, final_norm=final_norm, head=head
        )

    def layer(self, scope: Scope, index: int, rope_table: Tensor) -> DecoderLayer:
        return DecoderLayer(
            attention_norm=self.norm(scope / "input_layernorm"),
            attention=SelfAttention(
                scope / "self_attn",
                layer=index,
                shape=self.shape,
                spec=AttentionSpec(scale=self.shape.head_dim**-0.5, window=self.window(index)),
                projections=self.projections(),
                rope_table=rope_table,
            ),
            mlp_norm=self.norm(scope / "post_attention_layernorm"),
            mlp=self.mlp(scope / "mlp"),
        )

    def norm(self, scope: Scope) -> RMSNorm:
        return RMSNorm(scope, self.shape.hidden_size, self.config.rms_norm_eps)

    def projections(self) -> Projections:
        return Projections()

    def window(self, layer: int) -> int:
        """How many tokens a query of this layer sees. 0 is all of them."""
        return 0

    def mlp(self, scope: Scope) -> GatedMLP:
        return GatedMLP(scope, self.shape.hidden_size, self.config.intermediate_size)
