"""Fair shares: whose turn it is for a slot, and who must give one up.

Teams share an engine first, as `teams.py` says. Within a team, an owner is one client request.
Its share is an equal part of the team's slots, and of its KV cache. It may use more while nobody
else wants it. With 128 slots, a request for 200 samples runs 128 at a time. When a second request
comes, the first gives up as many slots as that needs, down to 64.

Under the `priority` policy, a sequence may displace any that has a worse priority, whatever their
shares. Under `fcfs` there are no shares.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from engine.scheduling.lifecycle import Lifecycle
from engine.scheduling.sequence import Sequence
from engine.scheduling.slots import VACANT
from engine.scheduling.teams import TeamAccount
from engine.step.plan import Indices

# Shares are never smaller than one part in this many. Ordinary requests for a few samples thus run
# whole and in order of arrival, which lets their samples share a prefill.
MOST_PARTS = 16

_SlotMask = NDArray[np.bool]
# Of those who could be preempted, the greatest by this goes first: the youngest of the worst.
_preemption_order = attrgetter("priority", "admission_id")


class Shares:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._waiting, self._running = lifecycle.waiting, lifecycle.running
        self._beam_budget, self._teams = lifecycle.beam_budget, lifecycle.teams
        self._kv_tokens = lifecycle.capacity.num_whole_blocks * lifecycle.limits.block_size

    def line(self) -> Iterator[Sequence]:
        """Each owner's next sequence. Those whose owner has its share of the slots come last."""
        slots_of, heads = self._running.count_with_owner_of, self._waiting.heads()
        if self._waiting.policy == "fcfs":
            yield from islice(heads, 1)
            return
        for (_, team), equals in groupby(heads, attrgetter("priority", "team")):
            share, served = self._slot_share(team), []
            for head in equals:
                if slots_of(head) < share:
                    yield head
                else:
                    served.append(head)
            yield from sorted(served, key=slots_of)

    def slots_due(self, head: Sequence) -> int:
        """How many more slots the owner of this waiting sequence can claim from its equals."""
        unused_share = self._slot_share(head.team) - self._running.count_with_owner_of(head)
        return max(min(self._waiting.count_ready(head.owner), unused_share), 0)

    def outranked_by(self, head: Sequence) -> Sequence | None:
        """The youngest with the worst priority, if that is worse than this sequence's."""
        return self._least(self._worse_than(head))

    def over_slot_share(self, head: Sequence) -> Sequence | None:
        """The youngest sequence of whoever is furthest over their share: a team, or an owner."""
        running, teams, team = self._running, self._teams, head.team
        # The vacant slots may all go to its team.
        is_owed = team.num_slots + running.num_vacant < teams.slot_share(team)
        if is_owed and (greediest := teams.most_over_share()):
            return self._least(self._of_team(greediest))
        counts = running.slots_by_owner
        if len(teams.active) > 1:
            counts = Counter(running.owner[self._of_team(team)].tolist())
        owner, count = max(counts.items(), key=lambda one: one[1], default=(0, 0))
        if count <= self._slot_share(team):
            return None
        return self._least(self._no_better_than(head) & (running.owner == owner))

    def holder_of_blocks_for(self, head: Sequence) -> Sequence | None:
        """Who must give up its KV blocks if this sequence finds too few."""
        if victim := self.outranked_by(head):
            return victim
        if (team := self._team_over_kv_share()) and self._kv_load(head.team, len(head.tokens)) <= 1:
            return self._least(self._of_team(team))
        if self._running.count_with_owner_of(head):
            return None
        return self._least(self._no_better_than(head) & self._over_kv_share(head.team))

    def holder_of_beams(self) -> Sequence | None:
        """Who must give up its beams for the first search that waits for some."""
        budget = self._beam_budget
        if self._waiting.policy != "priority" or not budget.holders:
            return None
        if (head := next(budget.line(), None)) is None:
            return None
        worse = [one for one in budget.holders if one.priority > head.priority]
        missing = head.request.width - budget.num_vacant
        would_help = 0 < missing <= sum(one.request.width for one in worse)
        return max(worse, key=_preemption_order) if would_help else None

    def first_to_preempt(self) -> Sequence:
        """When the running sequences need more KV blocks than there are."""
        if team := self._team_over_kv_share():
            youngest = self._least(self._of_team(team))
        else:
            youngest = self._least(self._occupied)
        assert youngest is not None
        over = self._no_better_than(youngest) & self._over_kv_share(youngest.team)
        return self._least(over) or youngest

    def _parts(self, team: TeamAccount) -> int:
        return min(team.num_owners, 1 if self._waiting.policy == "fcfs" else MOST_PARTS)

    def _slot_share(self, team: TeamAccount) -> int:
        return max(max(self._teams.slot_share(team), team.num_slots) // self._parts(team), 1)

    @property
    def _occupied(self) -> _SlotMask:
        return self._running.admission_id != VACANT

    def _worse_than(self, sequence: Sequence) -> _SlotMask:
        return self._occupied & (self._running.priority > sequence.priority)

    def _no_better_than(self, sequence: Sequence) -> _SlotMask:
        return self._occupied & (self._running.priority >= sequence.priority)

    def _of_team(self, team: TeamAccount) -> _SlotMask:
        return self._occupied & (self._running.team == team.number)

    @property
    def _own_tokens(self) -> Indices:
        running = self._running
        return running.num_tokens - running.num_shared_tokens + running.num_beam_cells

    def _kv_load(self, team: TeamAccount, more_tokens: int = 0) -> float:
        """1 is its share of the KV cache."""
        held = self._own_tokens[self._of_team(team)].sum() + more_tokens
        return held / (self._kv_tokens * self._teams.part_of(team))

    def _team_over_kv_share(self) -> TeamAccount | None:
        """One with a single sequence is never over, however long that is."""
        if len(active := self._teams.active) < 2 or not self._kv_tokens:
            return None
        with_several = (one for one in active.values() if one.num_slots > 1)
        team = max(with_several, key=self._kv_load, default=None)
        return team if team and self._kv_load(team) > 1 else None

    def _over_kv_share(self, team: TeamAccount) -> _SlotMask:
        """Among a team's owners. One with a single sequence is never over either."""
        running = self._running
        over = np.zeros(len(running.owner), bool)
        if len(running.slots_by_owner) < len(running.sequences):
            slots = np.flatnonzero(self._of_team(team))
            _, owners = np.unique(running.owner[slots], return_inverse=True)
            held = np.bincount(owners, self._own_tokens[slots])
            share = max(self._kv_tokens * self._teams.part_of(team), held.sum()) / self._parts(team)
            over[slots] = ((held > share) & (np.bincount(owners) > 1))[owners]
        return over

    def _least(self, among: _SlotMask) -> Sequence | None:
        """The first of these in the order of preemption."""
        running, slots = self._running, np.flatnonzero(among)
        order = np.lexsort((running.admission_id[slots], running.priority[slots]))
        return running.sequences[int(slots[order[-1]])] if len(slots) else None
