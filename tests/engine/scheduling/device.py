"""A stand-in device whose cache holds token ids in place of KV."""

from collections import Counter, defaultdict

import numpy as np

from engine.messages import ALTERNATIVE, CANDIDATE
from engine.scheduling.plan import Ranked, joined

VOCABULARY = 9


def logprobs_after(context):
    """Whole numbers, so that float32 sums are exact."""
    return [-1.0 - hash((*context, token)) % 99991 for token in range(VOCABULARY)]


def next_token(context, sequence_id):
    return hash((tuple(context), sequence_id % 3)) % VOCABULARY


class Device:
    """Each cache cell holds its whole prefix, so any wrong sharing or copying shows."""

    def __init__(self, limits):
        self.limits = limits
        self.table = np.zeros((limits.slots, limits.blocks_per_sequence), int)
        self.cache = defaultdict(lambda: [None] * limits.block_size)
        self.last_token, self.tenant = {}, {}

    def cell(self, slot, position):
        column, offset = divmod(position, self.limits.block_size)
        return self.cache[self.table[slot, column]], offset

    def context(self, slot, position):
        prefixes = [block[at] for block, at in (self.cell(slot, p) for p in range(position + 1))]
        assert all(prefix == prefixes[-1][: p + 1] for p, prefix in enumerate(prefixes))
        return prefixes[-1]

    def run(self, plan):
        """The sampled tokens, and the searches' candidates."""
        beams = plan.beams
        assert 0 < len(plan.slots) <= self.limits.max_step_tokens + len(joined(beams.slots))
        self.table.ravel()[plan.table_cells] = plan.table_blocks
        self.table[joined(beams.fork_targets)] = self.table[joined(beams.fork_sources)]
        columns = joined(beams.positions) // self.limits.block_size
        self.table[joined(beams.slots), columns] = joined(beams.blocks)
        self.last_token |= dict(zip(joined(beams.slots), joined(beams.tokens), strict=True))
        sources = joined([plan.copy_sources, *beams.copy_sources])
        targets = joined([plan.copy_targets, *beams.copy_targets])
        for source, target in zip(sources, targets, strict=True):
            self.cache[target] = self.cache[source].copy()
        self.tenant |= {sequence.slot: sequence.id for sequence in plan.starting}
        tokens = [self.last_token[slot] for slot in plan.slots[: plan.num_decodes]]
        tokens += plan.chunk_token_ids.tolist()
        for slot, position, token in zip(plan.slots, plan.positions, tokens, strict=True):
            block, offset = self.cell(slot, position)
            block[offset] = (*(self.context(slot, position - 1) if position else ()), token)
        for row, slot in zip(plan.sample_rows, plan.sample_slots, strict=True):
            context = self.context(plan.slots[row], plan.positions[row])
            self.last_token[slot] = next_token(context, self.tenant[slot])
        sampled = np.array([self.last_token[slot] for slot in plan.sample_slots], np.int32)
        return sampled, [self.rank(plan, selection) for selection in beams.selections]

    def rank(self, plan, selection):
        found = []
        for beam, score in enumerate(selection.scores):
            row = selection.first_row + beam
            logprobs = logprobs_after(self.context(plan.slots[row], plan.positions[row]))
            found += [(beam, token, score + one, one, 0) for token, one in enumerate(logprobs)]
        best = sorted(found, key=lambda one: -one[2])[: 2 * selection.sequence.request.width]
        alternatives = np.empty((len(selection.scores), 0), ALTERNATIVE)
        return Ranked(selection, np.array(best, CANDIDATE), alternatives)


def audit(scheduler):
    running, pool = scheduler.running, scheduler.pool
    held = Counter(block for slot in running.sequences for block in running.blocks_of(slot))
    searches = scheduler.searches
    for search in searches.running.values():
        held.update({*search.prompt_blocks, *search.tails.ravel()})
    assert pool.references.tolist() == [held[block] for block in range(pool.capacity + 1)]
    assert pool.available == pool.capacity - len(held)
    places = running.sequences, scheduler.waiting, searches.running, searches.queued
    assert len(scheduler.sequences) == sum(map(len, places))
