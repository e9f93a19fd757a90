"""Where draft tokens come from. A new method of speculation is a new `Proposer`."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.messages import TokenIds
from engine.scheduling.kv.manager import KVManager
from engine.scheduling.planning.builder import Proposal
from engine.scheduling.sampling import sampler_setups
from engine.scheduling.sequence import Sequence
from engine.scheduling.slots import SlotTable
from engine.step.limits import DraftModel, StepCosts
from engine.step.plan import Indices, StepPlan, no_indices

Seconds = NDArray[np.float64]


class Offer(NamedTuple):
    """What a proposer could do for some slots. Each array has an entry for each."""

    counts: Indices
    # What it must spend once, before its first draft for that sequence.
    preparation: Seconds


class Proposer(Protocol):
    """It only plans. A wrong draft costs time and nothing else, so it cannot change any output."""

    # Whether the host must have seen a sequence's last token. If not, the engine can run ahead.
    needs_tokens: bool

    def seconds_for(self, depths: Indices, totals: Indices) -> Seconds:
        """For each case: the time to draft so many tokens in all, and at most so many in a row."""

    def offer(self, slots: Indices, most: Indices) -> Offer:
        """It must be quick, as it is asked in every step."""

    def propose(self, slots: Indices, counts: Indices) -> Proposal:
        """The tokens that follow each slot's, up to what it has just offered. It may give fewer."""

    def note_accepted(self, slot: int, count: int) -> None:
        """So many of its last draft tokens for this slot were right."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has left its slot."""


def known_proposal(tokens: dict[int, Indices], steps: list[StepPlan]) -> Proposal:
    return Proposal({slot: len(own) for slot, own in tokens.items()}, tokens, steps)


def find_continuations(tokens: TokenIds, shortest: int, longest: int) -> Indices:
    """The places that follow an earlier copy of the last tokens, of as many of those as can be."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    for length in range(2, longest + 1):
        if not len(ends):
            break
        longer = ends[ends >= length - 1]
        longer = longer[tokens[longer - (length - 1)] == tokens[-min(length, len(tokens))]]
        if not len(longer) and length > shortest:
            break
        ends = longer
    return ends + 1


class NgramProposer:
    """Proposes that a sequence will go on as it did when its last few tokens came up before."""

    needs_tokens = True

    def __init__(self, running: SlotTable, shortest: int, longest: int) -> None:
        self._running = running
        self._lengths = shortest, longest
        # For each slot: the place among its tokens that its latest draft was copied from.
        self._sources = np.zeros_like(running.num_tokens)

    def seconds_for(self, depths: Indices, totals: Indices) -> Seconds:
        return np.zeros(len(totals))

    def offer(self, slots: Indices, most: Indices) -> Offer:
        found = [self._move_source(slot) for slot in slots.tolist()]
        return Offer(most * np.array(found, bool), np.zeros(len(slots)))

    def propose(self, slots: Indices, counts: Indices) -> Proposal:
        # A copy that runs into the end of the text is a loop, and goes round again.
        tokens = {
            slot: np.resize(self._tokens(slot)[self._sources[slot] :][:count], count).astype(int)
            for slot, count in zip(slots.tolist(), counts.tolist(), strict=True)
        }
        return known_proposal(tokens, steps=[])

    def note_accepted(self, slot: int, count: int) -> None:
        self._sources[slot] += count

    def forget(self, sequence: Sequence) -> None:
        self._sources[sequence.slot] = 0

    def _tokens(self, slot: int) -> TokenIds:
        return self._running.tokens[slot, : self._running.num_tokens[slot]]

    def _move_source(self, slot: int) -> bool:
        """Of equal matches it takes the next after the last one, as a text is copied in order."""
        if len(places := find_continuations(self._tokens(slot), *self._lengths)):
            self._sources[slot] = places[places.searchsorted(self._sources[slot]) % len(places)]
        return bool(len(places))


class HeadProposer:
    """Asks for the drafts of a trained head. All that the head needs is on the device already."""

    needs_tokens = False

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs

    def seconds_for(self, depths: Indices, totals: Indices) -> Seconds:
        return depths * self._costs.seconds(totals / depths)

    def offer(self, slots: Indices, most: Indices) -> Offer:
        return Offer(most, np.zeros(len(slots)))

    def propose(self, slots: Indices, counts: Indices) -> Proposal:
        return Proposal(dict(zip(slots.tolist(), counts.tolist(), strict=True)), None, steps=[])

    def note_accepted(self, slot: int, count: int) -> None:
        """The head's cache is a part of the served model's, and is cut back with it."""

    def forget(self, sequence: Sequence) -> None:
        """It keeps nothing on the host."""


class DraftModelProposer:
    """Plans the steps of a small model, which drafts with the same noise as the served one.

    It has a KV cache of its own, and sees a sequence only once drafting for it pays. It then
    catches up on the tokens that it has missed. So it costs nothing while an engine is too busy.
    """

    needs_tokens = True

    def __init__(self, running: SlotTable, draft: DraftModel, prefix_caching: bool) -> None:
        self._running, self._draft = running, draft
        self._limits = draft.capacity.limits
        self.kv = KVManager(draft.capacity, prefix_caching)
        # For each slot: how many of its tokens have their KV in the draft's cache.
        self._num_cached = np.zeros_like(running.num_tokens)
        # How many of its latest draft tokens went through the model, which is all but the last.
        self._num_fed = np.zeros_like(running.num_tokens)
        self._has_blocks = np.zeros(len(running.num_tokens), bool)
        self._has_sampled = np.zeros(len(running.num_tokens), bool)

    def seconds_for(self, depths: Indices, totals: Indices) -> Seconds:
        return depths * self._draft.costs.seconds(totals / depths)

    def offer(self, slots: Indices, most: Indices) -> Offer:
        lengths, costs = self._running.num_tokens[slots], self._draft.costs
        counts = np.clip(self._limits.max_model_len - lengths, 0, most)
        known = self._num_cached[slots]
        for index in np.flatnonzero(~self._has_blocks[slots]).tolist():
            # It is likely to find as much in its own prefix cache as the served model did.
            known[index] = self._running.sequences[int(slots[index])].num_cached_tokens
            counts[index] *= self._has_room_for(int(lengths[index] + counts[index]))
        return Offer(counts, costs.seconds(lengths - known) - costs.seconds(1))

    def propose(self, slots: Indices, counts: Indices) -> Proposal:
        lengths = self._running.num_tokens[slots]
        wanted = zip(slots.tolist(), (lengths + counts - 1).tolist(), strict=True)
        starts = np.array([self._reserve(slot, length) for slot, length in wanted])
        # Those that lag least come first, so that one long prompt holds up nobody's draft.
        order = np.argsort(lengths - starts)
        order = order[starts[order] < lengths[order]]
        lags = (lengths - starts)[order]
        rows = np.clip(self._limits.max_step_tokens - (lags.cumsum() - lags), 0, lags)
        order, rows, caught_up = order[rows > 0], rows[rows > 0], order[rows == lags]
        if not len(order):
            return known_proposal({}, [])

        steps = [self._catch_up(slots[order], starts[order], rows, len(caught_up))]
        while len(going_on := caught_up[counts[caught_up] > len(steps)]):
            steps.append(_decode(slots[going_on], lengths[going_on] + len(steps) - 1))
        self._num_fed[slots[caught_up]] = counts[caught_up] - 1
        sampled = np.concatenate([step.sample_slots for step in steps])
        tokens = {slot: ~np.flatnonzero(sampled == slot) for slot in slots[caught_up].tolist()}
        return known_proposal(tokens, steps)

    def note_accepted(self, slot: int, count: int) -> None:
        self._num_cached[slot] += min(count, self._num_fed[slot])

    def forget(self, sequence: Sequence) -> None:
        if self._has_blocks[slot := sequence.slot]:
            self.kv.free(sequence, int(self._num_cached[slot]))
        self._has_blocks[slot] = self._has_sampled[slot] = False
        self._num_cached[slot] = 0

    def _has_room_for(self, num_tokens: int) -> bool:
        return self._limits.blocks_in_all_groups(num_tokens) <= self.kv.num_free

    def _reserve(self, slot: int, length: int) -> int:
        """Blocks for so many tokens. Returns the first position to compute, or else the length."""
        if not self._has_blocks[slot]:
            if not self._has_room_for(length):
                return length
            prefix = self.kv.find_prefix(sequence := self._running.sequences[slot])
            self.kv.allocate(sequence, prefix)
            self._has_blocks[slot], self._num_cached[slot] = True, prefix.num_tokens
        if not self.kv.extend(slot, length):
            return length
        # The last token goes through again if the step that was to follow it has been dropped.
        return int(min(self._num_cached[slot], self._running.num_tokens[slot] - 1))

    def _catch_up(self, slots: Indices, starts: Indices, rows: Indices, sampled: int) -> StepPlan:
        """A chunk for each slot. The first `sampled` reach their last token, and sample."""
        row_slots, ends = slots.repeat(rows), rows.cumsum()
        positions = np.arange(ends[-1]) + (starts - ends + rows).repeat(rows)
        self._num_cached[slots] = starts + rows
        new = slots[:sampled][~self._has_sampled[slots[:sampled]]]
        self._has_sampled[new] = True
        setups = sampler_setups([self._running.sequences[slot] for slot in new.tolist()])
        tokens = self._running.tokens[row_slots, positions].astype(np.int64)
        return StepPlan(
            slots=row_slots,
            positions=positions,
            chunk_lengths=rows,
            # One of two models with the same tokenizer may have padded its vocabulary further.
            chunk_token_ids=tokens.clip(max=self._draft.vocab_size - 1),
            table_changes=self.kv.take_changes()[0],
            sample_rows=ends[:sampled] - 1,
            sample_slots=slots[:sampled],
            sampler_setups=[replace(setup, masked=False) for setup in setups],
        )


def _decode(slots: Indices, positions: Indices) -> StepPlan:
    return StepPlan(
        slots=slots,
        positions=positions,
        chunk_lengths=no_indices(),
        chunk_token_ids=no_indices(),
        sample_rows=np.arange(len(slots)),
        sample_slots=slots,
    )
