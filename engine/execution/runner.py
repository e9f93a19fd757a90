"""Launches plans on one device, and never waits for it."""

import warnings

import numpy as np
import torch
from torch import Tensor

from engine.execution.graphs import DecodeGraphs, PrefillGraphs
from engine.execution.outputs.pending import PendingResult
from engine.execution.outputs.stage import OutputStage
from engine.execution.rehearsal import rehearsal_plan
from engine.execution.uploads import upload_together
from engine.kernels.interface import BatchLayout, Kernels, PaddedRows, SharedPrefix
from engine.models.interface import Model
from engine.models.tower import VisionTower
from engine.step.limits import Limits
from engine.step.plan import BlockTableChanges, ImageTilePlan, Indices, StepPlan

_NO_CHUNKS = np.empty(0, np.int64)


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
        self._kernels = kernels
        self._dtype = dtype
        self._outputs = OutputStage(model, kernels, limits, device)
        # The spare slot's row stays as it is, pointing at the scratch block.
        self._block_table = torch.zeros(
            limits.num_slots, limits.blocks_per_sequence, dtype=torch.int32, device=device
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
        """If it does, no graph can hold it. A transformers class may, to route to experts."""
        slots, positions = self._upload(np.full(2, self.limits.spare_slot), np.zeros(2, np.int64))
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            self._outputs.head.logits(self._decode(slots, positions))
            torch.cuda.set_sync_debug_mode("default")
        return any("called a synchronizing" in str(warning.message) for warning in raised)

    def capture_graphs(self, with_prefill: bool = True) -> None:
        row = self._kv_cache.new_empty(self.model.shape.hidden_size)
        self._graphs = DecodeGraphs(self._decode, self._outputs, self.limits, row)
        if with_prefill:
            self._prefill_graphs = PrefillGraphs(
                self._forward_padded, self.limits, row, self._group_size, self._graphs.memory
            )

    def rehearse(self, decodes: int, prefill_tokens: int, samples: int, beams: int = 0) -> None:
        """Run a made-up step of this shape, and wait for it."""
        plan = rehearsal_plan(
            self.limits,
            decodes=decodes,
            prefill_tokens=prefill_tokens,
            samples=samples,
            beams=beams,
        )
        self.launch(plan).result()

    def launch(self, plan: StepPlan) -> PendingResult:
        self._update_block_table(plan.table_changes)
        if len(plan.block_copies.sources):
            self._copy_blocks(*self._upload(plan.block_copies.sources, plan.block_copies.targets))
        self._outputs.prepare(plan)
        if self._graphs is not None and not len(plan.chunk_lengths):
            hidden, drawn = self._graphs.replay(plan.slots, plan.positions, len(plan.sample_rows))
        else:
            hidden, drawn = self._forward_mixed(plan), None
        return self._outputs.finish(plan, hidden, drawn)

    def _update_block_table(self, changes: BlockTableChanges) -> None:
        if len(changes.target_rows):
            sources, targets = self._upload(changes.source_rows, changes.target_rows)
            self._block_table[targets] = self._block_table[sources]
        if len(changes.cells):
            cells, blocks = self._upload(changes.cells, changes.blocks)
            self._block_table.view(-1).index_copy_(0, cells, blocks.int())

    def _copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        pages = self._kv_cache.flatten(0, 2).unflatten(1, (-1, self.limits.block_size))
        # A few at a time, since the gathered copy is memory that the cache was not sized around.
        for source, target in zip(sources.split(32), targets.split(32), strict=True):
            pages[:, target] = pages[:, source]

    def _forward_mixed(self, plan: StepPlan) -> Tensor:
        """The hidden states of any step: decode rows, prefill chunks, or both."""
        slots, positions, chunk_tokens = self._upload(
            plan.slots, plan.positions, plan.chunk_token_ids
        )
        decode_tokens = self._outputs.last_tokens[slots[: plan.num_decodes]]
        embeddings = self.model.embed(torch.cat([decode_tokens, chunk_tokens]))
        last_visible = positions
        if plan.image_tiles:
            last_visible = positions.clone()
            self._place_images(plan.image_tiles, embeddings, last_visible)
        if self._prefill_graphs and self._prefill_graphs.holds(plan):
            return self._prefill_graphs.replay(plan, embeddings, last_visible)
        shared = [
            SharedPrefix(search.first_row, len(search.scores), search.num_prompt_tokens)
            for search in plan.searches
        ]
        kinds = plan.num_decodes, plan.chunk_lengths
        layout = BatchLayout(slots, positions, *kinds, *self._paging, shared, last_visible)
        return self._forward(embeddings, layout)

    def _place_images(self, plan: ImageTilePlan, embeddings: Tensor, last_visible: Tensor) -> None:
        assert self.tower is not None
        cache_entries, rows, cached, visible = self._upload(
            plan.cache_entries, plan.rows, plan.embeddings, plan.last_visible
        )
        if plan.pixels:
            self.tower.store(plan.pixels, cache_entries)
        embeddings[rows] = self.tower.cache.flatten(0, 1)[cached]
        last_visible[rows] = visible

    def _decode(self, slots: Tensor, positions: Tensor) -> Tensor:
        layout = BatchLayout(slots, positions, len(slots), _NO_CHUNKS, *self._paging)
        return self._forward(self.model.embed(self._outputs.last_tokens[slots]), layout)

    def _forward_padded(
        self,
        embeddings: Tensor,
        slots: Tensor,
        positions: Tensor,
        last_visible: Tensor,
        rows: PaddedRows,
    ) -> Tensor:
        layout = BatchLayout(slots, positions, 0, _NO_CHUNKS, *self._paging, (), last_visible, rows)
        return self._forward(embeddings, layout)

    def _forward(self, embeddings: Tensor, layout: BatchLayout) -> Tensor:
        attention = self._kernels.attention(layout, self._group_size)
        return self.model.forward(embeddings, layout.positions, attention, self._kv_cache)

    def _upload(self, *arrays: Indices) -> list[Tensor]:
        return upload_together(self.device, *arrays)
