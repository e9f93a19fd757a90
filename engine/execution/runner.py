"""Launches plans on one device, and never waits for it."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.execution.adapters import AdapterLoader
from engine.execution.cpu_graph import CpuGraph
from engine.execution.drafter import Drafter
from engine.execution.graphs import GivenEmbeddings, StepGraphs
from engine.execution.images import ImageInputs
from engine.execution.outputs.pending import Download, Milestone, PendingResult
from engine.execution.outputs.stage import GraphSample, OutputStage
from engine.execution.outputs.verifier import Verifier
from engine.execution.page_moves import HostPages
from engine.execution.rehearsal import draft_rehearsal_plan, rehearsal_plan
from engine.execution.row_inputs import RowInputs
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.gpu.attention.tasks import TaskPlanner
from engine.kernels.interface import BatchLayout, Kernels, SharedPrefix, TaskCounts, upload_together
from engine.kv_cache import BlockFormat, CacheLayout, KVCache, KVCacheSpec
from engine.layers.context import Deepstack, ForwardContext
from engine.layers.decoder import Model
from engine.layers.shape import ModelShape
from engine.layers.table_adapters import EMBEDDING, HEAD, AdapterSlots
from engine.messages import Adapter, TokenIds, Trie
from engine.models.tower import VisionTower
from engine.sharding.ranks import Ranks
from engine.step.limits import Limits
from engine.step.plan import (
    BlockCopies,
    BlockTableChanges,
    DraftPlan,
    Indices,
    MaskPlan,
    StepPlan,
)
from engine.step.result import no_tokens


def cache_layout(shape: ModelShape, kernels: Kernels, block_size: int) -> CacheLayout:
    format = BlockFormat(block_size, kernels.cache_dtype, kernels.transposed_keys)
    return CacheLayout(shape.caches, format)


class LaunchedForward(NamedTuple):
    """The runner's `PendingForward`."""

    ready: Callable[[], bool]
    draft_token_ids: Callable[[], TokenIds]
    finish: Callable[[MaskPlan | None], PendingResult]
    # Each row's hidden state, and then any padding. Valid until the next step.
    hidden: Tensor


class Runner:
    def __init__(
        self,
        model: Model,
        tower: VisionTower | None,
        kernels: Kernels,
        ranks: Ranks,
        limits: Limits,
    ) -> None:
        self.limits = limits
        self.device = device = kernels.device
        self.model = model
        self.tower = tower
        self.cache_layout = cache_layout(model.shape, kernels, limits.block_size)
        self.kernels = kernels
        self.ranks = ranks
        self._outputs = OutputStage(model, kernels, ranks, limits, device)
        # The spare slot's row stays as it is, pointing at the scratch block.
        columns = len(limits.windows) * limits.group_columns
        self._block_table = torch.zeros(limits.num_slots, columns, dtype=torch.int32, device=device)
        self._row_inputs = RowInputs(limits, model.shape, kernels)
        self._verifier = Verifier(self._outputs, kernels, limits)
        self.drafter = None
        if head := model.draft_head:
            self.drafter = Drafter(
                head, self._outputs, self._row_inputs, limits, self._head_context
            )
        token_ids = self._row_inputs.token_ids
        self._images = ImageInputs(tower, model, limits, token_ids) if tower else None
        # Only rank 0 has the draft model, and has it whole.
        self.draft: Runner | None = None
        self.adapter_loader: AdapterLoader | None = None
        self.graphs: StepGraphs | None = None
        self._given_embeddings: GivenEmbeddings | None = None
        self._cpu_graph: CpuGraph | None = None
        self.allocate_caches(0, 0)

    def allocate_caches(
        self, num_blocks: int, num_states: int, host_pages: tuple[int, ...] = (0, 0)
    ) -> None:
        """So many for the scheduler to hand out, and one of each as scratch."""
        self.kv_cache = KVCache(self.cache_layout, num_blocks + 1, num_states + 1, self.device)
        self.host_pages = HostPages(self.kv_cache.pools, host_pages)

    def decode_waits_for_the_device(self) -> bool:
        """If it does, no graph can hold it. A transformers class may, to route to experts."""
        plan = rehearsal_plan(self.limits, decodes=2, prefill_tokens=0, samples=2, beams=0)
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            self.launch(plan)
            torch.cuda.set_sync_debug_mode("default")
        return any("called a synchronizing" in str(warning.message) for warning in raised)

    def capture_graphs(self, planner: TaskPlanner) -> None:
        # A capture runs its work once, which must not repeat the last step's runs on their states.
        self._write_rows(rehearsal_plan(self.limits, 0, 0, 0, 0))
        [token], outputs = self._upload(np.zeros(1, np.int64)), self._outputs
        row = self.model.embed(token)[0]
        self._given_embeddings = GivenEmbeddings(self.limits, row) if self.model.adapters else None
        self.graphs = StepGraphs(
            self._forward_padded,
            [partial(outputs.sample_from, method=one) for one in range(outputs.num_methods)],
            self.limits,
            planner,
            row=row,
        )
        if self.drafter:
            self.drafter.capture_graphs(planner)

    def capture_cpu_graph(self) -> None:
        assert isinstance(self.kernels, CpuKernels)
        self._write_rows(rehearsal_plan(self.limits, 0, 0, 0, 0))
        zeros = np.zeros(self.limits.max_step_tokens + self.limits.max_beams, np.int64)
        # An upload to the CPU shares its array's memory, and each replay writes to both tensors.
        largest = self._layout(*self._upload(zeros.copy(), zeros.copy()), host_positions=zeros)
        self._cpu_graph = CpuGraph(self.model, self.kernels, self._context(largest))

    @property
    def has_graphs(self) -> bool:
        return bool(self.graphs or self._cpu_graph)

    @contextmanager
    def graphs_off(self) -> Iterator[None]:
        graphs = self.graphs, self._cpu_graph
        self.graphs = self._cpu_graph = None
        try:
            yield
        finally:
            self.graphs, self._cpu_graph = graphs

    def load_adapter(self, slot: int, adapter: Adapter) -> Future[None]:
        assert self.adapter_loader is not None
        return self.adapter_loader.load(slot, adapter)

    def load_catalogue(self, trie: Trie) -> None:
        self._outputs.selector.catalogues.on_device(trie)

    def rehearse(self, decodes: int, prefill_tokens: int, samples: int, beams: int = 0) -> None:
        """Run a made-up step of this shape, and wait for it."""
        self.launch(rehearsal_plan(self.limits, decodes, prefill_tokens, samples, beams)).result()

    def rehearse_sampling(self) -> None:
        """In each way that `rehearse` does not take."""
        slots, zeros = np.array([self.limits.spare_slot]), np.zeros(1, np.int64)
        self._outputs.rehearse(self.model.embed(self._upload(zeros)[0]), slots, zeros)

    def rehearse_drafts(self, count: int) -> None:
        """Have the head draft a token for so many rows, and wait for it."""
        assert self.drafter is not None
        self._write_rows(plan := draft_rehearsal_plan(self.limits, count))
        self.drafter.draft(plan, with_graphs=bool(self.graphs))
        Milestone(self.device).wait()

    def set_last_tokens(self, slots: Indices, tokens: Indices) -> None:
        self._outputs.last_tokens.index_copy_(0, *self._upload(slots, tokens))

    def launch(self, plan: StepPlan) -> PendingResult:
        return self.launch_forward(plan).finish(None)

    def launch_forward(self, plan: StepPlan) -> LaunchedForward:
        if self.adapter_loader and plan.adapter_slots is not None:
            self.adapter_loader.wait_for(plan.adapter_slots)
        self._update_block_table(plan.table_changes)
        self._write_rows(plan)
        self.host_pages.start(plan.page_moves or [])
        blocks, states = self.kv_cache.pools
        self._copy(plan.block_copies, blocks)
        if plan.states:
            self._copy(plan.states.copies, states)
        draft_tokens = self._place_drafts(plan, plan.drafts) if plan.drafts else None
        drafted = None if draft_tokens is None else Download(draft_tokens)
        # A plan may do nothing but move pages.
        hidden, graph = self._run_rows(plan) if len(plan.slots) else (blocks[:0], None)

        def finish(masks: MaskPlan | None) -> PendingResult:
            moves = None if plan.page_moves is None else self._finished_moves(plan)
            sample, too_far = graph if self.graphs else None, self._row_inputs.too_far
            pending, tokens = self._outputs.finish(plan, hidden, masks, sample, too_far)
            verified = self._verifier.verify(plan, masks, draft_tokens, tokens, states)
            if self.drafter:
                self.drafter.take_in(plan, hidden, tokens, verified)
            accepted = Download(verified.num_accepted) if verified else None
            return pending._replace(draft_tokens=drafted, num_accepted=accepted, moves=moves)

        draft_token_ids = drafted.token_ids if drafted else no_tokens
        return LaunchedForward(Milestone(self.device).is_reached, draft_token_ids, finish, hidden)

    def _write_rows(self, plan: StepPlan) -> None:
        self._row_inputs.write(plan)
        self._row_inputs.move_back(self._verifier.too_far(plan))
        self._row_inputs.write_beams(plan.beam_rows, self._outputs.beams.fork(plan))

    def _finished_moves(self, plan: StepPlan) -> Download:
        own = np.array([self.host_pages.last_finished(is_idle=not len(plan.slots))])
        if self.ranks.shard.size == 1:
            return Download(torch.from_numpy(own))
        return Download(self.ranks.all_gather(*self._upload(own)))

    def _place_drafts(self, step: StepPlan, plan: DraftPlan) -> Tensor:
        """Put each draft token in its borrowed slot, where its row looks it up. Returns them."""
        if plan.tokens is None:
            assert self.drafter is not None
            self.drafter.draft(step, with_graphs=bool(self.graphs))
            return self._outputs.last_tokens.index_select(0, *self._upload(plan.borrowed_slots))
        tokens, slots = self._upload(plan.tokens, plan.borrowed_slots)
        if plan.steps:
            if self.draft:
                sampled = torch.cat(list(map(self.draft._launch_and_keep, plan.steps)))
                # The draft model may have padded its vocabulary further.
                tokens = sampled[~tokens].clamp_(max=self.model.shape.vocab_size - 1)
            else:
                tokens = torch.zeros_like(tokens)
            self.ranks.all_reduce(tokens)
        self._outputs.last_tokens.index_copy_(0, slots, tokens)
        return tokens

    def _launch_and_keep(self, plan: StepPlan) -> Tensor:
        """The step's tokens, which stay on the device."""
        self.launch(plan)
        return self._outputs.last_tokens.index_select(0, *self._upload(plan.sample_slots))

    def _run_rows(self, plan: StepPlan) -> tuple[Tensor, GraphSample | None]:
        """Their hidden states, and a graph that can sample from those."""
        shared = [
            SharedPrefix(one.first_row, one.num_beams, one.num_shared_tokens)
            for one in plan.beam_rows
        ]
        graphs = self.graphs if self._row_inputs.suit_graphs else None
        if graphs and len(plan.slots) <= graphs.max_rows and not plan.image_tiles:
            tasks = graphs.planner.plan(plan.positions, plan.chunk_lengths, shared)
            if self._given_embeddings:
                self._given_embeddings.give(self._adapted_embeddings(plan))
            too_far = self._row_inputs.too_far
            hidden = graphs.forward(plan.slots, plan.positions, plan.token_ids, tasks, too_far)
            return hidden, None if self._is_adapted(HEAD, plan) else graphs.sample
        return self._forward_unpadded(plan, shared), None

    def _copy(self, copies: BlockCopies, pool: Tensor) -> None:
        if len(copies.sources):
            self.kernels.copy_blocks(pool, *self._upload(copies.sources, copies.targets))

    def _update_block_table(self, changes: BlockTableChanges) -> None:
        if len(changes.cells):
            cells, blocks = self._upload(changes.cells, changes.blocks)
            self._block_table.view(-1).index_copy_(0, cells, blocks.int())

    def _is_adapted(self, table: str, plan: StepPlan) -> bool:
        """The graphs hold only the base's embedding and head."""
        store = self.model.adapters
        return bool(store and store.tables.slots_that_change(table, plan.adapter_slots))

    def _adapted_embeddings(self, plan: StepPlan) -> Tensor | None:
        if not self._is_adapted(EMBEDDING, plan):
            return None
        [tokens] = self._upload(plan.token_ids)
        return self._embed(tokens, plan.adapter_slots)

    def _embed(self, tokens: Tensor, adapter_slots: AdapterSlots = None) -> Tensor:
        """`tokens` is as a plan's `token_ids`."""
        tokens = self._outputs.with_kept_tokens(tokens)
        if (token_ids := self._row_inputs.token_ids) is not None:
            token_ids[: len(tokens)] = tokens
        return self.model.embed(tokens, adapter_slots)

    def _forward_unpadded(self, plan: StepPlan, shared: list[SharedPrefix]) -> Tensor:
        slots, positions, tokens = self._upload(plan.slots, plan.positions, plan.token_ids)
        positions = self._row_inputs.real_positions(positions)
        embeddings = self._embed(tokens, plan.adapter_slots)
        layout = self._layout(
            slots,
            positions,
            host_positions=plan.positions,
            chunk_lengths=plan.chunk_lengths,
            shared_prefixes=shared,
        )
        deepstack = None
        if self._images and plan.image_tiles:
            layout, deepstack = self._images.place(plan.image_tiles, embeddings, layout)
        return self._forward(embeddings, layout, deepstack)

    def _forward_padded(
        self, slots: Tensor, positions: Tensor, tokens: Tensor, tasks: tuple[Tensor, TaskCounts]
    ) -> Tensor:
        # The host's positions differ in each replay, and reach attention only through its tasks.
        unknown = np.zeros(len(slots), np.int64)
        layout = self._layout(slots, positions, host_positions=unknown, tasks=tasks)
        embeddings, given = self._embed(tokens), self._given_embeddings
        return self._forward(given.or_else(embeddings) if given else embeddings, layout)

    def _forward(
        self, embeddings: Tensor, layout: BatchLayout, deepstack: Deepstack | None = None
    ) -> Tensor:
        if deepstack:
            return self.model.forward(
                embeddings, replace(self._context(layout), deepstack=deepstack)
            )
        if self._cpu_graph and self._cpu_graph.holds(layout) and self._row_inputs.suit_graphs:
            return self._cpu_graph.replay(embeddings, layout)
        return self.model.forward(embeddings, self._context(layout))

    def _context(self, layout: BatchLayout) -> ForwardContext:
        tables = self._block_table.split(self.limits.group_columns, dim=1)
        layouts = [
            replace(layout, block_table=table, beams=self._row_inputs.beams(len(layout.slots), at))
            for at, table in enumerate(tables)
        ]
        return ForwardContext(
            positions=layout.positions,
            kv_cache=self.kv_cache,
            layouts=layouts,
            attentions={
                group: self.kernels.attention(layouts[group], spec)
                for group, spec in enumerate(self.cache_layout.groups)
                if isinstance(spec, KVCacheSpec)
            },
            runs=self._row_inputs.runs(layout),
            adapter_groups=self._row_inputs.adapter_groups(len(layout.slots)),
            token_ids=self._row_inputs.token_ids,
        )

    def _head_context(self, slots: Tensor, positions: Tensor, **others: Any) -> ForwardContext:
        """For the draft head's one layer, whose cache is the last. `others` are of the layout."""
        group, spec = self.cache_layout.places[-1].group, self.cache_layout.specs[-1]
        assert group is not None
        assert isinstance(spec, KVCacheSpec)
        others.setdefault("beams", self._row_inputs.beams(len(slots), group))
        table = self._block_table.split(self.limits.group_columns, dim=1)[group]
        size = self.limits.block_size
        layout = BatchLayout(
            slots=slots, positions=positions, block_table=table, block_size=size, **others
        )
        return ForwardContext(
            positions=positions,
            kv_cache=self.kv_cache,
            layouts=[],
            attentions={group: self.kernels.attention(layout, spec)},
        )

    def _layout(self, slots: Tensor, positions: Tensor, **kinds_of_row: Any) -> BatchLayout:
        return BatchLayout(
            slots=slots,
            positions=positions,
            block_table=self._block_table,
            block_size=self.limits.block_size,
            beams=self._row_inputs.beams(len(slots), group=0),
            rope_positions=self._row_inputs.rope_positions(len(slots)),
            **kinds_of_row,
        )

    def _upload(self, *arrays: Indices) -> list[Tensor]:
        return upload_together(self.device, *arrays)
