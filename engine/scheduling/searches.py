"""Beam searches: the slots that their beams decode in, and which beams go on after each step.

A search's prompt is prefilled like any sequence. From then on, each of its beams has a slot and a
decode row. Which beams fork depends on a step's result, so the engine commits a step that has
a search before it plans the next.
"""

from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from engine.config import SchedulingPolicy
from engine.constraints.states import Grammars, Move
from engine.messages import CANDIDATE, BeamStep, Candidates, Finish, Generate, Survivors
from engine.scheduling.kv.manager import KVManager
from engine.scheduling.planning.sampling import adjustments_of
from engine.scheduling.queue import Queue
from engine.scheduling.sequence import Sequence, Status
from engine.step.limits import Limits
from engine.step.plan import Adjustments, Indices, SearchPlan
from engine.step.result import SearchResult


def longest_search(prompt_tokens: int, width: int, blocks: int, block_size: int) -> int:
    """The most tokens that a search is sure to reach in a cache of its own.

    At worst its beams share only the prompt's full blocks. Their last token needs no KV. What a
    window frees is not counted on.
    """
    full_blocks, rest = divmod(prompt_tokens, block_size)
    return max((blocks - full_blocks) // width * block_size - rest, 0) + 1


class Phase(Enum):
    # Its next beams are chosen and forked.
    READY = auto()
    # It is part of a step whose result has not come back.
    IN_STEP = auto()
    # It has sat a step out, and joins no other until its masks are there.
    MASK_LATE = auto()
    # Only the postprocess pool can see stop strings, so it is choosing among the candidates.
    AWAITING_SURVIVORS = auto()


@dataclass(slots=True, eq=False, kw_only=True)
class Search:
    """One attempt at a search, from the end of its prefill until it ends or is preempted."""

    sequence: Sequence
    admission_id: int
    # As many as its width. The live beams are in the first of them.
    slots: Indices
    adjustments: Adjustments | None
    phase: Phase = Phase.READY
    # How many tokens each beam has generated.
    length: int = 0
    # The last token and the score of each live beam. At first the prompt is the only beam.
    beams: Candidates = field(default_factory=lambda: np.zeros(1, CANDIDATE))
    # All the tokens of each live beam, kept only if penalties need them.
    output_tokens: Indices = field(default_factory=lambda: np.empty((1, 0), np.int64))
    # The candidates that the pool is choosing among.
    offered: Candidates = field(default_factory=lambda: np.zeros(0, CANDIDATE))

    @property
    def live_slots(self) -> Indices:
        return self.slots[: len(self.beams)]

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.sequence.request.prompt)

    @property
    def num_tokens(self) -> int:
        return self.num_prompt_tokens + self.length

    @property
    def positions(self) -> Indices:
        """For each live beam, the position of its last token, which the next step feeds."""
        return np.full(len(self.beams), self.num_tokens - 1)

    def join_step(self, first_row: int) -> SearchPlan:
        self.phase = Phase.IN_STEP
        request = self.sequence.request
        assert request.search is not None
        return SearchPlan(
            first_row=first_row,
            num_prompt_tokens=self.num_prompt_tokens,
            scores=self.beams["score"],
            # Enough for a full width to go on, even if every beam offers every stop token.
            num_candidates=max(2, 1 + len(request.sampling.stop_token_ids)) * request.width,
            num_alternatives=request.search.alternatives,
            adjustments=self.adjustments,
            output_tokens=self.output_tokens,
        )


class SearchTable:
    def __init__(
        self, limits: Limits, kv: KVManager, grammars: Grammars, policy: SchedulingPolicy
    ) -> None:
        self._limits = limits
        self._kv = kv
        self._grammars = grammars
        self._vacant = list(range(limits.spare_slot + 1, limits.num_slots))
        # Searches wait for beam slots here, so that they hold up nobody in the scheduler's queue.
        self.queued = Queue(policy)
        self.running: dict[int, Search] = {}
        self.num_running_beams = 0
        # These four are by sequence id, and last through a preemption.
        self._slots: dict[int, Indices] = {}
        self._holders: dict[int, Sequence] = {}
        self._blocks_reached: dict[int, int] = {}
        self._short_results: dict[int, list[SearchResult]] = defaultdict(list)

    def can_ever_run(self, request: Generate) -> bool:
        width, limits = request.width, self._limits
        blocks = self._kv.capacity // len(limits.windows)
        longest = longest_search(len(request.prompt), width, blocks, limits.block_size)
        return width <= limits.max_beams and request.sampling.max_tokens <= longest

    def grant_slots(self) -> list[Sequence]:
        """Give beam slots to the queued searches. Returns those that got them.

        Owners take turns, so that a request with many prompts does not keep others waiting.
        """
        granted = []
        while sequence := next(self.queued.heads(), None):
            if (width := sequence.request.width) > len(self._vacant):
                break
            self._slots[sequence.id] = np.array(self._vacant[-width:])
            self._holders[sequence.id] = sequence
            del self._vacant[-width:]
            self.queued.remove(sequence)
            self.queued.send_to_back(sequence)
            granted.append(sequence)
        return granted

    def outranked(self) -> list[Sequence]:
        """The searches that must give up their beam slots for one of a better priority."""
        if (head := next(self.queued.heads(), None)) is None:
            return []
        worse = [one for one in self._holders.values() if one.priority > head.priority]
        worse.sort(key=lambda one: (one.priority, one.arrived_at))
        missing, victims = head.request.width - len(self._vacant), []
        while missing > 0 and worse:
            victims.append(worse.pop())
            missing -= victims[-1].request.width
        return victims if missing <= 0 else []

    def take_back_slots(self, sequence: Sequence) -> None:
        if (slots := self._slots.pop(sequence.id, None)) is not None:
            self._vacant += slots.tolist()
            del self._holders[sequence.id]

    def blocks_to_start(self, sequence: Sequence) -> int:
        """A preempted search starts from nothing, so it waits until it can get further."""
        prompt_blocks = self._limits.blocks_in_all_groups(len(sequence.tokens))
        reached = max(self._blocks_reached.get(sequence.id, 0), prompt_blocks)
        next_step = sequence.request.width * len(self._limits.windows)
        return min(reached + next_step, self._kv.capacity)

    def begin(self, sequence: Sequence, admission_id: int) -> Search:
        """Make a prefilled prompt the first beam of its search."""
        search = self.running[sequence.id] = Search(
            sequence=sequence,
            admission_id=admission_id,
            slots=self._slots[sequence.id],
            adjustments=adjustments_of(sequence.request),
        )
        sequence.status = Status.SEARCHING
        self.num_running_beams += len(search.slots)
        pair = np.array([sequence.slot, search.slots[0]])
        self._kv.fork(pair, np.zeros(2, np.int64), search.num_prompt_tokens)
        return search

    def ready(self) -> list[Search]:
        """The searches that can join the next step."""
        return [
            search
            for search in self.running.values()
            if search.phase is Phase.READY
            or (search.phase is Phase.MASK_LATE and not search.sequence.awaits_mask)
        ]

    def is_running(self, search: Search) -> bool:
        """False for an attempt that was aborted or preempted."""
        return self.running.get(search.sequence.id) is search

    def commit(self, search: Search, result: SearchResult) -> BeamStep:
        """Choose the beams that go on, or ask the pool to. The search ends if there are none."""
        result = self._as_first_found(search, result)
        request, candidates = search.sequence.request, result.candidates
        search.length += 1
        _mark_finishes(candidates, search)
        unfinished = np.flatnonzero(candidates["finish"] == Finish.RUNNING)
        if not len(unfinished):
            candidates = candidates[: request.width]
            self._release(search)
        elif request.search and request.search.pool_chooses:
            search.offered, search.phase = candidates, Phase.AWAITING_SURVIVORS
        else:
            survivors = unfinished[: request.width]
            candidates["survives"][survivors] = True
            self._fork(search, candidates[survivors])
            # The pool needs the survivors, and the best `width`, since only those may finish.
            candidates = candidates[: max(survivors[-1] + 1, request.width)]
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
            self._fork(search, search.offered[message.ranks])

    def preempt(self, search: Search) -> None:
        self._blocks_reached[search.sequence.id] = self._kv.count_distinct(search.live_slots)
        self._release(search)
        if grammar := search.sequence.grammar:
            grammar.restart()

    def remove(self, sequence: Sequence) -> None:
        """Free all that a search holds here, whatever its status."""
        if sequence.status is Status.WAITING_FOR_BEAM_SLOTS:
            self.queued.remove(sequence)
        if search := self.running.get(sequence.id):
            self._release(search)
        self.take_back_slots(sequence)
        self._blocks_reached.pop(sequence.id, None)
        self._short_results.pop(sequence.id, None)

    def _as_first_found(self, search: Search, result: SearchResult) -> SearchResult:
        """With longrope, a search that outgrows the short context starts again, for other KV.

        Up to that length, it must make the choices that it made with the short factors.
        """
        sequence = search.sequence
        if not self._limits.is_long(
            search.num_prompt_tokens + sequence.request.sampling.max_tokens
        ):
            return result
        earlier = self._short_results[sequence.id]
        if search.length < len(earlier):
            return deepcopy(earlier[search.length])
        if not sequence.is_long:
            earlier.append(deepcopy(result))
        return result

    def _fork(self, search: Search, survivors: Candidates) -> None:
        parents, tokens = survivors["parent"].astype(np.int64), survivors["token"]
        self._kv.fork(search.slots, parents, search.num_prompt_tokens)
        search.beams, search.phase = survivors, Phase.READY
        if grammar := search.sequence.grammar:
            self._grammars.advance([Move(grammar, parents.tolist(), tokens.tolist())])
        if search.sequence.request.sampling.penalised:
            search.output_tokens = np.column_stack([search.output_tokens[parents], tokens])

    def _release(self, search: Search) -> None:
        del self.running[search.sequence.id]
        self.num_running_beams -= len(search.slots)
        self._kv.free_forks(search.slots, search.num_prompt_tokens)


def _mark_finishes(candidates: Candidates, search: Search) -> None:
    sampling, grammar = search.sequence.request.sampling, search.sequence.grammar
    if search.length == sampling.max_tokens:
        candidates["finish"] = Finish.LENGTH
    if grammar and sampling.constraint and sampling.constraint.catalogue:
        pairs = candidates[["parent", "token"]].tolist()
        whole = [grammar.ends_with([token], parent) for parent, token in pairs]
        candidates["finish"][whole] = Finish.WHOLE_ITEM
    if stop_tokens := sampling.stop_token_ids:
        stopping = np.isin(candidates["token"], stop_tokens, kind="sort")
        candidates["finish"][stopping] = Finish.STOP_TOKEN
