"""A whole native model: an embedding, a stack of layers, and a head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from engine.kernels.interface import FusingMatrix, Kernels, as_fusing
from engine.layers.adapters import AdapterStore
from engine.layers.context import ForwardContext
from engine.layers.shape import ModelShape
from engine.layers.table_adapters import EMBEDDING, HEAD, AdapterSlots, TableChange
from engine.layers.vocabulary import Embedding, LMHead
from engine.sharding.ranks import Ranks


@dataclass(frozen=True)
class RMSNorm:
    kernels: Kernels
    # None where a model has no norm. The sum is then passed on as it is.
    weight: Tensor | None
    eps: float
    update_scale: float = 1.0

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Adds the last layer's update to the residual in place, and normalises the sum."""
        return self.kernels.add_rms_norm(residual, update, self.weight, self.eps, self.update_scale)


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    kernels: Kernels
    ranks: Ranks
    attention_norm: RMSNorm
    attention: Callable[[Tensor, ForwardContext], Tensor]
    # A layer that has only one part, of whichever kind, has it as its `attention`.
    mlp_norm: RMSNorm | None = None
    mlp: Callable[[Tensor, ForwardContext], Tensor] | None = None
    # Some models also normalise what each part adds to the residual.
    attention_output_norm: RMSNorm | None = None
    mlp_output_norm: RMSNorm | None = None

    def __call__(self, residual: Tensor, update: Tensor | None, context: ForwardContext) -> Tensor:
        """Returns its own update, which the next norm adds to the residual."""
        update = self._summed(self.attention(self.attention_norm(residual, update), context))
        if self.attention_output_norm:
            update = self.attention_output_norm(update)
        if self.mlp is None or self.mlp_norm is None:
            return update
        update = self._summed(self.mlp(self.mlp_norm(residual, update), context))
        return self.mlp_output_norm(update) if self.mlp_output_norm else update

    def _summed(self, share: Tensor) -> Tensor:
        if self.ranks.shard.size > 1:
            self.kernels.change_rows(share, self.ranks.all_reduce)
        return share


@dataclass(frozen=True, kw_only=True)
class Scales:
    """What a model multiplies its embeddings, its layers' updates and its logits by."""

    embedding: float = 1.0
    update: float = 1.0
    logits: float = 1.0
    # If set, tanh bends each logit to within this distance of 0.
    logit_softcap: float | None = None


class DraftHead(Protocol):
    """One more layer, whose cache is the last of the model's. `draft_heads.py` has the kinds.

    Its row at a position takes the model's features there, and the token that follows. It gives the
    features of the next position, and so of the token after that.
    """

    # Whether it has the model's RoPE table, and so a token's place in that.
    shares_rope: ClassVar[bool]

    @property
    def tokens(self) -> Tensor | None:
        """The token of each column of its logits, or None if those are as the model's."""

    def make_room(self, rows: int) -> None:
        """For the features of a forward pass of so many rows. It must precede any graph."""

    def features(self, hidden: Tensor) -> Tensor:
        """Of the rows of the model's last forward pass, which gave these hidden states."""

    def store(self, token_ids: Tensor, features: Tensor, context: ForwardContext) -> None:
        """Only as much of `forward` as it takes to fill the cache."""

    def forward(self, token_ids: Tensor, features: Tensor, context: ForwardContext) -> Tensor: ...

    def logits(self, features: Tensor) -> Tensor: ...

    def no_features(self, rows: int) -> Tensor:
        """Zeros, of the width and the dtype that `forward` takes."""


@dataclass(kw_only=True)
class Decoder:
    shape: ModelShape
    embedding: Embedding
    layers: list[DecoderLayer]
    final_norm: RMSNorm
    head: LMHead | Embedding
    scales: Scales
    adapters: AdapterStore | None
    # Those that its layers read.
    rope_tables: list[Tensor]
    per_layer_embeddings: Callable[[Tensor, ForwardContext], ForwardContext] | None = None
    draft_head: DraftHead | None = None

    def embed(self, token_ids: Tensor, adapter_slots: AdapterSlots = None) -> Tensor:
        rows = self.embedding.look_up(token_ids, self._changes(EMBEDDING, adapter_slots))
        return rows if self.scales.embedding == 1 else rows.mul_(self.scales.embedding)

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        if self.per_layer_embeddings:
            context = self.per_layer_embeddings(embeddings, context)
        residual, update = embeddings, None
        for index, layer in enumerate(self.layers):
            update = layer(residual, update, context)
            if (deepstack := context.deepstack) and index < len(deepstack.features):
                residual.index_add_(0, deepstack.rows, deepstack.features[index])
        return self.final_norm(residual, update)

    def logits(self, hidden: Tensor, adapter_slots: AdapterSlots = None) -> Tensor:
        logits = self.head(hidden)
        for change, rows in (changes := self._changes(HEAD, adapter_slots)):
            change.change_logits(logits, rows, hidden)
        self._scale(logits)
        if (tokens := self.shape.tokens).stop > self.shape.vocab_size:
            logits[:, max(self.shape.vocab_size - tokens.start, 0) :] = -torch.inf
        for change, rows in changes:
            if change.num_tokens < tokens.stop:
                logits[:, max(change.num_tokens - tokens.start, 0) :].index_fill_(
                    0, rows, -torch.inf
                )
        return logits

    def logits_among(self, hidden: Tensor, columns: Tensor, adapter_slots: AdapterSlots) -> Tensor:
        if self.head.table is None or self._changes(HEAD, adapter_slots):
            return self.logits(hidden, adapter_slots)[:, columns]
        weight = self.head.table.rows(columns)
        return self._scale(hidden.to(weight.dtype) @ weight.T)

    @property
    def greedy_head(self) -> FusingMatrix | None:
        scales, is_whole = self.scales, len(self.shape.tokens) == self.shape.vocab_size
        is_plain = is_whole and scales.logits == 1 and not scales.logit_softcap
        return as_fusing(self.head.matrix) if is_plain else None

    def _scale(self, logits: Tensor) -> Tensor:
        if self.scales.logits != 1:
            logits *= self.scales.logits
        if cap := self.scales.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def _changes(self, table: str, slots: AdapterSlots) -> list[tuple[TableChange, Tensor]]:
        return self.adapters.tables.changes(table, slots) if self.adapters else []


class Model(Protocol):
    shape: ModelShape
    # None if it takes no adapters.
    adapters: AdapterStore | None
    draft_head: DraftHead | None

    @property
    def greedy_head(self) -> FusingMatrix | None:
        """A matrix that can find the best token, if its product is the base model's logits."""

    def embed(self, token_ids: Tensor, adapter_slots: AdapterSlots = None) -> Tensor:
        """`adapter_slots` is as in a `StepPlan`, here and in `logits`."""

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        """The final hidden state of each token. Writes the tokens' KV, and may reuse its input."""

    def logits(self, hidden: Tensor, adapter_slots: AdapterSlots = None) -> Tensor:
        """A column for each of `shape.tokens`."""

    def logits_among(self, hidden: Tensor, columns: Tensor, adapter_slots: AdapterSlots) -> Tensor:
        """Those columns of `logits`. It computes no others, if its head lets it."""
