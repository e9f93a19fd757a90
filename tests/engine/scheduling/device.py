"""A stand-in device whose cache holds token ids in place of KV."""

from collections import Counter, defaultdict, deque
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from engine.messages import ALTERNATIVE, CANDIDATE, LEAF, Finish, Trie
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Status
from engine.step.limits import Capacity, Limits
from engine.step.plan import NO_ADAPTER
from engine.step.result import SearchResult, StepResult

VOCABULARY, STOP = 9, 0


def logprobs_after(context):
    """Whole numbers, so that float32 sums are exact."""
    return [-1.0 - hash((*context, token)) % 99991 for token in range(VOCABULARY)]


def next_token(context, sample_index):
    return hash((tuple(context), sample_index)) % VOCABULARY


def limits_of(max_model_len, max_sequences, max_step_tokens, block_size, max_beams=0, **others):
    return Limits(
        max_model_len=max_model_len,
        max_sequences=max_sequences,
        max_step_tokens=max_step_tokens,
        block_size=block_size,
        max_beams=max_beams,
        **others,
    )


def scheduler_of(
    limits, num_blocks, prefix_caching, num_states=0, policy="fair", host_pages=(0, 0)
):
    sizes = {"num_states": num_states, "host_pages": host_pages, "page_bytes": (1, 1)}
    capacity = Capacity(limits=limits, num_blocks=num_blocks, **sizes)
    return Scheduler(capacity, prefix_caching, policy=policy)


# The windows of a model's groups of layers, and how many states it has beyond one for each slot.
cache_kinds = st.sampled_from(
    [((0,), 0), ((0,), 0), ((3,), 0), ((5, 0, 5), 0), ((2, 9), 0), ((0,), 1), ((0,), 6)]
)


def cramped_scheduler(limits, spare_blocks, spare_states, prefix_caching, host_pages=(0, 0)):
    """With little more room than one sequence needs."""
    blocks = limits.blocks_in_all_groups(limits.max_model_len) + spare_blocks
    states = spare_states and limits.max_sequences + limits.max_beams + spare_states
    return scheduler_of(limits, blocks, prefix_caching, states, host_pages=host_pages)


class Beam(NamedTuple):
    slot: int
    num_shared: int
    # For each of its own tokens, a cell in each group.
    cells: tuple


class Device:
    """Each cache cell and each state holds its whole prefix, so any wrong sharing shows."""

    def __init__(self, limits, draw=next_token, draft=None, head=None, lag=lambda: 0):
        """`draft` is the device of a draft model, and `head` draws as a draft head does.

        `lag` gives the steps that a page move takes.
        """
        self.limits, self.draw, self.draft, self.head = limits, draw, draft, head
        self.rejected = np.zeros(limits.num_slots, int)
        self.table = np.zeros((limits.num_slots, len(limits.windows), limits.group_columns), int)
        self.cache = defaultdict(lambda: [None] * limits.block_size)
        self.states, self.last_token, self.sample_index = {}, {}, {}
        # For each slot that searches: the cells of each of its last rows, and its next beams.
        self.lineages, self.beams = {}, {}
        # The number of the adapter in each adapter slot.
        self.adapters = {}
        # The pages in host memory, by whether they are states and by their number.
        self.host = {}
        self._lag, self._moves, self._steps, self._last_move = lag, deque(), 0, 0

    def cell(self, slot, group, position):
        """A beam stands in place of a slot."""
        if isinstance(slot, Beam):
            if position >= slot.num_shared:
                cell = slot.cells[position - slot.num_shared][group]
                return self.cache[cell // self.limits.block_size], cell % self.limits.block_size
            slot = slot.slot
        column, offset = divmod(position, self.limits.block_size)
        return self.cache[self.table[slot, group, column]], offset

    def prefix_at(self, slot, group, position):
        block, offset = self.cell(slot, group, position)
        writer, prefix = block[offset]
        assert writer == group
        return prefix

    def context(self, slot, position):
        """Reads all that attention would."""
        context = self.prefix_at(slot, 0, position)
        for group, window in enumerate(self.limits.windows):
            for seen in range(max(position + 1 - window, 0) if window else 0, position + 1):
                assert self.prefix_at(slot, group, seen) == context[: seen + 1]
        return context

    def catch_up(self, changes, copies):
        self.table.ravel()[changes.cells] = changes.blocks
        assert not {*copies.sources} & {*copies.targets}
        for source, target in zip(copies.sources, copies.targets, strict=True):
            self.cache[target] = self.cache[source].copy()

    def write(self, slot, position, token):
        prefix = (*(self.prefix_at(slot, 0, position - 1) if position else ()), token)
        for group in range(len(self.limits.windows)):
            block, offset = self.cell(slot, group, position)
            block[offset] = group, prefix

    def update_states(self, plan, owners):
        copies, states, checkpoints = (
            plan.states.copies,
            plan.states.states,
            plan.states.checkpoints,
        )
        assert not {*copies.sources} & {*copies.targets}
        assert len({*zip(states, owners, strict=True)}) == len({*states}), "a state is shared"
        saved = checkpoints[checkpoints > 0]
        assert len({*saved} - {*states}) == len(saved)
        self.states |= {
            to: self.states[of] for of, to in zip(copies.sources, copies.targets, strict=True)
        }
        for slot, position, state, checkpoint in zip(
            owners, plan.positions, states, checkpoints, strict=True
        ):
            context = self.context(slot, position)
            assert position == 0 or self.states[state] == context[:-1]
            self.states[state] = self.states[checkpoint] = context

    def run(self, plan):
        assert len(plan.slots) or plan.page_moves is not None
        assert len(plan.beam_token_ids) <= self.limits.max_beams
        assert len(plan.slots) <= self.limits.max_step_tokens + len(plan.beam_token_ids)
        self.move(plan.page_moves or [])
        self.catch_up(plan.table_changes, plan.block_copies)
        if plan.ahead_rows is not None:
            assert not plan.ahead_rows[: plan.num_decodes].any()
            too_far = plan.ahead_rows * self.rejected[plan.slots]
            plan = replace(plan, positions=plan.positions - too_far)
        drafted = self.run_drafts(plan) if plan.drafts else []
        self.sample_index |= {setup.slot: setup.sample_index for setup in plan.sampler_setups}
        owners = self.fork(plan)
        for row, (slot, token) in enumerate(zip(owners, plan.token_ids, strict=True)):
            token = self.last_token[~token] if token < 0 else token
            # An adapter changes all KV, so its number goes into each token's.
            if plan.adapter_slots is not None and plan.adapter_slots[row] != NO_ADAPTER:
                token += VOCABULARY * self.adapters[plan.adapter_slots[row]]
            self.write(slot, plan.positions[row], token)
        for slot, position in zip(owners, plan.positions, strict=True):
            self.context(slot, position)
        if plan.states:
            self.update_states(plan, owners)
        tokens, of_drafts = [], plan.drafts.samples if plan.drafts else ()
        for row, slot in zip(plan.sample_rows, plan.sample_slots, strict=True):
            context = self.context(plan.slots[row], plan.positions[row])
            tokens.append(self.draw(context, self.sample_index[slot]))
            if len(tokens) - 1 not in of_drafts:
                self.last_token[slot] = tokens[-1]
        return StepResult(
            token_ids=np.array(tokens, np.int32),
            draft_token_ids=np.array(drafted, np.int32),
            num_accepted=np.array(self.verify(plan, tokens, drafted), np.int32),
            last_finished_move=self._last_move,
            searches=[self.rank(plan, owners, search) for search in plan.searches],
        )

    def move(self, runs):
        """A copy takes what a page has when its turn comes. Until then its target has garbage."""
        self._steps += 1
        for run in runs:
            self._moves.append((self._steps + self._lag(), run))
            for page, host_page in zip(run.pages, run.host_pages, strict=True):
                if run.are_loads:
                    (self.states if run.are_states else self.cache).pop(page, None)
                else:
                    self.host[run.are_states, host_page] = None
        while self._moves and self._moves[0][0] <= self._steps:
            _, run = self._moves.popleft()
            pages, self._last_move = self.states if run.are_states else self.cache, run.number
            for page, host_page in zip(run.pages, run.host_pages, strict=True):
                if run.are_loads:
                    pages[page] = copy(self.host[run.are_states, host_page])
                else:
                    self.host[run.are_states, host_page] = copy(pages.get(page))

    def run_drafts(self, step):
        plan = step.drafts
        sampled = [token for one in plan.steps for token in self.draft.run(one).token_ids]
        tokens = [sampled[~one] for one in plan.tokens] if plan.steps else plan.tokens
        if tokens is None:
            tokens = []
            for sample, count in zip(plan.first_samples, plan.counts, strict=True):
                slot, position = step.sample_slots[sample], step.positions[step.sample_rows[sample]]
                context = (*self.context(slot, position - 1), self.last_token[slot])
                for _ in range(count):
                    tokens.append(self.head(context, self.sample_index[slot]))
                    context += (tokens[-1],)
        self.last_token |= zip(plan.borrowed_slots, tokens, strict=True)
        return tokens

    def verify(self, plan, drawn, drafted):
        """Returns how many tokens of each draft were right."""
        accepted, drafted, drafts = [], list(drafted), plan.drafts
        for first, count in zip(drafts.first_samples, drafts.counts, strict=True) if drafts else ():
            slot, row = plan.sample_slots[first], plan.sample_rows[first]
            right = next((at for at in range(count) if drawn[first + at] != drafted[at]), count)
            del drafted[:count]
            self.last_token[slot], self.rejected[slot] = drawn[first + right], count - right
            if states := plan.states:
                self.states[states.states[row]] = self.states[states.checkpoints[row + right]]
            accepted.append(right)
        return accepted

    def fork(self, plan):
        """Gives each row's slot or beam. A beam is its row, token, score and node."""
        for slot in plan.ended_searches:
            self.lineages.pop(slot, None), self.beams.pop(slot, None)
        owners, places = list(plan.slots), iter(self.limits.beam_tokens)
        for rows in plan.beam_rows:
            beams, before = self.beams[rows.slot], self.lineages.get(rows.slot, [()])
            if rows.chosen is not None:
                beams = rows.chosen[["parent", "token", "score", "node"]].tolist()
            beams = list(enumerate(beams[: rows.num_beams]))
            assert len(beams) == rows.num_beams
            lineages = [(*before[beam[0]], tuple(rows.cells[:, at])) for at, beam in beams]
            self.lineages[rows.slot] = lineages
            self.beams[rows.slot] = [(at, *beam[1:]) for at, beam in beams]
            for at, (_, token, *_) in beams:
                assert len(lineages[at]) == rows.num_own_tokens
                owners[rows.first_row + at] = Beam(rows.slot, rows.num_shared_tokens, lineages[at])
                self.last_token[next(places)] = token
        return owners

    def rank(self, plan, owners, search):
        found, beams = [], self.beams.get(search.slot, [(0, 0, 0, 0)])
        assert all(score == -np.inf for _, _, score, _ in beams[search.num_beams :])
        for beam, (origin, _, score, node) in enumerate(beams[: search.num_beams]):
            if search.among is not None and len(search.among) == 1:
                logprobs = [0] * VOCABULARY
            else:
                row = search.first_row + origin
                assert plan.positions[row] == search.position
                logprobs = logprobs_after(self.context(owners[row], search.position))
            for token, child in _continuations(search.items, node) if score > -np.inf else ():
                found.append((beam, token, score + logprobs[token], logprobs[token], child, 0, 0))
        best = sorted(found, key=lambda one: -one[2])[: search.num_candidates]
        live = [
            (beams[parent][0], token, score, node)
            for parent, token, score, _, node, *_ in best
            if token not in search.stop_tokens and node != LEAF
        ]
        self.beams[search.slot] = (live + [(0, 1, -np.inf, 0)] * search.width)[: search.width]
        alternatives = np.empty((search.num_beams, 0), ALTERNATIVE)
        return SearchResult(candidates=np.array(best, CANDIDATE), alternatives=alternatives)


def _continuations(items, node):
    if items is None:
        return [(token, 0) for token in range(VOCABULARY)]
    tokens, first_child = items.trie.tokens, items.trie.first_child
    return [
        (
            items.ending if tokens[child] == Trie.END else tokens[child],
            child if first_child[child] < first_child[child + 1] else LEAF,
        )
        for child in range(first_child[node], first_child[node + 1])
    ]


class Transcript:
    """What a scheduler has sent to the pool."""

    def __init__(self):
        self.outputs, self.finishes = defaultdict(list), {}

    def record(self, batches):
        for batch in batches.values():
            rows = zip(batch.sequence_ids, batch.token_ids, batch.finishes, strict=True)
            for sequence_id, token, finish in rows:
                assert sequence_id not in self.finishes
                if finish < Finish.ABORTED:
                    self.outputs[sequence_id].append(token)
                if finish:
                    self.finishes[sequence_id] = finish

    def assert_equals(self, expected):
        """`expected` has each sequence's whole output. One that was aborted has a part of it."""
        assert len(self.finishes) == len(expected)
        for sequence_id, output in enumerate(expected):
            found, finish = self.outputs[sequence_id], self.finishes[sequence_id]
            if finish == Finish.ABORTED:
                assert found == output[: len(found)]
            else:
                assert found == output
                assert finish == (Finish.STOP_TOKEN if STOP in output else Finish.LENGTH)


def expected_output(message, sample_index, adapter=0):
    tokens, output = message.prompt.tolist(), []
    while len(output) < message.sampling.max_tokens and not {*output} & {
        *message.sampling.stop_token_ids
    }:
        context = [token + VOCABULARY * adapter for token in tokens + output]
        output.append(next_token(context, sample_index))
    return output


# A request's prompt, its `max_tokens` and its `n`.
arrivals = st.tuples(
    st.lists(st.integers(1, 2), min_size=1, max_size=16), st.integers(1, 16), st.integers(1, 5)
)


def audit_blocks(kv, slots, beam_pages=(), lent_states=()):
    """A page has a reference for each slot, search, draft or move that holds it, and no other."""

    def moving(of_states):
        return Counter(page for pages in kv.moves.held[of_states] for page in pages.tolist())

    held = Counter(
        chain(*(group.blocks_of(slot).tolist() for slot in slots for group in kv.groups))
    )
    held += moving(False) + Counter(chain(*(one.blocks.ravel().tolist() for one in beam_pages)))
    assert kv._allocator.references.tolist() == [held[block] for block in range(kv.capacity + 1)]
    assert kv.num_free == kv.capacity - len(held)
    if kv.states:
        references = kv.states.allocator.references
        held = Counter(kv.states._states[list(slots)].tolist()) + moving(True)
        held += Counter(chain(*(one.states.tolist() for one in beam_pages)))
        held += Counter(lent_states)
        assert references[1:].tolist() == [held[state] for state in range(1, len(references))]


def audit(scheduler, lent_states=()):
    running, searches = scheduler.running, scheduler.searches
    searching = [
        one for one in searches.running.values() if one.sequence.status is Status.SEARCHING
    ]
    audit_blocks(scheduler.kv, running.sequences, [one.pages for one in searching], lent_states)
    places = running.sequences, scheduler.waiting
    assert len(scheduler.sequences) == sum(map(len, places))

    def having(*statuses):
        return [one for one in scheduler.sequences.values() if one.status in statuses]

    waiting = having(Status.WAITING, Status.PREEMPTED)
    assert len(waiting) == len(scheduler.waiting)
    assert set(having(Status.PREFILLING)) == set(scheduler.lifecycle.prefilling)
    assert all(one.is_queued for one in scheduler.sequences.values() if one.needs)
    budget = scheduler.lifecycle.beam_budget
    assert {*budget.holders} == {
        one for one in having(*Status) if one.request.search and not one.needs
    }
    held = sum(one.request.width for one in budget.holders)
    assert 0 <= budget.num_vacant == scheduler.limits.max_beams - held
    in_slots = having(Status.PREFILLING, Status.DECODING, Status.SEARCHING)
    assert {one.slot: one for one in in_slots} == running.sequences
    assert {one.sequence for one in searching} == set(having(Status.SEARCHING))
    assert {one.sequence for one in searches.running.values()} <= set(in_slots)

    # The snapshot's running totals equal a walk over every sequence.
    limits, kv = scheduler.limits, scheduler.kv
    queued_tokens = sum({id(one.tokens): len(one.tokens) for one in waiting}.values())
    assert scheduler.lifecycle.take_snapshot().demand == max(
        len(scheduler.sequences) / limits.max_sequences,
        sum(one.request.width for one in scheduler.sequences.values()) / (limits.max_beams or 1),
        (kv.num_used + len(limits.windows) * limits.blocks_for(queued_tokens)) / kv.capacity,
    )
