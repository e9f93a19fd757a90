"""What most decoders have in common. A family overrides the methods where it differs."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from engine.config import StartupError
from engine.kernels.interface import GELU_TANH, SILU, Activation, AttentionSpec
from engine.kv_cache import CacheSpec, KVCacheSpec, StateSpec
from engine.layers.attention import Projections, SelfAttention
from engine.layers.context import ForwardContext, Scope
from engine.layers.decoder import Decoder, DecoderLayer, RMSNorm, Scales
from engine.layers.mlp import MLP_NAMES, GatedMLP
from engine.layers.rope import ROPE_TYPES, Rope, make_rope, short_context
from engine.layers.shape import ModelShape
from engine.layers.table_adapters import EMBEDDING, HEAD
from engine.layers.vocabulary import Embedding, LMHead
from engine.models.refusals import refuse_unless
from engine.sharding.shard import Shard

Mixer = Callable[[Tensor, ForwardContext], Tensor]
MLP = Callable[[Tensor, ForwardContext], Tensor]

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH}
WINDOWED = ("full_attention", "sliding_attention")


class NormNames(NamedTuple):
    """The names of a layer's norms in the checkpoint, or None for one that the model lacks."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


class ModelFamily:
    # The class that config.json names under `architectures`.
    architecture: ClassVar[str]
    # The values of the config's `layer_types` that it honours.
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    # What the checkpoint calls these modules.
    embedding_name: ClassVar[str] = "embed_tokens"
    attention_name: ClassVar[str] = "self_attn"
    final_norm_name: ClassVar[str] = "norm"
    mlp_names: ClassVar[tuple[str, ...]] = MLP_NAMES
    norm_names: ClassVar[NormNames] = NormNames()
    # What is added to each weight of a norm.
    norm_offset: ClassVar[float] = 0.0
    # Whether RoPE may turn only some of a head's elements, and whether it pairs neighbours.
    partial_rope: ClassVar[bool] = False
    interleaved_rope: bool = False
    # Whether each layer of attention keeps its own keys and values, of one shape.
    has_plain_caches: ClassVar[bool] = True

    def __init__(self, config: Any, max_model_len: int) -> None:
        """Takes transformers' config of the text model, and refuses what the layers cannot do."""
        self.config, self.max_model_len = config, max_model_len
        self.layers = range(config.num_hidden_layers)
        self.kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(self.layers)
        for kind in dict.fromkeys(self.kinds):
            refuse_unless("layer_types", kind, self.layer_types)
            rope = self.rope_parameters(kind)
            refuse_unless("rope_type", rope.get("rope_type"), ROPE_TYPES)
            if not (self.partial_rope or rope["rope_type"] == "proportional"):
                refuse_unless("partial_rotary_factor", rope.get("partial_rotary_factor"), (None, 1))
        if not set(self.kinds) & set(WINDOWED):
            raise StartupError("layer_types has no layer of attention, and the KV cache needs one")
        self.shape = self.measure()

    # The model's settings

    def measure(self) -> ModelShape:
        config, widths = self.config, list(map(self.mlp_width, self.layers))
        caches, (kv_heads, head_dim) = (
            tuple(map(self.cache_spec, self.layers)),
            self.heads_of(self.kinds[0]),
        )
        per_hidden = sum(
            one.channels + 2 * one.values for one in caches if isinstance(one, StateSpec)
        )
        per_hidden += (self.activation().inputs + 1) * sum(widths)
        attention = sum(self.attention_parameters(kind) for kind in self.kinds if kind in WINDOWED)
        return ModelShape(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            caches=caches,
            layer_parameters=attention + per_hidden * config.hidden_size,
            intermediate_size=max(widths),
            activation=self.activation(),
            short_context=short_context(self.rope_parameters(self.kinds[0]), self.max_model_len),
        )

    def heads_of(self, kind: str) -> tuple[int, int]:
        """How many KV heads a kind of layer has, and the size of a head."""
        config = self.config
        usual = config.hidden_size // config.num_attention_heads
        return config.num_key_value_heads, getattr(config, "head_dim", None) or usual

    def attention_parameters(self, kind: str) -> int:
        kv_heads, head_dim = self.heads_of(kind)
        return 2 * (self.config.num_attention_heads + kv_heads) * head_dim * self.config.hidden_size

    def activation(self, field: str = "hidden_act") -> Activation:
        refuse_unless(field, getattr(self.config, field), tuple(_ACTIVATIONS))
        return _ACTIVATIONS[getattr(self.config, field)]

    def has_rope(self) -> bool:
        return True

    def rope_parameters(self, kind: str) -> dict[str, Any]:
        """A config has one set, or one for each kind of layer."""
        return self.config.rope_parameters.get(kind, self.config.rope_parameters)

    def window(self, layer: int) -> int:
        """How many tokens a query of this layer sees. 0 is all of them."""
        return (self.config.sliding_window or 0) if self.kinds[layer] == WINDOWED[1] else 0

    def cache_spec(self, layer: int) -> CacheSpec:
        kv_heads, head_dim = self.heads_of(self.kinds[layer])
        return KVCacheSpec(
            num_heads=self.config.num_attention_heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            window=self.window(layer) if self.window(layer) < self.max_model_len else 0,
        )

    def attention_spec(self, window: int) -> AttentionSpec:
        return AttentionSpec(scale=self.shape.head_dim**-0.5, window=window)

    def projections(self) -> Projections:
        return Projections()

    def scales(self) -> Scales:
        return Scales()

    def mlp_width(self, layer: int) -> int:
        """The width of the MLP that every token goes through. Experts do not count."""
        return self.config.intermediate_size

    def mlp_widths(self) -> set[int]:
        return set(map(self.mlp_width, self.layers)) - {0}

    def why_not_split(self, ranks: int) -> str | None:
        """What keeps the model from being split among so many ranks, if anything does."""
        shard, shape = Shard(0, ranks), self.shape
        for kv_heads, _ in map(self.heads_of, self.kinds):
            if not shard.can_split_heads(shape.num_heads, kv_heads):
                return f"{shape.num_heads} attention heads with {kv_heads} KV heads"
        if states := shape.linear_attention:
            values, keys = states.num_value_heads, states.num_key_heads
            if not shard.can_split_heads(values, keys):
                return f"{values} linear-attention heads with {keys} key heads"
        if not shard.can_split_columns(narrowest := min(self.mlp_widths())):
            return f"MLPs of width {narrowest}"
        return None

    # Its layers

    def load(self, model: Scope, lm_head: Scope | None, table: Scope | None = None) -> Decoder:
        """`lm_head` is None if the embedding serves as the head.

        `table` is where the embedding is kept, if that is not the usual place.
        """
        sizes = self.shape.vocab_size, self.shape.hidden_size
        # The largest matrices load first, so that their temporary copies add to nothing else.
        embedding = Embedding(table or model / self.embedding_name, *sizes)
        head = LMHead(lm_head, *sizes) if lm_head else embedding
        if model.adapters:
            tables = {EMBEDDING: embedding.table, HEAD: head.table}
            model.adapters.add_tables(tables, model.ranks.shard, *sizes)
        rotating = set(self.kinds) & set(WINDOWED) if self.has_rope() else ()
        ropes = {kind: self.rope(model, kind) for kind in rotating}
        layers = [
            self.layer(model / f"layers.{index}", index, ropes.get(self.kinds[index]))
            for index in self.layers
        ]
        return Decoder(
            shape=self.shape.part(model.ranks.shard, model.group_size),
            embedding=embedding,
            layers=layers,
            final_norm=self.norm(model, self.final_norm_name),
            head=head,
            scales=self.scales(),
            adapters=model.adapters,
            rope_tables=[rope.table for rope in ropes.values()],
        )

    def rope(self, scope: Scope, kind: str) -> Rope:
        return make_rope(
            self.rope_parameters(kind),
            head_dim=self.heads_of(kind)[1],
            trained_context=self.config.max_position_embeddings,
            max_model_len=self.max_model_len,
            interleaved=self.interleaved_rope,
            device=scope.kernels.device,
        )

    def layer(self, scope: Scope, index: int, rope: Rope | None) -> DecoderLayer:
        names = self.norm_names
        return DecoderLayer(
            kernels=scope.kernels,
            ranks=scope.ranks,
            attention_norm=self.norm(scope, names.before_attention),
            attention=self.attention(scope, index, rope),
            attention_output_norm=self._output_norm(scope, names.after_attention),
            mlp_norm=self.norm(scope, names.before_mlp),
            mlp=self.mlp(scope, index),
            mlp_output_norm=self._output_norm(scope, names.after_mlp),
        )

    def norm(self, scope: Scope, name: str | None) -> RMSNorm:
        weight = None
        if name:
            weight = (scope / name).read_floats("weight", self.shape.hidden_size) + self.norm_offset
        return RMSNorm(scope.kernels, weight, self.config.rms_norm_eps, self.scales().update)

    def attention(self, layer: Scope, index: int, rope: Rope | None) -> Mixer:
        return SelfAttention(
            layer / self.attention_name,
            layer=index,
            shape=self.shape,
            spec=self.attention_spec(self.shape.caches[index].window),
            projections=self.projections(),
            rope=rope,
            norm_eps=self.config.rms_norm_eps,
            norm_offset=self.norm_offset,
        )

    def mlp(self, layer: Scope, index: int) -> MLP:
        return self.gated_mlp(layer / "mlp", index)

    def gated_mlp(self, scope: Scope, index: int, bias: bool = False) -> GatedMLP:
        sizes = self.shape.hidden_size, self.mlp_width(index)
        return GatedMLP(
            scope, *sizes, activation=self.shape.activation, bias=bias, names=self.mlp_names
        )

    def _output_norm(self, scope: Scope, name: str | None) -> RMSNorm | None:
        return self.norm(scope, name) if name else None
