"""Runs a draft head: it fills the head's cache after every step, and drafts before some.

Filling the cache takes only the head's first products, so a head costs little while it is not asked
for drafts, and has seen all of a sequence once it is.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.execution.graphs import StepGraphs
from engine.execution.outputs.stage import OutputStage
from engine.execution.outputs.verifier import Verified
from engine.execution.row_inputs import RowInputs
from engine.kernels.gpu.attention.tasks import TaskPlanner
from engine.kernels.interface import ALL_SHARED, BeamCells, TaskCounts, upload_together
from engine.layers.context import ForwardContext
from engine.layers.decoder import DraftHead
from engine.step.limits import Limits
from engine.step.plan import Indices, StepPlan


class Drafter:
    def __init__(
        self,
        head: DraftHead,
        outputs: OutputStage,
        row_inputs: RowInputs,
        limits: Limits,
        context: Callable[..., ForwardContext],
    ) -> None:
        """`context` takes the fields of a `BatchLayout`, but for those of the block table."""
        self._head, self._outputs, self._row_inputs = head, outputs, row_inputs
        self._limits, self._context = limits, context
        head.make_room(limits.max_step_tokens + limits.shortest_chunk + limits.max_beams)
        # For each slot: those of the row that drew its last token, or its latest draft token.
        self._features = head.no_features(limits.num_slots)
        self._device = device = self._features.device
        self._upload = partial(upload_together, device)
        self._no_beams = torch.full((limits.max_drafts, 2), ALL_SHARED, device=device).int()
        self._rope_positions = None
        if head.shares_rope and row_inputs.rope_positions(0) is not None:
            self._rope_positions = torch.zeros(limits.max_drafts, dtype=torch.int64, device=device)
        self._graphs: StepGraphs | None = None

    def capture_graphs(self, planner: TaskPlanner) -> None:
        samples = [partial(self._draw, method=one) for one in range(self._outputs.num_methods)]
        limits = replace(self._limits, max_step_tokens=self._limits.max_drafts, max_beams=0)
        row = self._features[0]
        self._graphs = StepGraphs(self._forward_padded, samples, limits, planner, row, of_head=True)

    def draft(self, plan: StepPlan, with_graphs: bool) -> None:
        """Put each of the plan's draft tokens in its borrowed slot."""
        drafts = plan.drafts
        assert drafts is not None
        first_rows, token_ids = plan.sample_rows[drafts.first_samples], plan.token_ids
        first_tokens = drafts.counts.cumsum() - drafts.counts
        for depth in range(drafts.counts.max(initial=0)):
            going_on = drafts.counts > depth
            rows = first_rows[going_on] + depth
            tokens = self._draft_after(plan, rows, token_ids[rows], with_graphs)
            [borrowed] = self._upload(drafts.borrowed_slots[first_tokens[going_on] + depth])
            self._outputs.last_tokens.index_copy_(0, borrowed, tokens)

    def take_in(
        self, plan: StepPlan, hidden: Tensor, drawn: Tensor, verified: Verified | None
    ) -> None:
        """Cache a step's rows, now that it is known which token follows each."""
        if plan.next_token_ids is None or not (count := len(plan.slots)):
            return
        slots, positions, following, sample_rows, sample_slots = self._upload(
            plan.slots, plan.positions, plan.next_token_ids, plan.sample_rows, plan.sample_slots
        )
        features = self._head.features(hidden[:count]).to(self._features.dtype)
        context = self._context(
            slots,
            self._row_inputs.real_positions(positions),
            host_positions=plan.positions,
            chunk_lengths=plan.chunk_lengths,
            rope_positions=self._row_inputs.rope_positions(count)
            if self._head.shares_rope
            else None,
        )
        self._head.store(
            following.index_copy(0, sample_rows, drawn.clamp(min=0)), features, context
        )
        self._features.index_copy_(0, sample_slots, features.index_select(0, sample_rows))
        if verified:
            last = features.index_select(0, verified.last_rows)
            self._features.index_copy_(0, verified.slots, last)

    def _draft_after(
        self, plan: StepPlan, rows: Indices, token_ids: Indices, with_graphs: bool
    ) -> Tensor:
        """What the model is likely to draw from these rows. The head's rows are one position back.

        Each is a chunk, since only a chunk's position can be corrected.
        """
        slots, positions, chunks = plan.slots[rows], plan.positions[rows], np.ones_like(rows)
        method, too_far = self._outputs.sampler.method_for(slots), self._row_inputs.too_far
        if too_far is not None:
            too_far = too_far.index_select(0, *self._upload(rows))
        places = self._row_inputs.rope_positions(len(plan.slots))
        if self._rope_positions is not None and places is not None:
            before = places.index_select(0, *self._upload(rows)) - 1
            self._rope_positions[: len(rows)] = before.clamp_(min=0)
        if with_graphs and (graphs := self._graphs):
            tasks = graphs.planner.plan(positions - 1, chunks, ())
            graphs.forward(slots, positions - 1, token_ids, tasks, too_far)
            return graphs.sample(np.arange(len(rows)), slots, positions, method, too_far)
        own_slots, real, tokens = self._upload(slots, positions, token_ids)
        real = real if too_far is None else real - too_far
        layout = {"host_positions": positions - 1, "chunk_lengths": chunks}
        features = self._forward(own_slots, real - 1, tokens, **layout)
        return self._draw(features, own_slots, real, method)

    def _forward_padded(
        self, slots: Tensor, positions: Tensor, tokens: Tensor, tasks: tuple[Tensor, TaskCounts]
    ) -> Tensor:
        unknown = np.zeros(len(slots), np.int64)
        return self._forward(slots, positions, tokens, host_positions=unknown, tasks=tasks)

    def _forward(self, slots: Tensor, positions: Tensor, tokens: Tensor, **layout: Any) -> Tensor:
        rows, places = len(slots), self._rope_positions
        context = self._context(
            slots,
            positions,
            beams=BeamCells(self._no_beams[:rows], self._no_beams[0]),
            rope_positions=None if places is None else places[:rows],
            **layout,
        )
        given = self._features.index_select(0, slots)
        features = self._head.forward(self._outputs.with_kept_tokens(tokens), given, context)
        self._features.index_copy_(0, slots, features := features.to(given.dtype))
        return features

    def _draw(self, features: Tensor, slots: Tensor, positions: Tensor, method: int) -> Tensor:
        logits = self._head.logits(features)
        if self._head.tokens is not None:
            logits = self._outputs.vocabulary.spread(logits, self._head.tokens)
        return self._outputs.sampler.draw_drafts(logits, slots, positions, method)
