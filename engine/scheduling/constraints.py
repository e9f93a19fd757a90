"""Keeps each constrained sequence in step with its masks, which threads work out.

A sequence waits for its first mask before it is admitted. Each later one depends on the last token,
so it joins a step whose forward pass is already under way. A sequence or search whose mask is late
is taken out of that step. It has lost nothing but a row: the next step that it joins feeds the same
token again, which writes the same KV.

The row of a draft token needs the mask that follows that token. One that has none is rejected.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from engine.constraints.states import Grammars, GrammarState, Move
from engine.masks import Masks
from engine.messages import Finish, TokenIds
from engine.scheduling.planning.builder import ScheduledStep
from engine.scheduling.searches import Phase, Search
from engine.scheduling.sequence import Sequence, Status
from engine.scheduling.slots import SlotTable
from engine.scheduling.waits import Outcomes, Wait
from engine.step.executor import PendingForward
from engine.step.plan import Indices, MaskPlan


class Constraints(Wait):
    def __init__(
        self, grammars: Grammars, sequences: Mapping[int, Sequence], running: SlotTable
    ) -> None:
        self.grammars, self._sequences, self._running = grammars, sequences, running

    @property
    def is_busy(self) -> bool:
        return self.grammars.outstanding > 0

    def request(self, sequence: Sequence) -> bool:
        return sequence.awaits_mask

    def poll(self, idle: bool) -> Outcomes:
        return self._act_on(self.grammars.collect(idle))

    def release(self, sequence: Sequence) -> None:
        if sequence.grammar:
            sequence.grammar.abandoned = True

    def advance(self, slots: Indices, tokens: TokenIds, finishes: NDArray[np.uint8]) -> None:
        """Start on the masks after these tokens, and mark those that end a catalogue's item."""
        if not len(rows := np.flatnonzero(self._running.constrained[slots])):
            return
        gained, last_rows, moves = defaultdict(list), {}, []
        for row, slot, token in np.column_stack([rows, slots[rows], tokens[rows]]).tolist():
            gained[slot].append(token)
            last_rows[slot] = row
        for slot, new in gained.items():
            grammar, row = self._running.sequences[slot].grammar, last_rows[slot]
            assert grammar is not None
            if grammar.ends_with(new) and finishes[row] != Finish.STOP_TOKEN:
                finishes[row] = Finish.WHOLE_ITEM
            elif not finishes[row]:
                moves.append(Move(grammar, (0,), new[-1:], new[:-1]))
        self.grammars.advance(moves)

    def wait_for(self, step: ScheduledStep, forward: PendingForward) -> Outcomes:
        """As `poll`, once the step's masks are ready or it is too late for them."""
        return self._act_on(self.grammars.wait_for(step.all_grammars, forward.ready))

    def plan_masks(self, step: ScheduledStep, forward: PendingForward) -> MaskPlan:
        slots, running = step.plan.sample_slots, self._running
        samples = np.fromiter(step.grammars, np.int64)
        still_running = running.admission_id[slots[samples]] == step.admission_ids[samples]
        ready = np.array([grammar.ready for grammar in step.grammars.values()], bool)

        running.take_back_decode(slots[samples[still_running & ~ready]])
        on_time, skipped = samples[still_running & ready], samples[~(still_running & ready)]
        masks = {sample: step.grammars[sample].masks[0] for sample in on_time.tolist()}
        if drafts := step.plan.drafts:
            masks |= self._draft_masks(step, set(masks), forward)
            constrained = (one for one in step.drafts if one.first_sample in step.grammars)
            needy = {sample for one in constrained for sample in one.samples}
            skipped = np.append(skipped, np.fromiter(needy - masks.keys(), np.int64))
            slots = slots.copy()
            slots[drafts.samples] = drafts.borrowed_slots
        step.drop_samples(skipped)
        return MaskPlan(
            slots=slots[np.fromiter(masks, np.int64)],
            masks=list(masks.values()),
            skipped_samples=skipped,
            beam_masks=list(map(_beam_masks, step.searches)),
        )

    def _act_on(self, collected: list[GrammarState]) -> Outcomes:
        outcomes: Outcomes = []
        for grammar in collected:
            if (sequence := self._sequences.get(grammar.sequence_id)) is None:
                continue
            # A search with no way forward ends by itself, and may have finished beams to show.
            if grammar.failed or not (sequence.request.search or grammar.allows_a_token):
                outcomes.append((sequence, Finish.STUCK))
            elif sequence.status is Status.DECODING:
                self._running.can_decode[sequence.slot] = True
            elif sequence.needs[:1] == [self]:
                outcomes.append((sequence, Finish.RUNNING))
        return outcomes

    def _draft_masks(
        self, step: ScheduledStep, on_time: set[int], forward: PendingForward
    ) -> dict[int, Masks]:
        """By sample. `on_time` has the samples whose grammars are ready."""
        if not (drafts := [one for one in step.drafts if one.first_sample in on_time]):
            return {}
        tokens = forward.draft_token_ids().tolist()
        paths = [(step.grammars[one.first_sample], tokens[one.tokens]) for one in drafts]
        found = zip(drafts, self.grammars.look_ahead(paths, forward.ready), strict=True)
        return {
            sample: mask
            for one, masks in found
            for sample, mask in zip(one.samples, masks, strict=False)
        }


def _beam_masks(search: Search) -> list[Masks] | None:
    grammar = search.sequence.grammar
    if grammar is None or search.phase is Phase.OVER:
        return []
    if not grammar.ready:
        search.take_back_level()
        return None
    return grammar.masks
