"""Beam searches: the slots that their beams decode in, and the KV blocks that the beams share.

A search's prompt is prefilled as an ordinary sequence. From then on the search holds the blocks.
Which beams fork depends on a step's result, so a search sits out until its step is committed.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.constraints.guides import Guides
from engine.messages import BeamStep, Candidates, Finish, Generate, Survivors
from engine.scheduling.blocks import BlockPool
from engine.scheduling.plan import BeamPlan, Indices, Ranked, Selection, Sequence
from engine.scheduling.queue import Queue
from engine.scheduling.slots import Limits


def longest_search(prompt_tokens: int, width: int, blocks: int, block_size: int) -> int:
    """The most tokens that a search is sure to reach in a cache of its own.

    At worst its beams share only the prompt's full blocks. Their last token needs no KV.
    """
    full_blocks, rest = divmod(prompt_tokens, block_size)
    return max((blocks - full_blocks) // width * block_size - rest, 0) + 1


@dataclass(slots=True, eq=False)
class Search:
    """One attempt at a search, from the end of its prefill until it ends or is preempted."""

    sequence: Sequence
    ticket: int
    slots: Indices
    prompt_blocks: NDArray[np.int32]
    # For each live beam: its blocks past the prompt's full ones, and its output if penalised.
    tails: NDArray[np.int32]
    outputs: Indices = field(default_factory=lambda: np.empty((1, 0), np.int64))
    length: int = 0
    # The last step's candidates while the pool chooses among them, and then those chosen.
    offered: Candidates | None = None
    survivors: Candidates | None = None

    @property
    def position(self) -> int:
        """Of the token that the next step feeds."""
        return len(self.sequence.request.prompt) + self.length - 1


class SearchTable:
    def __init__(self, limits: Limits, pool: BlockPool, guides: Guides) -> None:
        self._guides = guides
        self._limits = limits
        self._pool = pool
        self._vacant = list(range(limits.spare_slot + 1, limits.slots))
        # A search waits for slots apart from the scheduler's queue, and holds up no sampling.
        self.queued = Queue()
        # Kept through a preemption, like the blocks that the search had reached.
        self._slots: dict[int, Indices] = {}
        self._blocks_reached: dict[int, int] = {}
        self.running: dict[int, Search] = {}
        self.running_beams = 0

    def can_ever_run(self, request: Generate) -> bool:
        width, limits = request.width, self._limits
        longest = longest_search(len(request.prompt), width, self._pool.capacity, limits.block_size)
        return width <= limits.max_beams and request.sampling.max_tokens <= longest

    def grant_slots(self) -> list[Sequence]:
        """Give slots to searches in their order, and return those that got them."""
        granted = []
        while sequence := self.queued.head:
            if (width := sequence.request.width) > len(self._vacant):
                break
            self._slots[sequence.id] = np.array(self._vacant[-width:])
            del self._vacant[-width:]
            self.queued.discard(sequence.id)
            granted.append(sequence)
        return granted

    def blocks_to_start(self, sequence: Sequence) -> int:
        """A preempted search starts from nothing, so it waits until it can get further."""
        prompt_blocks = self._limits.blocks_for(len(sequence.tokens))
        reached = self._blocks_reached.get(sequence.id, prompt_blocks)
        return min(reached + sequence.request.width, self._pool.capacity)

    def begin(
        self, sequence: Sequence, ticket: int, blocks: list[int], row: int, plan: BeamPlan
    ) -> None:
        """Take over a prompt whose last token is in this row of the step."""
        self._pool.share(blocks)
        full = len(sequence.tokens) // self._limits.block_size
        prompt_blocks, tail = np.split(np.array(blocks, np.int32), [full])
        search = Search(sequence, ticket, self._slots[sequence.id], prompt_blocks, tail[None])
        self.running[sequence.id] = search
        self.running_beams += len(search.slots)
        plan.fork_sources.append(np.array([sequence.slot]))
        plan.fork_targets.append(search.slots[:1])
        plan.selections.append(_selection(search, row, np.zeros(1, np.float32)))

    def blocks_needed(self) -> int:
        return sum(len(self._needing_blocks(search)) for search in self.running.values())

    def plan(self, first_row: int) -> BeamPlan:
        """A row for each beam that can go on. `blocks_needed` blocks must be available."""
        plan = BeamPlan()
        for search in self.running.values():
            if (beams := search.survivors) is None or search.sequence.awaits_mask:
                continue
            needy = self._needing_blocks(search)
            fresh = np.array(self._pool.allocate(len(needy)), np.int32)
            if search.position % self._limits.block_size == 0:
                search.tails = np.column_stack([search.tails, fresh])
            else:
                plan.copy_sources.append(search.tails[needy, -1])
                plan.copy_targets.append(fresh)
                search.tails[needy, -1] = fresh
            plan.fork_sources.append(search.slots[beams["parent"]])
            plan.fork_targets.append(search.slots[: len(beams)])
            plan.slots.append(search.slots[: len(beams)])
            plan.positions.append(np.full(len(beams), search.position))
            plan.tokens.append(beams["token"])
            plan.blocks.append(search.tails[:, -1].copy())
            plan.selections.append(_selection(search, first_row, beams["score"]))
            first_row += len(beams)
            search.survivors = None
        return plan

    def commit(self, ranked: Ranked) -> BeamStep | None:
        """Fork the best candidates that go on. Returns what the pool needs of them."""
        sequence, candidates = ranked.selection.sequence, ranked.candidates
        search, request = self.running.get(sequence.id), sequence.request
        if search is None or search.ticket != ranked.selection.ticket:
            return None
        search.length += 1
        if search.length == request.sampling.max_tokens:
            candidates["finish"] = Finish.LENGTH
        stopping = np.isin(candidates["token"], request.sampling.stop_token_ids, kind="sort")
        candidates["finish"][stopping] = Finish.STOP_TOKEN
        going_on = np.flatnonzero(candidates["finish"] == 0)[: request.width]
        if not len(going_on):
            candidates = candidates[: request.width]
            self.remove(sequence.id)
        elif request.search and request.search.pool_chooses:
            search.offered = candidates
        else:
            self._fork(search, candidates[going_on])
            candidates = candidates[: max(going_on[-1] + 1, request.width)]
        return BeamStep(sequence.id, search.ticket, search.length, candidates, ranked.alternatives)

    def keep(self, message: Survivors) -> None:
        search = self.running.get(message.sequence_id)
        if search and search.ticket == message.attempt and search.offered is not None:
            self._fork(search, search.offered[message.ranks])
            search.offered = None

    def preempt(self, search: Search) -> Sequence:
        self._blocks_reached[search.sequence.id] = self._release(search)
        if guide := search.sequence.guide:
            guide.restart()
        return search.sequence

    def remove(self, sequence_id: int) -> None:
        self.queued.discard(sequence_id)
        if search := self.running.get(sequence_id):
            self._release(search)
        if (slots := self._slots.pop(sequence_id, None)) is not None:
            self._vacant += slots.tolist()
        self._blocks_reached.pop(sequence_id, None)

    def _fork(self, search: Search, beams: Candidates) -> None:
        tails = search.tails[beams["parent"]]
        self._pool.narrow(search.tails, tails)
        search.tails, search.survivors = tails, beams
        if guide := search.sequence.guide:
            self._guides.advance(guide, beams["parent"].tolist(), beams["token"].tolist())
        if search.sequence.request.sampling.penalised:
            search.outputs = np.column_stack([search.outputs[beams["parent"]], beams["token"]])

    def _needing_blocks(self, search: Search) -> Indices:
        """Every beam at a block's start. Else all but one of each parent's, which keeps its own."""
        if search.survivors is None or search.sequence.awaits_mask:
            return np.empty(0, np.int64)
        parents = search.survivors["parent"]
        beams = np.arange(len(parents))
        if search.position % self._limits.block_size == 0:
            return beams
        heirs = np.empty(len(search.slots), np.int64)
        heirs[parents] = beams
        return beams[heirs[parents] != beams]

    def _release(self, search: Search) -> int:
        del self.running[search.sequence.id]
        self.running_beams -= len(search.slots)
        blocks = np.append(search.prompt_blocks, np.unique(search.tails))
        self._pool.release(blocks)
        return len(blocks)


def _selection(search: Search, first_row: int, scores: NDArray[np.float32]) -> Selection:
    sequence = search.sequence
    masks = sequence.guide.masks if sequence.guide else None
    return Selection(
        sequence, search.ticket, search.length, first_row, scores, search.outputs, masks
    )
