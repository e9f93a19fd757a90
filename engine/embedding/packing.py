"""A step's inputs, end to end. Matrix products and norms thus see no padding."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine.kernels.interface import upload
from engine.messages import SECOND_TEXT
from engine.step.plan import Indices

# Attention takes inputs side by side, padded to the longest, and none is shorter than this share of
# it. A GPU gains more from few launches, and a CPU from having no padding.
_SHORTEST_SHARE = {"cpu": 1.0, "cuda": 0.6}
# A transformers class pads all its layers, but each call of one has a high fixed cost.
SHORTEST_SHARE_IN_TRANSFORMERS = 0.75


class PaddedInputs(NamedTuple):
    """Adjacent inputs of similar lengths."""

    rows: slice
    shape: tuple[int, int]
    # These are None if all have one length. Otherwise, for each cell of `shape`: the row that
    # fills it, and whether that is the input's own. Then the cell of each row.
    sources: Tensor | None = None
    is_real: Tensor | None = None
    cells: Tensor | None = None

    def padded(self, packed: Tensor) -> Tensor:
        filled = packed[self.rows] if self.sources is None else packed.index_select(0, self.sources)
        return filled.unflatten(0, self.shape)

    def unpadded(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.cells is None else flat.index_select(0, self.cells)


class SharedPrefix(NamedTuple):
    """What all inputs of one request open with. No other may use it, or its time would tell."""

    request: int
    tokens: tuple[int, ...]


class PackedInputs:
    def __init__(
        self,
        inputs: Sequence[Indices],
        device: torch.device,
        prefixes: Sequence[SharedPrefix | None] = (),
    ) -> None:
        """`inputs` has the longest first. Each is longer than its prefix."""
        self._device, self.prefixes = device, prefixes
        self.host_lengths = lengths = np.array(list(map(len, inputs)))
        self._starts = starts = lengths.cumsum() - lengths
        types, token_ids = np.divmod(np.concatenate(inputs, dtype=np.int64), SECOND_TEXT)
        self.token_ids = upload(token_ids, device)
        # None if all are 0.
        self.token_types = upload(types, device) if types.any() else None
        self.host_positions = np.arange(lengths.sum()) - starts.repeat(lengths)
        self.positions = upload(self.host_positions, device)
        self.lengths, self.starts = upload(lengths, device), upload(starts, device)

    @cached_property
    def _attention_groups(self) -> list[PaddedInputs]:
        return list(self.groups(_SHORTEST_SHARE["cpu" if self._device.type == "cpu" else "cuda"]))

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        is_causal: bool,
        window: int = 0,
    ) -> Tensor:
        """Within each input. All are [rows, heads, head_dim]."""
        output = queries.new_empty(queries.shape)
        for group in self._attention_groups:
            # Padding comes last, where a causal query cannot see it.
            mask = None if is_causal or group.is_real is None else group.is_real[:, None, None]
            if 0 < window < (longest := group.shape[1]):
                mask = (
                    queries.new_ones(longest, longest, dtype=torch.bool).tril_().triu_(1 - window)
                )
            query, key, value = (
                group.padded(one).transpose(1, 2) for one in (queries, keys, values)
            )
            attended = scaled_dot_product_attention(
                *(query, key, value, mask),
                is_causal=is_causal and mask is None,
                scale=scale,
                enable_gqa=keys.shape[1] < queries.shape[1],
            )
            output[group.rows] = group.unpadded(attended.transpose(1, 2))
        return output

    def attend_from_starts(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> Tensor:
        """As `attend` does both ways, for the first query of each input alone."""
        parts = []
        for group in self._attention_groups:
            mask = None if group.is_real is None else group.is_real[:, None, None]
            query, key, value = (
                group.padded(one).transpose(1, 2) for one in (queries, keys, values)
            )
            parts.append(
                scaled_dot_product_attention(query[:, :, :1], key, value, mask, scale=scale)
            )
        return torch.cat(parts).squeeze(2)

    def pool(self, modes: Sequence[str], hidden: Tensor) -> Tensor:
        """One vector of each input's hidden states, in float32. It has a part for each mode."""
        return torch.cat([self._pool(mode, hidden) for mode in modes], dim=1)

    def _pool(self, mode: str, hidden: Tensor) -> Tensor:
        def reduced(rows: Tensor, how: str) -> Tensor:
            # `unsafe` skips a check of the lengths, for which the host would wait for a GPU.
            return torch.segment_reduce(rows.float(), how, lengths=self.lengths, unsafe=True)

        match mode:
            case "cls":
                return hidden[self.starts].float()
            case "lasttoken":
                return hidden[self.starts + self.lengths - 1].float()
            case "mean_sqrt_len_tokens":
                return reduced(hidden, "sum") / self.lengths[:, None].sqrt()
            case "weightedmean":
                weights = self.positions[:, None].float() + 1
                return reduced(hidden * weights, "sum") / reduced(weights, "sum")
        return reduced(hidden, mode)

    def groups(self, shortest_share: float) -> Iterator[PaddedInputs]:
        """In each, no input is shorter than this share of the longest."""
        lengths, starts = self.host_lengths, self._starts
        while len(lengths):
            longest = int(lengths[0])
            count = int(np.count_nonzero(lengths >= shortest_share * longest))
            (own, lengths), (firsts, starts) = np.split(lengths, [count]), np.split(starts, [count])
            rows, shape = slice(int(firsts[0]), int(firsts[-1] + own[-1])), (count, longest)
            if own[-1] == longest:
                yield PaddedInputs(rows, shape)
                continue
            is_real = np.arange(longest) < own[:, None]
            sources = firsts[:, None] + np.arange(longest) * is_real
            tables = sources.ravel(), is_real, np.flatnonzero(is_real)
            yield PaddedInputs(rows, shape, *(upload(table, self._device) for table in tables))
