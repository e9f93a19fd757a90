"""Launches plans on the device. Nothing here waits for it but `PendingTokens.wait`."""

import warnings
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from engine.execution.graphs import DecodeGraphs, PrefillGraphs
from engine.execution.sampler import Sampler
from engine.execution.scorer import score
from engine.execution.selector import Selector, Shortlist
from engine.execution.threads import SharedCores
from engine.kernels.interface import BatchLayout, Kernels, PaddedRows, SharedPrefix, upload
from engine.messages import Generate, SamplingParams, SearchParams, TokenIds
from engine.models.interface import Model
from engine.models.tower import VisionTower
from engine.scheduling.plan import (
    BeamPlan,
    Indices,
    Selection,
    Sequence,
    StepPlan,
    TilePlan,
    joined,
)
from engine.scheduling.scoring import Scores
from engine.scheduling.slots import Limits

_NO_CHUNKS = np.empty(0, np.int64)


class PendingTokens:
    """A step's sampled tokens, scores and beam candidates, on their way to the host."""

    def __init__(self, tokens: Tensor, shortlists: list[Shortlist], scores: list[Tensor]) -> None:
        self._scores = scores
        self.shortlists = shortlists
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

    def scores(self) -> Scores | None:
        """Only after `wait`."""
        return Scores(*(one.numpy() for one in self._scores)) if self._scores else None


class Runner:
    def __init__(
        self,
        model: Model,
        tower: VisionTower | None,
        kernels: Kernels,
        limits: Limits,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.limits = limits
        self.device = device
        self.model = model
        self.tower = tower
        self.shared_cores: SharedCores | None = None
        self._kernels = kernels
        self._dtype = dtype
        self._sampler = Sampler(kernels, limits.spare_slot + 1, model.shape.vocab_size, device)
        self.selector = Selector(model.logits, model.shape.vocab_size, device)
        self._last_tokens = torch.zeros(limits.slots, dtype=torch.int64, device=device)
        # The spare slot's row stays as it is, pointing at the scratch block.
        self._block_table = torch.zeros(
            limits.slots, limits.blocks_per_sequence, dtype=torch.int32, device=device
        )
        self._paging = self._block_table, limits.block_size
        self._group_size = model.shape.num_heads // model.shape.num_kv_heads
        self._graphs: DecodeGraphs | None = None
        self._prefill_graphs: PrefillGraphs | None = None
        self.allocate_kv_cache(0)

    @property
    def block_bytes(self) -> int:
        shape = self.model.shape
        per_token = (
            2 * shape.num_layers * shape.num_kv_heads * shape.head_dim * self._dtype.itemsize
        )
        return per_token * self.limits.block_size

    def allocate_kv_cache(self, num_blocks: int) -> None:
        size = (num_blocks + 1) * self.block_bytes
        # NumPy's zeros take up host memory only as they are written.
        memory = (
            torch.from_numpy(np.zeros(size, np.uint8))
            if self.device.type == "cpu"
            else torch.zeros(size, dtype=torch.uint8, device=self.device)
        )
        shape = self.model.shape
        sizes = (shape.num_layers, 2, shape.num_kv_heads, -1, shape.head_dim)
        self._kv_cache = memory.view(self._dtype).view(sizes)

    def decode_waits_for_the_device(self) -> bool:
        """Then no graph can hold it. A transformers class may, for instance to route to experts."""
        slots, positions = self._upload(np.full(2, self.limits.spare_slot), np.zeros(2, np.int64))
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            self.model.logits(self._decode(slots, positions))
            torch.cuda.set_sync_debug_mode("default")
        return any("called a synchronizing" in str(warning.message) for warning in raised)

    def capture_graphs(self, with_prefill: bool = True) -> None:
        row = self._kv_cache.new_empty(self.model.shape.hidden_size)
        self._graphs = DecodeGraphs(self._decode, self._sample, self.limits, row)
        if with_prefill:
            self._prefill_graphs = PrefillGraphs(
                self._forward_padded, self.limits, row, self._group_size, self._graphs.pool
            )

    def rehearse(self, decodes: int, prefill_tokens: int, samples: int, beams: int = 0) -> None:
        whole, rest = divmod(prefill_tokens, self.limits.max_model_len)
        chunks = [self.limits.max_model_len] * whole + ([rest] if rest else [])
        plan = StepPlan.rehearsal(self.limits.spare_slot, decodes + beams, chunks, samples)
        if beams:
            plan.beams.selections.append(_costliest_selection(beams))
        self.launch(plan).wait()

    def launch(self, plan: StepPlan) -> PendingTokens:
        with self.shared_cores.fitted(plan) if self.shared_cores else nullcontext():
            return self._launch(plan)

    def _launch(self, plan: StepPlan) -> PendingTokens:
        if len(plan.table_cells):
            cells, blocks = self._upload(plan.table_cells, plan.table_blocks)
            self._block_table.view(-1).index_copy_(0, cells, blocks.int())
        if len(plan.copy_sources):
            self._copy_blocks(*self._upload(plan.copy_sources, plan.copy_targets))
        if plan.starting:
            self._sampler.start(plan.starting)
        if plan.guided:
            self._sampler.mask(plan.guided)
        if plan.beams.selections:
            self._fork_beams(plan.beams)
        if self._graphs is not None and not len(plan.chunk_lengths):
            hidden, tokens = self._graphs.replay(plan.slots, plan.positions, len(plan.sample_rows))
        else:
            hidden, tokens = self._run_mixed(plan)
        scores = score(self.model.logits, hidden, tokens, plan.scores) if plan.scores else []
        return PendingTokens(tokens, self.selector.select(hidden, plan.beams.selections), scores)

    def _run_mixed(self, plan: StepPlan) -> tuple[Tensor, Tensor]:
        slots, positions, chunk_tokens, rows, sample_slots = self._upload(
            plan.slots, plan.positions, plan.chunk_token_ids, plan.sample_rows, plan.sample_slots
        )
        token_ids = torch.cat([self._last_tokens[slots[: plan.num_decodes]], chunk_tokens])
        embeddings, horizons = self.model.embed(token_ids), positions
        if plan.tiles.rows:
            horizons = positions.clone()
            self._place_images(plan.tiles, embeddings, horizons)
        if self._prefill_graphs and self._prefill_graphs.holds(plan):
            hidden = self._prefill_graphs.replay(plan, embeddings, horizons)
        else:
            shared = [
                SharedPrefix(one.first_row, len(one.scores), len(one.sequence.request.prompt))
                for one in plan.beams.selections
            ]
            kinds = plan.num_decodes, plan.chunk_lengths
            layout = BatchLayout(slots, positions, *kinds, *self._paging, shared, horizons)
            hidden = self._forward(embeddings, layout)
        if not len(rows):
            return hidden, rows
        return hidden, self._sample(hidden[rows], sample_slots, positions[rows])

    def _place_images(self, plan: TilePlan, embeddings: Tensor, horizons: Tensor) -> None:
        assert self.tower is not None
        places, rows, cells, ends = self._upload(
            np.array(plan.places, np.int64), *map(joined, (plan.rows, plan.cells, plan.horizons))
        )
        if plan.pixels:
            self.tower.store(plan.pixels, places)
        embeddings[rows] = self.tower.cache.flatten(0, 1)[cells]
        horizons[rows] = ends

    def _decode(self, slots: Tensor, positions: Tensor) -> Tensor:
        layout = BatchLayout(slots, positions, len(slots), _NO_CHUNKS, *self._paging)
        return self._forward(self.model.embed(self._last_tokens[slots]), layout)

    def _forward_padded(
        self,
        embeddings: Tensor,
        slots: Tensor,
        positions: Tensor,
        horizons: Tensor,
        rows: PaddedRows,
    ) -> Tensor:
        layout = BatchLayout(slots, positions, 0, _NO_CHUNKS, *self._paging, (), horizons, rows)
        return self._forward(embeddings, layout)

    def _forward(self, embeddings: Tensor, layout: BatchLayout) -> Tensor:
        attention = self._kernels.attention(layout, self._group_size)
        return self.model.forward(embeddings, layout.positions, attention, self._kv_cache)

    def _sample(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        tokens = self._sampler.sample(self.model.logits(hidden), slots, positions)
        self._last_tokens.index_copy_(0, slots, tokens)
        return tokens

    def _fork_beams(self, beams: BeamPlan) -> None:
        columns = joined(beams.positions) // self.limits.block_size
        tables = beams.fork_sources, beams.fork_targets
        copies = beams.copy_sources, beams.copy_targets
        rows = beams.slots, beams.tokens, beams.blocks
        columns_at, parents, heirs, sources, targets, slots, tokens, blocks = self._upload(
            columns, *map(joined, (*tables, *copies, *rows))
        )
        self._block_table[heirs] = self._block_table[parents]
        self._block_table[slots, columns_at] = blocks.int()
        self._last_tokens[slots] = tokens
        if len(sources):
            self._copy_blocks(sources, targets)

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


def _costliest_selection(beams: int) -> Selection:
    sampling, prompt = SamplingParams(2, presence_penalty=1), np.zeros(1, np.int32)
    request = Generate(0, 1, prompt, sampling, 0, search=SearchParams(beams, alternatives=1))
    scores, outputs = np.zeros(beams, np.float32), np.zeros((beams, 1), np.int64)
    return Selection(Sequence(0, request, prompt), 0, 1, 0, scores, outputs)
