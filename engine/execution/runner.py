"""Launches plans on one device, and never waits for it."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.execution.cpu_graph import CpuGraph
from engine.execution.graphs import DecodeGraphs, PrefillGraphs
from engine.execution.outputs.pending import PendingResult
from engine.execution.outputs.stage import OutputStage
from engine.execution.rehearsal import rehearsal_plan
from engine.execution.uploads import upload_together
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface import BatchLayout, Kernels, PaddedRows, SharedPrefix
from engine.kv_cache import KVCache, KVCacheSpec
from engine.layers.context import ForwardContext
from engine.models.interface import Model
from engine.models.tower import VisionTower
from engine.step.limits import Limits
from engine.step.plan import BlockTableChanges, ImageTilePlan, Indices, StepPlan


class Runner:
    def __init__(
        self,
        model: Model,
        tower: VisionTower | None,
        kernels: Kernels,
        limits: Limits,
    ) -> None:
        self.limits = limits
        self.device = device = kernels.device
        self.model = model
        self.tower = tower
        self.kv_spec = KVCacheSpec(
            num_layers=model.shape.num_layers,
            num_kv_heads=model.shape.num_kv_heads,
            head_dim=model.shape.head_dim,
            block_size=limits.block_size,
            dtype=kernels.cache_dtype,
            transposed_keys=kernels.transposed_keys,
        )
        self._kernels = kernels
        self._outputs = OutputStage(model, kernels, limits, device)
        # The spare slot's row stays as it is, pointing at the scratch block.
        self._block_table = torch.zeros(
            limits.num_slots, limits.blocks_per_sequence, dtype=torch.int32, device=device
        )
        self._graphs: DecodeGraphs | None = None
        self._prefill_graphs: PrefillGraphs | None = None
        self._cpu_graph: CpuGraph | None = None
        self.allocate_kv_cache(0)

    def allocate_kv_cache(self, num_blocks: int) -> None:
        """So many blocks for the scheduler to hand out, and the scratch block."""
        self._kv_cache = KVCache(self.kv_spec, num_blocks + 1, self.device)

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
        [token] = self._upload(np.zeros(1, np.int64))
        row, group_size = self.model.embed(token)[0], self.model.shape.group_size
        self._graphs = DecodeGraphs(self._decode, self._outputs, self.limits, row)
        if with_prefill:
            self._prefill_graphs = PrefillGraphs(
                self._forward_padded, self.limits, row, group_size, self._graphs.memory
            )

    def capture_cpu_graph(self) -> None:
        assert isinstance(self._kernels, CpuKernels)
        rows = self.limits.max_step_tokens + self.limits.max_beams
        slots, positions = self._upload(*np.zeros((2, rows), np.int64))
        largest = self._layout(slots, positions, num_decodes=rows)
        self._cpu_graph = CpuGraph(self.model, self._kernels, self._kv_cache, largest)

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
        if len((copies := plan.block_copies).sources):
            self._kv_cache.copy_blocks(*self._upload(copies.sources, copies.targets))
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
        layout = self._layout(
            slots,
            positions,
            num_decodes=plan.num_decodes,
            chunk_lengths=plan.chunk_lengths,
            shared_prefixes=shared,
            last_visible=last_visible,
        )
        return self._forward(embeddings, layout)

    def _place_images(self, plan: ImageTilePlan, embeddings: Tensor, last_visible: Tensor) -> None:
        assert self.tower is not None
        cache_entries, rows, cached, visible = self._upload(
            plan.cache_entries, plan.rows, plan.embeddings, plan.last_visible
        )
        if plan.pixels:
            self.tower.store(plan.pixels, cache_entries)
        embeddings[rows] = self.tower.cache.flatten(0, 1)[cached].to(embeddings.dtype)
        last_visible[rows] = visible

    def _decode(self, slots: Tensor, positions: Tensor) -> Tensor:
        layout = self._layout(slots, positions, num_decodes=len(slots))
        return self._forward(self.model.embed(self._outputs.last_tokens[slots]), layout)

    def _forward_padded(
        self,
        embeddings: Tensor,
        slots: Tensor,
        positions: Tensor,
        last_visible: Tensor,
        rows: PaddedRows,
    ) -> Tensor:
        layout = self._layout(slots, positions, last_visible=last_visible, padded=rows)
        return self._forward(embeddings, layout)

    def _forward(self, embeddings: Tensor, layout: BatchLayout) -> Tensor:
        if self._cpu_graph and self._cpu_graph.holds(layout):
            return self._cpu_graph.replay(embeddings, layout)
        context = ForwardContext(
            positions=layout.positions,
            attention=self._kernels.attention(layout, self.model.shape.group_size),
            kv_cache=self._kv_cache,
        )
        return self.model.forward(embeddings, context)

    def _layout(self, slots: Tensor, positions: Tensor, **kinds_of_row: Any) -> BatchLayout:
        return BatchLayout(
            slots=slots,
            positions=positions,
            block_table=self._block_table,
            block_size=self.limits.block_size,
            **kinds_of_row,
        )

    def _upload(self, *arrays: Indices) -> list[Tensor]:
        return upload_together(self.device, *arrays)
