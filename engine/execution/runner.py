"""Launches plans on the device. Nothing here waits for it but `PendingTokens.wait`."""

import numpy as np
import torch
from torch import Tensor

from engine.execution.graphs import DecodeGraphs
from engine.execution.sampler import Sampler
from engine.kernels.interface import BatchLayout, Kernels, upload
from engine.messages import TokenIds
from engine.models.decoder import Decoder
from engine.models.spec import DecoderSpec
from engine.models.weights import Weights
from engine.scheduling.plan import Indices, StepPlan
from engine.scheduling.slots import Limits

_NO_CHUNKS = np.empty(0, np.int64)


class PendingTokens:
    """A step's sampled tokens, on their way to the host."""

    def __init__(self, tokens: Tensor) -> None:
        self._tokens = tokens.to("cpu", non_blocking=True, copy=True)
        self._copied = None
        if tokens.is_cuda:
            self._copied = torch.cuda.Event()
            self._copied.record()

    def ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> TokenIds:
        if self._copied is not None:
            self._copied.synchronize()
        return self._tokens.numpy().astype(np.int32)


class Runner:
    def __init__(
        self,
        spec: DecoderSpec,
        weights: Weights,
        kernels: Kernels,
        limits: Limits,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.limits = limits
        self.device = device
        self._spec = spec
        self._kernels = kernels
        self._dtype = dtype
        self.model = Decoder(spec, weights, kernels, device, dtype)
        # One slot past the scheduler's takes padding rows. Its table points at the scratch block.
        self._spare_slot = limits.max_sequences
        slots = limits.max_sequences + 1
        self._sampler = Sampler(kernels, slots, spec.vocab_size, device)
        self._block_table = torch.zeros(
            slots, limits.blocks_per_sequence, dtype=torch.int32, device=device
        )
        self._graphs: DecodeGraphs | None = None
        self.allocate_kv_cache(0)

    @property
    def block_bytes(self) -> int:
        spec = self._spec
        per_token = 2 * spec.num_layers * spec.num_kv_heads * spec.head_dim * self._dtype.itemsize
        return per_token * self.limits.block_size

    def allocate_kv_cache(self, num_blocks: int) -> None:
        size = (num_blocks + 1) * self.block_bytes
        # NumPy's zeros take up host memory only as they are written.
        memory = (
            torch.from_numpy(np.zeros(size, np.uint8))
            if self.device.type == "cpu"
            else torch.zeros(size, dtype=torch.uint8, device=self.device)
        )
        spec = self._spec
        shape = (spec.num_layers, 2, spec.num_kv_heads, -1, spec.head_dim)
        self._kv_cache = memory.view(self._dtype).view(shape)

    def capture_graphs(self) -> None:
        rows = self.limits.max_sequences
        self._graphs = DecodeGraphs(self._decode, rows, self._spare_slot, self.device)

    def rehearse(self, decodes: int, prefill_tokens: int, samples: int) -> None:
        whole, rest = divmod(prefill_tokens, self.limits.max_model_len)
        chunks = [self.limits.max_model_len] * whole + ([rest] if rest else [])
        self.launch(StepPlan.rehearsal(self._spare_slot, decodes, chunks, samples)).wait()

    def launch(self, plan: StepPlan) -> PendingTokens:
        if len(plan.table_cells):
            cells, blocks = self._upload(plan.table_cells, plan.table_blocks)
            self._block_table.view(-1).index_copy_(0, cells, blocks.int())
        if len(plan.copy_sources):
            self._copy_blocks(*self._upload(plan.copy_sources, plan.copy_targets))
        if plan.starting:
            self._sampler.start(plan.starting)
        if self._graphs is not None and not len(plan.chunk_lengths):
            return PendingTokens(self._graphs.replay(plan.slots, plan.positions))

        slots, positions, chunk_tokens, rows, sample_slots = self._upload(
            plan.slots, plan.positions, plan.chunk_token_ids, plan.sample_rows, plan.sample_slots
        )
        token_ids = torch.cat([self._sampler.last_tokens[slots[: plan.num_decodes]], chunk_tokens])
        hidden = self._forward(token_ids, slots, positions, plan.chunk_lengths)
        if not len(rows):
            return PendingTokens(rows)
        logits = self.model.logits(hidden[rows])
        return PendingTokens(self._sampler.sample(logits, sample_slots, positions[rows]))

    def _decode(self, slots: Tensor, positions: Tensor) -> Tensor:
        hidden = self._forward(self._sampler.last_tokens[slots], slots, positions, _NO_CHUNKS)
        return self._sampler.sample(self.model.logits(hidden), slots, positions)

    def _forward(
        self, token_ids: Tensor, slots: Tensor, positions: Tensor, chunk_lengths: Indices
    ) -> Tensor:
        decodes = len(slots) - int(chunk_lengths.sum())
        layout = BatchLayout(
            slots, positions, decodes, chunk_lengths, self._block_table, self.limits.block_size
        )
        attention = self._kernels.attention(layout, self._spec.num_heads // self._spec.num_kv_heads)
        return self.model.forward(token_ids, positions, attention, self._kv_cache)

    def _copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        pages = self._kv_cache.flatten(0, 2).unflatten(1, (-1, self.limits.block_size))
        # A few at a time, since the gathered copy is memory that the cache was not sized around.
        for source, target in zip(sources.split(32), targets.split(32), strict=True):
            pages[:, target] = pages[:, source]

    def _upload(self, *arrays: Indices) -> list[Tensor]:
        """One copy for all. Each part starts on 16 bytes, as Triton compiles anew for others."""
        starts = np.cumsum([0, *(len(array) + len(array) % 2 for array in arrays)]).tolist()
        parts = [slice(at, at + len(array)) for at, array in zip(starts, arrays, strict=False)]
        packed = np.zeros(starts[-1], np.int64)
        for part, array in zip(parts, arrays, strict=True):
            packed[part] = array
        uploaded = upload(packed, self.device)
        return [uploaded[part] for part in parts]
