"""Collects the rows that the scheduler picks for a step, and writes the plan for them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.constraints.states import GrammarState
from engine.scheduling.kv.manager import KVManager
from engine.scheduling.planning.image_tiles import ImageTileBuilder
from engine.scheduling.planning.sampling import sampler_setups
from engine.scheduling.planning.scoring import ScoredTokens, find_scored_tokens
from engine.scheduling.searches import Search
from engine.scheduling.sequence import Sequence
from engine.scheduling.slots import SlotTable
from engine.step.plan import Indices, SearchPlan, StepPlan, no_indices


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduledStep:
    """A plan for the device, and what the scheduler keeps on the host to commit its result."""

    plan: StepPlan
    # Who held each of the plan's `sample_slots`, so that a token for one who has left is dropped.
    admission_ids: Indices
    # The sequences that sample for the first time since they were admitted.
    starting: list[Sequence]
    # One for each of the plan's `searches`.
    searches: list[Search]
    scored: ScoredTokens | None
    # Of the constrained sequences, by index into the plan's `sample_rows`.
    grammars: dict[int, GrammarState]

    @property
    def needs_masks(self) -> bool:
        return bool(self.grammars) or any(search.sequence.grammar for search in self.searches)

    @property
    def all_grammars(self) -> list[GrammarState]:
        """Those of its sequences and of its searches."""
        of_searches = (search.sequence.grammar for search in self.searches)
        return [*self.grammars.values(), *filter(None, of_searches)]


class StepBuilder:
    def __init__(
        self, slots: Indices, positions: Indices, searches: list[Search], max_step_tokens: int
    ) -> None:
        """Start from the decode rows: those of sequences, and then the beams of `searches`."""
        self._slots, self._positions = [slots], [positions]
        self._beam_tokens = np.concatenate([no_indices(), *(s.beams["token"] for s in searches)])
        self._num_decoding_sequences = len(slots) - len(self._beam_tokens)
        # Beams have a budget of their own, so that a wide search starves no prompt.
        self._max_rows = max_step_tokens + len(self._beam_tokens)
        self._starting: list[Sequence] = []
        self._starting_rows: list[int] = []
        self._searches: list[Search] = []
        self._search_plans: list[SearchPlan] = []
        self.num_rows = len(slots)
        self.image_tiles = ImageTileBuilder()
        # The searches whose prompts end in this step.
        self.new_searches: list[Search] = []

        first_row = self._num_decoding_sequences
        for search in searches:
            self._add_search(search, first_row)
            first_row += len(search.beams)

    @property
    def rows_left(self) -> int:
        return self._max_rows - self.num_rows

    def add_chunk(self, slot: int, start: int, end: int) -> None:
        self._slots.append(np.full(end - start, slot))
        self._positions.append(np.arange(start, end))
        self.num_rows += end - start

    def start_sampling(self, sequence: Sequence) -> None:
        """Sample a sequence's next token from the last row of the chunk just added."""
        self._starting.append(sequence)
        self._starting_rows.append(self.num_rows - 1)

    def start_search(self, search: Search) -> None:
        """Take a search's first candidates from the last row of the chunk just added."""
        self.new_searches.append(search)
        self._add_search(search, self.num_rows - 1)

    def finish(self, running: SlotTable, kv: KVManager) -> ScheduledStep:
        slots, positions = np.concatenate(self._slots), np.concatenate(self._positions)
        num_decodes = len(self._slots[0])
        chunk_tokens = running.tokens[slots[num_decodes:], positions[num_decodes:]]
        sample_rows, sample_slots = self._samples()
        constrained = np.flatnonzero(running.constrained[sample_slots])
        holders = zip(constrained.tolist(), sample_slots[constrained].tolist(), strict=True)
        scored = find_scored_tokens(running, slots, positions, num_decodes, sample_slots)
        table_changes, block_copies = kv.take_changes()
        plan = StepPlan(
            slots=slots,
            positions=positions,
            chunk_lengths=np.array([len(chunk) for chunk in self._slots[1:]], np.int64),
            chunk_token_ids=chunk_tokens.astype(np.int64),
            beam_token_ids=self._beam_tokens,
            table_changes=table_changes,
            block_copies=block_copies,
            image_tiles=self.image_tiles.finish(),
            states=kv.states.plan(slots, positions, num_decodes) if kv.states else None,
            long_rows=self._long_rows(running, slots) if running.short_context else None,
            sample_rows=sample_rows,
            sample_slots=sample_slots,
            sampler_setups=sampler_setups(self._starting),
            scores=scored.plan if scored else None,
            searches=self._search_plans,
        )
        return ScheduledStep(
            plan=plan,
            admission_ids=running.admission_id[sample_slots],
            starting=self._starting,
            searches=self._searches,
            scored=scored,
            grammars={
                sample: grammar
                for sample, slot in holders
                if (grammar := running.sequences[slot].grammar)
            },
        )

    def _add_search(self, search: Search, first_row: int) -> None:
        self._searches.append(search)
        self._search_plans.append(search.join_step(first_row))

    def _long_rows(self, running: SlotTable, slots: Indices) -> NDArray[np.bool]:
        long_slots = [one.slots for one in self._searches if one.sequence.is_long]
        return np.isin(slots, np.concatenate([np.flatnonzero(running.is_long), *long_slots]))

    def _samples(self) -> tuple[Indices, Indices]:
        """The row and the slot of each token to sample."""
        rows = np.arange(self._num_decoding_sequences)
        slots = self._slots[0][: self._num_decoding_sequences]
        if not self._starting:
            return rows, slots
        starting_slots = [sequence.slot for sequence in self._starting]
        return np.append(rows, self._starting_rows), np.append(slots, starting_slots)
