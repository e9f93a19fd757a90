"""The end of a step: works out which rows need logits, and hands those to their users.

Three kinds of row need them: rows that are sampled (and perhaps scored), the rows of beams, and the
rows of a prompt that is scored. No row is of two kinds, so the head sees each row at most once.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.execution.outputs.beams import BeamTable
from engine.execution.outputs.pending import Download, PendingResult
from engine.execution.outputs.sampler import Sampler, ShardedSampler
from engine.execution.outputs.selector import Selector, rounds_of, rows_for_the_head
from engine.execution.outputs.vocabulary import Scored, ShardedVocabulary, in_pieces, score
from engine.kernels.interface import upload, upload_together
from engine.kernels.sampling import SamplingKernels
from engine.layers.decoder import Model
from engine.layers.table_adapters import HEAD, AdapterSlots
from engine.sharding.ranks import Ranks
from engine.step.limits import Limits
from engine.step.plan import Indices, MaskPlan, ScorePlan, StepPlan

# A call of the head reads all its weights however few the rows, so small groups share one.
_MAX_SHARED_ROWS = 128

# A graph that does `OutputStage.sample_from` for some rows, slots and positions, by one method.
# The last argument is what to take off each position, if anything.
GraphSample = Callable[[Indices, Indices, Indices, int, Tensor | None], Tensor]


class Samples(NamedTuple):
    """For each of a plan's `sample_rows`: its token, and the logits that it was drawn from."""

    tokens: Tensor
    logits: Tensor


def _as_real_ids(tokens: Tensor) -> Tensor:
    """The device goes on with id 0 in place of NO_TOKEN, until the host has ended the sequence."""
    return tokens.clamp(min=0)


class OutputStage:
    def __init__(
        self,
        model: Model,
        kernels: SamplingKernels,
        ranks: Ranks,
        limits: Limits,
        device: torch.device,
    ) -> None:
        self._model = model
        self._greedy_head = model.greedy_head if ranks.shard.size == 1 else None
        # The input of each slot's next decode row, or the draft token that has borrowed the slot.
        # Those of a step's beams follow.
        self.last_tokens = torch.zeros(limits.beam_tokens.stop, dtype=torch.int64, device=device)
        self.vocabulary = ShardedVocabulary(kernels, ranks, model.shape.vocab_size)
        self.beams = BeamTable(limits, self.last_tokens[limits.beam_tokens.start :])
        self.selector = Selector(model, self.vocabulary, self.beams, device)
        self._device = device
        self._spare_slot = limits.spare_slot
        sampler = Sampler if ranks.shard.size == 1 else ShardedSampler
        self.sampler = sampler(self.vocabulary, limits.draft_slots.stop, device)
        self.num_methods = sampler.num_methods

    def with_kept_tokens(self, tokens: Tensor) -> Tensor:
        """Puts the token that it keeps there in place of each `~place`."""
        if tokens.is_cpu:  # NumPy's calls take a fraction of the time of torch's.
            ids, kept = tokens.numpy(), self.last_tokens.numpy()
            return torch.from_numpy(np.where(ids < 0, kept.take(~ids, mode="clip"), ids))
        return self.last_tokens.index_select(0, (~tokens).clamp_(min=0)).where(tokens < 0, tokens)

    def rehearse(self, hidden: Tensor, slots: Indices, rows: Indices) -> None:
        """Sample by each method but the last, and greedily."""
        for method in range(self.num_methods - 1):
            self.sample_from(
                hidden, upload(slots, self._device), upload(rows, self._device), method
            )
        if self._greedy_head:
            self._choose_greedily(hidden, rows, slots)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, method: int) -> Tensor:
        tokens = self.sampler.draw(logits, slots, positions, method)
        real_ids = _as_real_ids(tokens)
        self.sampler.count_in_history(real_ids, slots)
        self.last_tokens.index_copy_(0, slots, real_ids)
        return tokens

    def sample_from(self, hidden: Tensor, slots: Tensor, positions: Tensor, method: int) -> Tensor:
        return self.sample(self._model.logits(hidden), slots, positions, method)

    def finish(
        self,
        plan: StepPlan,
        hidden: Tensor,
        masks: MaskPlan | None,
        graph: GraphSample | None,
        too_far: Tensor | None,
    ) -> tuple[PendingResult, Tensor]:
        """Also gives the tokens on the device. `too_far` is as in `RowInputs`."""
        if too_far is not None:
            too_far = too_far.index_select(0, upload(plan.sample_rows, self._device))
        if plan.sampler_setups:
            self.sampler.set_up(plan.sampler_setups)
        slots = plan.sample_slots.copy()
        if (drafts := plan.drafts) and len(drafts.samples):
            self.sampler.lend_slots(drafts.borrowed_slots, slots[drafts.samples], self.last_tokens)
            slots[drafts.samples] = drafts.borrowed_slots
        if masks:
            self.sampler.set_masks(masks)
            slots[masks.skipped_samples] = self._spare_slot

        tokens, must_sample = self.last_tokens[:0], len(slots) > 0
        # Neither of these keeps its logits, so they cannot sample tokens that are to be scored.
        if must_sample and not (plan.scores and len(plan.scores.samples)):
            if self._is_greedy(plan):
                tokens, must_sample = self._choose_greedily(hidden, plan.sample_rows, slots), False
            elif graph:
                method = self.sampler.method_for(plan.sample_slots)
                positions = plan.positions[plan.sample_rows]
                tokens = graph(plan.sample_rows, slots, positions, method, too_far)
                must_sample = False
        sampled_rows = [np.unique(plan.sample_rows)] if must_sample else []
        prompt_rows = in_pieces(plan.scores.prompt_rows) if plan.scores else []
        logits_of = partial(self._logits_by_group, hidden, plan.adapter_slots)
        rounds = rounds_of(plan, masks) if plan.searches else []
        beam_rows = rows_for_the_head(rounds[0]) if rounds else []
        logits = logits_of([*sampled_rows, *prompt_rows, *beam_rows])

        scored = []
        if must_sample:
            drawn = self._draw(plan, slots, next(logits), too_far)
            tokens = drawn.tokens
            scored = self._score_samples(plan.scores, drawn) if plan.scores else []
            del drawn  # Frees its logits before the next ones are computed.
        if plan.scores:
            scored += self._score_prompts(plan.scores, logits)
        shortlists = self.selector.select(plan, rounds, hidden, logits, logits_of)
        return PendingResult(Download(tokens), scored, shortlists, len(plan.searches)), tokens

    def _is_greedy(self, plan: StepPlan) -> bool:
        store = self._model.adapters
        is_adapted = store and store.tables.slots_that_change(HEAD, plan.adapter_slots)
        return bool(
            self._greedy_head and not is_adapted and self.sampler.are_greedy(plan.sample_slots)
        )

    def _choose_greedily(self, hidden: Tensor, rows: Indices, slots: Indices) -> Tensor:
        """Only the CPU has a greedy head."""
        assert self._greedy_head is not None
        tokens = self._greedy_head.argmax(hidden.index_select(0, torch.from_numpy(rows)))
        self.last_tokens.numpy()[slots] = np.maximum(tokens, 0)
        return torch.from_numpy(tokens)

    def _draw(
        self, plan: StepPlan, sample_slots: Indices, logits: Tensor, too_far: Tensor | None
    ) -> Samples:
        """`logits` has a row for each distinct sampled row."""
        rows = plan.sample_rows
        if len(logits) < len(rows):
            logits = logits[upload(np.unique(rows, return_inverse=True)[1], self._device)]
        slots, positions = upload_together(self._device, sample_slots, plan.positions[rows])
        positions = positions if too_far is None else positions - too_far
        method = self.sampler.method_for(plan.sample_slots)
        return Samples(self.sample(logits, slots, positions, method), logits)

    def _score_samples(self, plan: ScorePlan, drawn: Samples) -> list[Scored]:
        tokens = _as_real_ids(drawn.tokens)
        return [
            score(self.vocabulary, drawn.logits[some], tokens[some], plan.num_alternatives)
            for some in upload_together(self._device, *in_pieces(plan.samples))
        ]

    def _score_prompts(self, plan: ScorePlan, logits: Iterator[Tensor]) -> list[Scored]:
        return [
            score(self.vocabulary, next(logits), tokens, plan.num_alternatives)
            for tokens in upload_together(self._device, *in_pieces(plan.prompt_tokens))
        ]

    def _logits_by_group(
        self, hidden: Tensor, adapter_slots: AdapterSlots, groups: list[Indices]
    ) -> Iterator[Tensor]:
        """The logits of each group of rows, in order.

        A row of logits is as wide as the vocabulary, so those of a whole step may not fit in
        memory. Each group is computed only when it is asked for, and freed once it is dropped.
        """
        for together in _pack(groups):
            rows, sizes = np.concatenate(together), [len(group) for group in together]
            slots = None if adapter_slots is None else adapter_slots[rows]
            yield from self._model.logits(hidden[upload(rows, hidden.device)], slots).split(sizes)


def _pack(groups: list[Indices]) -> list[list[Indices]]:
    calls: list[list[Indices]] = []
    room = 0
    for group in groups:
        if not calls or len(group) > room:
            calls.append([])
            room = _MAX_SHARED_ROWS
        calls[-1].append(group)
        room -= len(group)
    return calls
