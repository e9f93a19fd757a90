"""A native decoder that keeps no KV, other than of the prefix that a request's inputs share."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.embedding.packing import PackedInputs, SharedPrefix
from engine.kernels.interface import AttentionSpec, HeadNorms, upload
from engine.kernels.reference.attention import split_and_rotate
from engine.layers.context import ForwardContext
from engine.layers.decoder import Model

# So many tokens of prefixes are kept for their requests' later steps. The last step's always are.
_KEPT_TOKENS = 4096
# By layer: [2, tokens, heads, head_dim], which is the keys and then the values.
_KV = dict[int, Tensor]


class UncachedDecoder:
    def __init__(self, model: Model, modes: tuple[str, ...]) -> None:
        self._model, self._modes = model, modes
        self._kept: OrderedDict[SharedPrefix, _KV] = OrderedDict()

    def __call__(self, inputs: PackedInputs) -> Tensor:
        # The other modes read the hidden states of a prefix too, which are not kept.
        if self._modes == ("lasttoken",) and any(inputs.prefixes):
            attention = _AfterPrefixes(self._model, inputs, self._kv_of_prefixes(inputs))
            return attention.run()[attention.last_rows].float()
        return inputs.pool(self._modes, _Attention(self._model, inputs).run())

    def _kv_of_prefixes(self, inputs: PackedInputs) -> dict[SharedPrefix, _KV]:
        wanted = sorted(set(filter(None, inputs.prefixes)), key=lambda one: -len(one.tokens))
        past = {one: self._kept.pop(one) for one in wanted if one in self._kept}
        room = _KEPT_TOKENS - sum(len(one.tokens) for one in wanted)
        while self._kept and sum(len(one.tokens) for one in self._kept) > room:
            self._kept.popitem(last=False)
        if new := [one for one in wanted if one not in past]:
            prefixes = PackedInputs([np.array(one.tokens) for one in new], inputs.token_ids.device)
            (attention := _Recording(self._model, prefixes)).run()
            past |= dict(zip(new, attention.kv, strict=True))
        self._kept |= past
        return past


class _Context(ForwardContext):
    def paged(self, layer: int) -> tuple[Any, Any]:
        """The layer's number stands in for its cache."""
        return self.attentions[None], layer


class _Attention:
    """Stands in for the kernels' `Attention`. KV lives only as long as its layer."""

    def __init__(self, model: Model, inputs: PackedInputs) -> None:
        self._model, self._inputs = model, inputs
        self._token_ids, self._positions = inputs.token_ids, inputs.positions

    def run(self) -> Tensor:
        uncached: dict[str, Any] = {"kv_cache": None, "layouts": (), "attentions": {None: self}}
        context = _Context(positions=self._positions, **uncached)
        return self._model.forward(self._model.embed(self._token_ids), context)

    def rotate_and_store(
        self, heads: Tensor, rope_table: Tensor | None, norms: HeadNorms | None, layer: int
    ) -> Tensor:
        parts = split_and_rotate(
            heads, self._model.shape.num_heads, rope_table, norms, self._positions
        )
        queries, self._keys, self._values = (part.to(heads.dtype) for part in parts)
        return queries

    def attend(self, queries: Tensor, layer: int, spec: AttentionSpec, sinks: None) -> Tensor:
        return self._inputs.attend(
            queries, self._keys, self._values, spec.scale, is_causal=True, window=spec.window
        )


class _Recording(_Attention):
    def __init__(self, model: Model, inputs: PackedInputs) -> None:
        super().__init__(model, inputs)
        self.kv: list[_KV] = [{} for _ in inputs.host_lengths]

    def attend(self, queries: Tensor, layer: int, spec: AttentionSpec, sinks: None) -> Tensor:
        parts = torch.stack([self._keys, self._values]).split(self._inputs.host_lengths.tolist(), 1)
        for kv, part in zip(self.kv, parts, strict=True):
            kv[layer] = part.clone()
        return super().attend(queries, layer, spec, sinks)


class _AfterPrefixes(_Attention):
    """Only the tokens after each prefix have rows. Attention alone sees the whole inputs."""

    def __init__(
        self, model: Model, inputs: PackedInputs, past: Mapping[SharedPrefix, _KV]
    ) -> None:
        super().__init__(model, inputs)
        self._past = past.values()
        skipped = np.array([len(one.tokens) if one else 0 for one in inputs.prefixes])
        is_own = inputs.host_positions >= skipped.repeat(inputs.host_lengths)
        # A prefix's token takes any row's query, since its result is thrown away.
        query_rows = (is_own.cumsum() - 1).clip(min=0)
        # The step's own keys come first, and then those of each prefix.
        sizes = [is_own.sum(), *(len(one.tokens) for one in past)]
        start_of = dict(zip(past, np.cumsum(sizes), strict=False))
        starts = np.array([start_of[one] if one else 0 for one in inputs.prefixes])
        in_prefix = starts.repeat(inputs.host_lengths) + inputs.host_positions
        last_rows = (inputs.host_lengths - skipped).cumsum() - 1
        tables = np.flatnonzero(is_own), query_rows, np.where(is_own, query_rows, in_prefix)
        self._own, self._query_rows, self._key_rows, self.last_rows = (
            upload(table, inputs.token_ids.device) for table in (*tables, last_rows)
        )
        self._token_ids, self._positions = inputs.token_ids[self._own], inputs.positions[self._own]

    def attend(self, queries: Tensor, layer: int, spec: AttentionSpec, sinks: None) -> Tensor:
        parts = torch.stack([self._keys, self._values]), *(kv[layer] for kv in self._past)
        self._keys, self._values = torch.cat(parts, dim=1).index_select(1, self._key_rows)
        attended = super().attend(queries.index_select(0, self._query_rows), layer, spec, sinks)
        return attended.index_select(0, self._own)
