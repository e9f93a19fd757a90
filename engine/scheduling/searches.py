"""Beam searches: which levels of each a step has, and which beams go on after them.

A search is queued, admitted and prefilled like any sequence, and keeps its slot. From then on each
of its beams has a decode row. A level is the choice of one more token for all of them.

The device chooses the survivors of a level and forks them, so the next level can be planned before
its result is back. The host finds the same survivors later, by the same rule. Only where it knows
something that the device does not does the host choose, and the engine then waits for each result.
"""

from collections.abc import Iterator
from copy import deepcopy
from enum import Enum, auto
from itertools import chain, takewhile

import numpy as np

from engine.constraints.states import Grammars, Move
from engine.messages import (
    CANDIDATE,
    LEAF,
    BeamStep,
    Candidates,
    Finish,
    Generate,
    Survivors,
)
from engine.scheduling.kv.beams import BeamPages
from engine.scheduling.kv.manager import KVManager
from engine.scheduling.queue import Queue
from engine.scheduling.sampling import adjustments_of
from engine.scheduling.sequence import Sequence, Status
from engine.scheduling.waits import Outcomes, Wait
from engine.step.limits import Limits
from engine.step.plan import BeamRows, Indices, SearchPlan
from engine.step.result import SearchResult

# Each level of a step is chosen by itself, so a long run of known tokens must not hold one up.
_MOST_LEVELS_AT_ONCE = 8


def longest_search(prompt_tokens: int, width: int, blocks: int, block_size: int) -> int:
    """The most tokens that a search is sure to reach in a cache of its own.

    The last token of a beam needs no KV. What a window frees is not counted on.
    """
    return max(blocks * block_size - prompt_tokens, 0) // width + 1


class BeamBudget(Wait):
    """Shares the rows that a step has for beams among searches, in the order of the queue."""

    is_busy = False

    def __init__(self, limits: Limits, waiting: Queue) -> None:
        self._waiting = waiting
        self.num_vacant = limits.max_beams
        self.holders: dict[Sequence, None] = {}

    def request(self, sequence: Sequence) -> bool:
        self.is_busy |= bool(sequence.request.search)
        return bool(sequence.request.search)

    def poll(self, idle: bool) -> Outcomes:
        self.is_busy, granted = False, Outcomes()
        for sequence in self.line():
            if sequence.request.width > self.num_vacant:
                break
            self.holders[sequence] = None
            self.num_vacant -= sequence.request.width
            granted.append((sequence, Finish.RUNNING))
        return granted

    def release(self, sequence: Sequence) -> None:
        # Even one that held none may have kept narrower ones waiting behind it.
        self.is_busy |= bool(sequence.request.search)
        if sequence in self.holders:
            del self.holders[sequence]
            self.num_vacant += sequence.request.width

    def line(self) -> Iterator[Sequence]:
        queued = chain.from_iterable(self._waiting.by_owner())
        return (one for one in queued if one.needs and one.needs[0] is self)


class Phase(Enum):
    RUNNING = auto()
    # It has sat a step out, and joins no other until its masks are there.
    MASK_LATE = auto()
    # Only the postprocess pool can see stop strings, so it is choosing among the candidates.
    AWAITING_SURVIVORS = auto()
    # It has ended, or was aborted or preempted.
    OVER = auto()


class Search:
    """One attempt at a search, from its prompt's last row until it ends or is preempted."""

    # It gets them when its prefill is over.
    pages: BeamPages

    def __init__(self, sequence: Sequence, host_chooses: bool) -> None:
        request = sequence.request
        assert request.search is not None
        self.sequence, self.admission_id = sequence, sequence.admission_id
        self.params, self.host_chooses = request.search, host_chooses
        self.phase = Phase.RUNNING
        self._adjustments = adjustments_of(request)
        # The host must choose each level's beams before the next level has rows.
        self.only_tokens = {} if host_chooses else _only_tokens(request)
        self._levels_with_rows = _levels_with_rows(request, self.only_tokens)
        # How many levels have been planned, and how many committed. The last left so many beams.
        self.num_planned = self.length = 0
        self.num_beams = 1
        # The candidates that the pool is choosing among, and beams that the device is to be told.
        self.offered = np.zeros(0, CANDIDATE)
        self.chosen: Candidates | None = None
        self._cells_before_level = 0

    @property
    def num_tokens(self) -> int:
        return len(self.sequence.request.prompt) + self.length

    @property
    def position(self) -> int:
        """Of the token that the next level follows."""
        return len(self.sequence.request.prompt) + self.num_planned - 1

    @property
    def is_ready(self) -> bool:
        """Whether its beams can have rows in the next step."""
        if self.sequence.status is not Status.SEARCHING or self.phase is Phase.AWAITING_SURVIVORS:
            return False
        waits = self.phase is Phase.MASK_LATE and self.sequence.awaits_mask
        waits |= self.host_chooses and self.num_planned > self.length
        return not waits and self.num_planned < self._levels_with_rows

    def count_beams(self) -> int:
        """The most that its next level can start from. It is exact if all before are committed."""
        count = self.num_beams
        for level in range(self.length, self.num_planned):
            width = self.params.width_at(level)
            count = min(count * (self._fanout(level) or width), width)
        return count

    def count_levels(self) -> int:
        """How many could share its next step. One whose input is known need not wait."""
        later = range(self.num_planned + 1, self._levels_with_rows)[: _MOST_LEVELS_AT_ONCE - 1]
        return 1 + len(list(takewhile(lambda level: level - 1 in self.only_tokens, later)))

    def reserve(self, levels: int) -> bool:
        return self.pages.reserve(levels * self.count_beams())

    def plan_rows(self, first_row: int) -> BeamRows:
        chosen, self.chosen, self.phase = self.chosen, None, Phase.RUNNING
        if chosen is not None:
            self.pages.fork_states(chosen["parent"])
        self._cells_before_level, shared = self.pages.num_cells, len(self.sequence.tokens)
        return BeamRows(
            slot=self.sequence.slot,
            first_row=first_row,
            num_shared_tokens=shared,
            num_own_tokens=self.position + 1 - shared,
            cells=self.pages.take_cells(self.count_beams()),
            chosen=chosen,
        )

    def plan_levels(self, first_row: int) -> list[SearchPlan]:
        """The next one. If that is the last with rows, all the others too."""
        is_last = self.num_planned + 1 == self._levels_with_rows
        end = self.sequence.request.sampling.max_tokens if is_last else self.num_planned + 1
        return [self._plan_level(first_row) for _ in range(self.num_planned, end)]

    def take_back_level(self) -> None:
        """Its last rows have chosen nothing. It feeds them again once it has its masks."""
        self.phase, self.pages.num_cells = Phase.MASK_LATE, self._cells_before_level
        self.num_planned -= 1

    def _plan_level(self, first_row: int) -> SearchPlan:
        request, level = self.sequence.request, self.num_planned
        width, items = self.params.width_at(level), request.items
        plan = SearchPlan(
            slot=self.sequence.slot,
            level=level,
            first_row=first_row,
            num_beams=self.count_beams(),
            position=self.position,
            # Enough for a full width to go on, even if every beam offers every stop token.
            num_candidates=max(2, 1 + len(request.sampling.stop_token_ids)) * width,
            width=width,
            num_alternatives=self.params.alternatives,
            stop_tokens=request.sampling.stop_token_ids,
            adjustments=self._adjustments,
            fanout=self._fanout(level),
            items=items,
            among=items.tokens_of(level) if items and items.is_normalized else None,
        )
        self.num_planned += 1
        return plan

    def _fanout(self, level: int) -> int:
        return items.trie.fanouts[level] if (items := self.sequence.request.items) else 0


def _only_tokens(request: Generate) -> dict[int, int]:
    """By level, the token of each at which its catalogue has no other."""
    if not (items := request.items):
        return {}
    starts = np.array(items.trie.level_starts[: request.sampling.max_tokens + 1])
    levels = np.flatnonzero(np.diff(starts) == 1)
    tokens = items.with_ending(items.trie.level_tokens[starts[levels]])
    return dict(zip(levels.tolist(), tokens.tolist(), strict=True))


def _levels_with_rows(request: Generate, only_tokens: dict[int, int]) -> int:
    """The only token of a level has a normalized score of 0, which at the end takes no pass."""
    levels = request.sampling.max_tokens
    if request.items and request.items.is_normalized:
        last = range(levels - 1, 0, -1)[:_MOST_LEVELS_AT_ONCE]
        levels -= len(list(takewhile(only_tokens.__contains__, last)))
    return levels


class SearchTable:
    def __init__(self, limits: Limits, kv: KVManager, grammars: Grammars) -> None:
        self._limits, self._kv, self._grammars = limits, kv, grammars
        self.running: dict[int, Search] = {}
        self.num_running_beams = 0
        self._ended_slots: list[int] = []

    def opening_tokens(self, request: Generate) -> list[int]:
        """Those that all its beams start with, and that are prefilled with its prompt."""
        known = {} if self._host_chooses(request) else _only_tokens(request)
        fed = range(_levels_with_rows(request, known) - 1)[:_MOST_LEVELS_AT_ONCE]
        return [known[level] for level in takewhile(known.__contains__, fed)]

    def blocks_to_start(self, sequence: Sequence) -> int:
        """A preempted search starts from nothing, so it waits until it can get further."""
        limits = self._limits
        next_step = limits.blocks_for(sequence.request.width) * len(limits.windows)
        needed = limits.blocks_in_all_groups(len(sequence.tokens)) + sequence.blocks_reached
        return min(needed + next_step, self._kv.capacity)

    def of(self, sequence: Sequence) -> Search:
        """Its present attempt, which starts with the first call."""
        if sequence.id not in self.running:
            self.running[sequence.id] = Search(sequence, self._host_chooses(sequence.request))
            self.num_running_beams += sequence.request.width
        return self.running[sequence.id]

    def branch_out(self, sequence: Sequence) -> None:
        """Its prefill is over."""
        self.running[sequence.id].pages = self._kv.pages_for_beams(sequence)

    def ready(self) -> dict[Search, int]:
        """The searches that can join the next step, each with how many levels it has rows for."""
        beams = {one: one.count_beams() for one in self.running.values() if one.is_ready}
        spare_rows, levels = self._limits.max_beams - sum(beams.values()), {}
        for search, count in beams.items():
            levels[search] = min(search.count_levels(), 1 + spare_rows // count)
            spare_rows -= (levels[search] - 1) * count
        return levels

    def commit(self, search: Search, result: SearchResult) -> BeamStep:
        """Note the beams that go on, or ask the pool to choose them."""
        result = self._as_first_found(search, result)
        candidates, width = result.candidates, search.params.width_at(search.length)
        search.length += 1
        _mark_finishes(candidates, search)
        unfinished = np.flatnonzero(candidates["finish"] == Finish.RUNNING)
        if not len(unfinished):
            candidates = candidates[:width]
        elif search.params.pool_chooses:
            search.offered, search.phase = candidates, Phase.AWAITING_SURVIVORS
        else:
            survivors = unfinished[:width]
            candidates["survives"][survivors] = True
            self._go_on(search, candidates[survivors])
            # The pool needs the survivors, and the best `width`, since only those may finish.
            candidates = candidates[: max(survivors[-1] + 1, width)]
        return BeamStep(
            sequence_id=search.sequence.id,
            attempt=search.admission_id,
            length=search.length,
            candidates=candidates,
            alternatives=result.alternatives,
        )

    def keep(self, message: Survivors) -> None:
        """Go on with the beams that the pool chose, unless its answer is to an earlier attempt."""
        search = self.running.get(message.sequence_id)
        current = search and search.admission_id == message.attempt
        if search and current and search.phase is Phase.AWAITING_SURVIVORS:
            search.phase = Phase.RUNNING
            self._go_on(search, search.offered[message.ranks])

    def stop(self, sequence: Sequence) -> None:
        """End its attempt, if it has one. Another would start from the prompt."""
        if (search := self.running.pop(sequence.id, None)) is None:
            return
        search.phase = Phase.OVER
        self.num_running_beams -= sequence.request.width
        self._ended_slots.append(sequence.slot)
        if sequence.status is Status.SEARCHING:
            sequence.blocks_reached = search.pages.blocks.size
            search.pages.free()
        if sequence.grammar:
            sequence.grammar.restart()

    def take_ended(self) -> Indices:
        ended, self._ended_slots = np.array(self._ended_slots, np.int64), []
        return ended

    def _host_chooses(self, request: Generate) -> bool:
        """For stop strings, for the copies of linear attention's states, and for longrope."""
        has_stops = request.search is not None and request.search.pool_chooses
        return has_stops or self._kv.states is not None or self._may_grow_long(request)

    def _may_grow_long(self, request: Generate) -> bool:
        return self._limits.is_long(len(request.prompt) + request.sampling.max_tokens)

    def _as_first_found(self, search: Search, result: SearchResult) -> SearchResult:
        """With longrope, a search that outgrows the short context starts again, for other KV.

        Up to that length, it must make the choices that it made with the short factors.
        """
        sequence = search.sequence
        if not self._may_grow_long(sequence.request):
            return result
        earlier = sequence.short_results
        if search.length < len(earlier):
            return deepcopy(earlier[search.length])
        if not sequence.is_long:
            earlier.append(deepcopy(result))
        return result

    def _go_on(self, search: Search, survivors: Candidates) -> None:
        search.num_beams = len(survivors)
        if search.host_chooses:
            search.chosen = survivors
        if grammar := search.sequence.grammar:
            parents, tokens = survivors["parent"].tolist(), survivors["token"].tolist()
            self._grammars.advance([Move(grammar, parents, tokens)])


def _mark_finishes(candidates: Candidates, search: Search) -> None:
    sampling = search.sequence.request.sampling
    if search.length == sampling.max_tokens:
        candidates["finish"] = Finish.LENGTH
    candidates["finish"][candidates["node"] == LEAF] = Finish.WHOLE_ITEM
    if stop_tokens := sampling.stop_token_ids:
        stopping = np.isin(candidates["token"], stop_tokens, kind="sort")
        candidates["finish"][stopping] = Finish.STOP_TOKEN
