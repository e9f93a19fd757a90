"""The end of a step: works out which rows need logits, and hands those to their users.

Three kinds of row need them: rows that are sampled (and perhaps scored), the rows of beams, and the
rows of a prompt that is scored. No row is of two kinds, so the head sees each row at most once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.head import Head
from engine.execution.outputs.pending import PendingResult
from engine.execution.outputs.sampler import Sampler
from engine.execution.outputs.scorer import Scored, in_pieces, score
from engine.execution.outputs.selector import group_beams, shortlist
from engine.execution.uploads import upload_together
from engine.kernels.interface import upload
from engine.kernels.sampling import SamplingKernels
from engine.models.interface import Model
from engine.step.limits import Limits
from engine.step.plan import ScorePlan, StepPlan


class Samples(NamedTuple):
    """For each of a plan's `sample_rows`: its token, and the logits that it was drawn from."""

    tokens: Tensor
    logits: Tensor


class OutputStage:
    def __init__(
        self, model: Model, kernels: SamplingKernels, limits: Limits, device: torch.device
    ) -> None:
        self.head = Head(model)
        # The input of each slot's next decode row.
        self.last_tokens = torch.zeros(limits.num_slots, dtype=torch.int64, device=device)
        self._kernels = kernels
        self._device = device
        self._sampler = Sampler(kernels, limits.spare_slot + 1, model.shape.vocab_size, device)

    def prepare(self, plan: StepPlan) -> None:
        """Take in what the host has decided since the last step. Call it before the forward."""
        if plan.sampler_setups:
            self._sampler.set_up(plan.sampler_setups)
        if plan.masks:
            self._sampler.set_masks(plan.masks)
        if len(plan.beam_token_ids):
            slots, tokens = upload_together(self._device, plan.beam_slots, plan.beam_token_ids)
            self.last_tokens[slots] = tokens

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        tokens = self._sampler.sample(logits, slots, positions)
        self.last_tokens.index_copy_(0, slots, tokens)
        return tokens

    def finish(self, plan: StepPlan, hidden: Tensor, drawn: Samples | None) -> PendingResult:
        """`drawn` is given if a CUDA graph has done the sampling already."""
        must_sample = drawn is None and len(plan.sample_rows) > 0
        sampled_rows = [np.unique(plan.sample_rows)] if must_sample else []
        beam_groups = group_beams(plan)
        prompt_rows = in_pieces(plan.scores.prompt_rows) if plan.scores else []
        logits = self.head.logits_by_group(
            hidden, [*sampled_rows, *(group.rows for group in beam_groups), *prompt_rows]
        )

        if must_sample:
            drawn = self._draw(plan, next(logits))
        tokens = drawn.tokens if drawn else self.last_tokens[:0]
        scored = self._score_samples(plan.scores, drawn) if plan.scores and drawn else []
        del drawn  # Frees its logits before the next ones are computed.
        shortlists = [shortlist(self._kernels, one.pieces, next(logits)) for one in beam_groups]
        if plan.scores:
            scored += self._score_prompts(plan.scores, logits)
        return PendingResult(tokens, scored, shortlists)

    def _draw(self, plan: StepPlan, logits: Tensor) -> Samples:
        """`logits` has a row for each distinct sampled row."""
        rows = plan.sample_rows
        if len(logits) < len(rows):
            logits = logits[upload(np.unique(rows, return_inverse=True)[1], self._device)]
        slots, positions = upload_together(self._device, plan.sample_slots, plan.positions[rows])
        return Samples(self.sample(logits, slots, positions), logits)

    def _score_samples(self, plan: ScorePlan, drawn: Samples) -> list[Scored]:
        return [
            score(self._kernels, drawn.logits[some], drawn.tokens[some], plan.num_alternatives)
            for some in upload_together(self._device, *in_pieces(plan.samples))
        ]

    def _score_prompts(self, plan: ScorePlan, logits: Iterator[Tensor]) -> list[Scored]:
        return [
            score(self._kernels, next(logits), tokens, plan.num_alternatives)
            for tokens in upload_together(self._device, *in_pieces(plan.prompt_tokens))
        ]
