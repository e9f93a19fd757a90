"""Finds on the device how much of each draft was right, and leaves its slot after those tokens.

So the next step can be queued before the host has seen this one's tokens.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.stage import OutputStage
from engine.kernels.interface import Kernels, upload, upload_together
from engine.step.limits import Limits
from engine.step.plan import MaskPlan, StepPlan


class Verified(NamedTuple):
    """Each has an entry for each draft."""

    slots: Tensor
    num_accepted: Tensor
    # The last of its rows whose token was right.
    last_rows: Tensor


class Verifier:
    def __init__(self, outputs: OutputStage, kernels: Kernels, limits: Limits) -> None:
        self._outputs, self._kernels, self._spare_slot = outputs, kernels, limits.spare_slot
        # For each slot: how many tokens of its last draft were wrong. The spare one's stays 0.
        self._rejected = torch.zeros(limits.num_slots, dtype=torch.int64, device=kernels.device)

    def too_far(self, plan: StepPlan) -> Tensor | None:
        """For each row: how far its planned position is past its real one."""
        if plan.ahead_rows is None:
            return None
        slots = np.where(plan.ahead_rows, plan.slots, self._spare_slot)
        return self._rejected.index_select(0, upload(slots, self._kernels.device))

    def verify(
        self,
        plan: StepPlan,
        masks: MaskPlan | None,
        drafted: Tensor | None,
        drawn: Tensor,
        states: Tensor,
    ) -> Verified | None:
        """`drafted` has the draft tokens, `drawn` all the samples, and `states` is their pool."""
        if drafted is None or not (drafts := plan.drafts) or not len(drafts.counts):
            return None
        # These are [drafts, depths]. A shorter draft repeats its last token, which is not counted.
        depths, counts = np.arange(drafts.counts.max()), drafts.counts[:, None]
        places = drafts.counts.cumsum()[:, None] - counts + np.minimum(depths, counts - 1)
        samples, counted = drafts.samples[places], depths < counts
        if masks:
            counted &= ~np.isin(samples, masks.skipped_samples)
        own_slots = plan.sample_slots[drafts.first_samples]
        first_rows = plan.sample_rows[drafts.first_samples]
        tables = places, samples, samples - 1, counted.astype(np.int64)
        *flat, slots, lengths, first_samples, rows = upload_together(
            self._kernels.device,
            *(table.ravel() for table in tables),
            *(own_slots, drafts.counts, drafts.first_samples, first_rows),
        )
        tokens, own, before, is_counted = (one.view(places.shape) for one in flat)

        # A row whose logits are not finite is left for the next step, which deals with it.
        following = drawn.take(own)
        is_right = (drawn.take(before) == drafted.take(tokens)) & (following >= 0)
        is_kept = (is_counted * is_right).cumprod(1)
        num_accepted = is_kept.sum(1)
        self._rejected.index_copy_(0, slots, lengths - num_accepted)

        outputs, last_rows = self._outputs, rows + num_accepted
        # The slot has drawn from the first row itself, unless its mask was late.
        last = drawn.take(first_samples + num_accepted)
        last = last.where(num_accepted > 0, outputs.last_tokens.take(slots))
        outputs.last_tokens.index_copy_(0, slots, last)
        if outputs.sampler.keep_history(own_slots):
            owners = slots[:, None].where(is_kept > 0, self._spare_slot)
            outputs.sampler.count_in_history(following.flatten().clamp(min=0), owners.flatten())
        if plan.states:
            saved, targets = upload_together(
                self._kernels.device, plan.states.checkpoints, plan.states.states[first_rows]
            )
            self._kernels.copy_blocks(states, saved.take(last_rows), targets)
        return Verified(slots, num_accepted, last_rows)
