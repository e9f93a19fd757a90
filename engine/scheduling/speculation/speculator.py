"""Adds draft tokens to a step, and keeps those that the model would have drawn itself.

The model's draw at a position depends only on the tokens before it and on noise that is fixed in
advance. A step feeds a sequence's last token and its draft as one chunk, and draws a token from
every row. For example, with the draft B C X after the token A:

    rows    A B C X
    draws   B C D .     B and C were right, so the sequence gains B, C and D.

The output is thus the same as without a draft. The host counts every draft token as accepted until
the device says otherwise, so it can plan the next step meanwhile.
"""

from dataclasses import dataclass

import numpy as np

from engine.messages import TokenIds
from engine.scheduling.kv.manager import KVManager
from engine.scheduling.planning.builder import Draft, Proposal, ScheduledStep
from engine.scheduling.sequence import Sequence
from engine.scheduling.slots import SlotTable
from engine.scheduling.speculation.policy import Acceptance, Load, choose_counts
from engine.scheduling.speculation.proposers import (
    DraftModelProposer,
    HeadProposer,
    NgramProposer,
    Proposer,
)
from engine.step.limits import MOST_DRAFTS, Speculation
from engine.step.plan import Indices
from engine.step.result import StepResult

# A proposer's preparation must pay for itself within this many steps, or within as many as the
# sequence has run already.
_PAYBACK_STEPS = 64


@dataclass(kw_only=True)
class SpeculationCounters:
    # A draft is one sequence's draft tokens for one step.
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class Speculator:
    def __init__(
        self, speculation: Speculation, running: SlotTable, kv: KVManager, prefix_caching: bool
    ) -> None:
        self._config, self._speculation = speculation.config, speculation
        self._running, self._kv = running, kv
        self.proposer: Proposer = NgramProposer(running, *speculation.config.ngram_lengths)
        if speculation.head_costs:
            self.proposer = HeadProposer(speculation.head_costs)
        elif speculation.draft:
            self.proposer = DraftModelProposer(running, speculation.draft, prefix_caching)
        # Two steps hold states at once if the engine runs ahead.
        for_drafts = kv.states.num_left_for_drafts if kv.states else 0
        self._states_in_a_step = for_drafts if self.proposer.needs_tokens else for_drafts // 2
        self.counters = SpeculationCounters()
        self._acceptance = Acceptance(len(running.num_tokens))
        # For each slot: how many tokens of its last draft were wrong.
        self._rejected = np.zeros_like(running.num_tokens)

    def would_draft(self, load: Load) -> bool:
        """Going by the tokens that the host has seen, while a step is still running."""
        return bool(len(self._choose(np.flatnonzero(self._running.can_decode), load)[0]))

    def propose(self, decoding: Indices, load: Load) -> Proposal | None:
        """Drafts for some of these slots, whose blocks and states this reserves."""
        running = self._running
        self._acceptance.fade()
        if self.proposer.needs_tokens:
            decoding = decoding[running.num_computed[decoding] == running.num_tokens[decoding] - 1]
        slots, counts = self._choose(decoding, load)
        if not len(slots):
            return None
        proposal = self.proposer.propose(slots, counts)
        with_blocks = {
            slot: count
            for slot, count in proposal.counts.items()
            if self._kv.extend(slot, int(running.num_computed[slot]) + 1 + count)
        }
        if states := self._kv.states:
            for slot, count in with_blocks.items():
                states.lend_to_draft(slot, 1 + count)
        return proposal._replace(counts=with_blocks)

    def settle(self, step: ScheduledStep, result: StepResult, positions: Indices) -> Indices:
        """Drop from the step each sample that follows a wrong draft token, and free its blocks.

        `positions` are the planned ones of the sampled tokens. Returns the real ones.
        """
        plan, rejected = step.plan, list[int]()
        if plan.ahead_rows is not None:
            too_far = self._rejected[plan.sample_slots] * plan.ahead_rows[plan.sample_rows]
            positions = positions - too_far
        for draft, count in zip(step.drafts, result.num_accepted.tolist(), strict=True):
            if is_running := self._running.admission_id[draft.slot] == draft.admission_id:
                count = self._keep(draft, result.draft_token_ids[draft.tokens], count)
                rejected += draft.samples[count:]
            if (states := self._kv.states) and plan.states:
                first_row = plan.sample_rows[draft.first_sample]
                saved = plan.states.checkpoints[first_row:][: 1 + len(draft.samples)]
                if is_running:
                    start = int(positions[draft.first_sample]) - 1
                    states.keep_from_draft(draft.slot, start, saved[: 1 + count])
                states.take_back_from_draft(saved)
        if rejected:
            step.drop_samples(np.array(rejected, np.int64))
        return positions

    def forget(self, sequence: Sequence) -> None:
        self._acceptance.forget(sequence.slot)
        self.proposer.forget(sequence)

    def _choose(self, slots: Indices, load: Load) -> tuple[Indices, Indices]:
        """The slots that are to have drafts, and how many tokens each."""
        running = self._running
        # A sequence's last token is not drafted, as nothing is drawn after it.
        tokens_left = running.max_computed - running.num_computed - 1
        may_draft = (tokens_left > 0) & running.may_draft & ~running.feeds_again
        slots = slots[may_draft[slots]]
        slots = slots[np.argsort(-self._acceptance.rates(slots))[:MOST_DRAFTS]]
        most = tokens_left[slots].clip(max=self._config.num_speculative_tokens)
        # First as if the proposer had all that it could be asked for, so that a busy engine is
        # spared its look-ups.
        counts = self._counts(slots, most, np.zeros(len(slots)), load)
        if counts.any() and self.proposer.needs_tokens:
            offer = self.proposer.offer(slots, most)
            so_far = running.num_tokens[slots] - running.num_prompt_tokens[slots]
            payback_steps = np.minimum(so_far.clip(min=_PAYBACK_STEPS), tokens_left[slots])
            counts = self._counts(slots, offer.counts, offer.preparation / payback_steps, load)
        if states := self._kv.states:
            rows = counts + (counts > 0)
            counts = _cut_to(min(states.num_left_for_drafts, self._states_in_a_step), rows) - 1
        return slots[counts > 0], counts[counts > 0]

    def _counts(self, slots: Indices, most: Indices, surcharges: np.ndarray, load: Load) -> Indices:
        if not self._config.adaptive:
            return _cut_to(load.room, most)
        rates, drafting = self._acceptance.rates(slots), self.proposer.seconds_for
        return choose_counts(rates, most, surcharges, load, self._speculation, drafting)

    def _keep(self, draft: Draft, tokens: TokenIds, count: int) -> int:
        """So many of its tokens were right. Returns how many of those precede any stop token."""
        running, slot = self._running, draft.slot
        drafted = running.count_before_stop(slot, tokens)
        accepted, self._rejected[slot] = min(count, drafted), len(tokens) - count
        running.settle_draft(slot, len(tokens), accepted)
        self._kv.truncate(slot, int(running.num_computed[slot]))
        self.proposer.note_accepted(slot, accepted)
        self._acceptance.record(slot, drafted, accepted)
        self.counters.drafts += drafted > 0
        self.counters.draft_tokens += drafted
        self.counters.accepted_tokens += accepted
        return accepted


def _cut_to(total: int, counts: Indices) -> Indices:
    """The first keep theirs, until they add up to the total."""
    return np.clip(total - (counts.cumsum() - counts), 0, counts)
