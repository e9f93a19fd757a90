"""Shares by weight among teams. A team is all the requests of one API key.

Each team that has work is owed its part of the slots and of the KV cache, and may use more while
no other wants it. Those with less than their part take turns by the prompt tokens that they have
had, which shares the steps too when prompts are what fills them.
"""

from dataclasses import dataclass

from engine.messages import Team


@dataclass(slots=True, eq=False)
class TeamAccount:
    number: int = 0
    weight: float = 1.0
    # Its unfinished requests, and the slots that they hold.
    num_owners: int = 0
    num_slots: int = 0
    # When its next turn is due, on a clock that a turn moves on by its tokens over its weight.
    due_at: float = 0.0


class Teams:
    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._by_name: dict[str, TeamAccount] = {}
        self.active: dict[int, TeamAccount] = {}
        self._total_weight = self._clock = 0.0

    def account_of(self, team: Team | None) -> TeamAccount:
        name, weight = team or ("", 1.0)
        if (account := self._by_name.get(name)) is None:
            account = self._by_name[name] = TeamAccount(len(self._by_name))
        if account.weight != weight:
            account.weight = weight
            self._sum_weights()
        return account

    def count_owner(self, team: TeamAccount, change: int) -> None:
        team.num_owners += change
        if not team.num_owners:
            del self.active[team.number]
            self._sum_weights()
        elif team.number not in self.active:
            self.active[team.number] = team
            self._sum_weights()

    def charge(self, team: TeamAccount, tokens: int) -> None:
        """A team that has been away saves up no turns."""
        self._clock = max(self._clock, team.due_at)
        team.due_at = self._clock + tokens / team.weight

    def part_of(self, team: TeamAccount) -> float:
        return team.weight / self._total_weight

    def slot_share(self, team: TeamAccount) -> int:
        return max(int(self._num_slots * self.part_of(team)), 1)

    def rank(self, team: TeamAccount) -> tuple[bool, float]:
        """The lowest goes first."""
        has_its_share = team.num_slots >= self.slot_share(team)
        return has_its_share, team.num_slots / team.weight if has_its_share else team.due_at

    def most_over_share(self) -> TeamAccount | None:
        over = (one for one in self.active.values() if one.num_slots > self.slot_share(one))
        return max(over, key=self.rank, default=None)

    def _sum_weights(self) -> None:
        self._total_weight = sum(team.weight for team in self.active.values())
