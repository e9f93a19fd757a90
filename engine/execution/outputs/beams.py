"""The beams of each search, as the device keeps them from one step to the next."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import upload, upload_together
from engine.messages import LEAF, Candidates
from engine.step.limits import Limits
from engine.step.plan import SearchPlan, StepPlan


class Beams(NamedTuple):
    """The live ones come first. The others repeat the best of those, with a score of -inf."""

    # For each beam: its parent among those of the level before, its last token, and its node in
    # the catalogue's trie.
    parents: Tensor
    tokens: Tensor
    nodes: Tensor
    # For each beam: the one among the search's last rows that it comes from.
    origins: Tensor
    scores: Tensor
    # [groups of layers, those rows, own tokens]: the cells that hold each row's KV.
    cells: Tensor
    # [parents, tokens]: what each parent has written. It has no columns unless penalties need them.
    earlier_tokens: Tensor


class Found(NamedTuple):
    """The best candidates of some searches, best first. A candidate is a beam and a next token."""

    # [3, searches, candidates]: the parent, the token and the node of each.
    numbers: Tensor
    # [2, searches, candidates]: the score of each, and the log-probability of its token.
    scores: Tensor


class BeamTable:
    def __init__(self, limits: Limits, inputs: Tensor) -> None:
        """A step's beam rows take their tokens from `inputs`."""
        self._inputs, self._device = inputs, inputs.device
        self._in_order = torch.arange(limits.max_beams, device=inputs.device)
        zero = inputs.new_zeros(1)
        no_cells = zero.new_zeros(len(limits.windows), 1, 0, dtype=torch.int32)
        self._prompt = Beams(zero, zero, zero, zero, zero.float(), no_cells, zero.new_zeros(1, 0))
        self._by_slot: dict[int, Beams] = {}

    def of(self, slot: int) -> Beams:
        """At first, the prompt is a search's only beam."""
        return self._by_slot.get(slot, self._prompt)

    def fork(self, plan: StepPlan) -> list[Tensor]:
        """Give each beam its parent's cells and a new one. Returns those of each `BeamRows`.

        Doing so twice for one level changes nothing.
        """
        starting = [search.slot for search in plan.searches if not search.level]
        for slot in plan.ended_searches.tolist() + starting:
            self._by_slot.pop(slot, None)
        if not plan.beam_rows:
            return []
        fresh = upload(np.hstack([rows.cells for rows in plan.beam_rows]), self._device)
        counts, tokens, lists = [rows.num_beams for rows in plan.beam_rows], [], []
        for rows, own in zip(plan.beam_rows, fresh.split(counts, dim=1), strict=True):
            beams = self.of(rows.slot)
            if rows.chosen is not None:
                beams = self._as_chosen(beams, rows.chosen)
            inherited = beams.cells[:, beams.origins[: rows.num_beams], : rows.num_own_tokens - 1]
            cells = torch.cat([inherited, own[:, :, None]], dim=2)
            self._by_slot[rows.slot] = beams._replace(cells=cells, origins=self._in_order)
            tokens.append(beams.tokens[: rows.num_beams])
            lists.append(cells.flatten(1))
        torch.cat(tokens, out=self._inputs[: sum(counts)])
        return lists

    def output_tokens(self, search: SearchPlan) -> Tensor:
        """[beams, tokens]. It has no columns unless penalties need them."""
        beams, live = self.of(search.slot), slice(search.num_beams)
        if not (search.level and search.adjustments and search.adjustments.are_penalties):
            return self._prompt.earlier_tokens
        return torch.hstack([beams.earlier_tokens[beams.parents[live]], beams.tokens[live, None]])

    def keep_survivors(
        self, searches: list[SearchPlan], outputs: list[Tensor], found: Found
    ) -> None:
        """The first candidates that do not end become the beams, as in `SearchTable.commit`.

        The searches have one shape, and `outputs` has the `output_tokens` of each.
        """
        first, (_, tokens, nodes), scores = searches[0], found.numbers, found.scores[0]
        goes_on = (scores > -torch.inf) & (nodes != LEAF)
        if first.stop_tokens and not first.fanout:
            stops = upload(np.array(first.stop_tokens), self._device)
            goes_on &= (tokens[:, :, None] != stops).all(2)
        places = torch.arange(first.width, device=self._device)
        is_live = places < goes_on.sum(1, keepdim=True)
        ranks = goes_on.byte().argsort(dim=1, descending=True, stable=True)
        ranks = ranks.gather(1, places * is_live)
        numbers = found.numbers.gather(2, ranks.expand(3, -1, -1))
        scores = scores.gather(1, ranks).where(is_live, -torch.inf)
        before = [self.of(search.slot) for search in searches]
        origins = torch.stack([one.origins[: first.num_beams] for one in before])
        rows = zip(*numbers, origins.gather(1, numbers[0]), scores, strict=True)
        for search, own, beams, output in zip(searches, rows, before, outputs, strict=True):
            self._by_slot[search.slot] = Beams._make((*own, beams.cells, output))

    def _as_chosen(self, beams: Beams, chosen: Candidates) -> Beams:
        columns = (chosen[name] for name in ("parent", "token", "node"))
        parents, tokens, nodes = upload_together(self._device, *columns)
        scores = upload(chosen["score"].copy(), self._device)
        return Beams(parents, tokens, nodes, parents, scores, beams.cells, beams.earlier_tokens)
