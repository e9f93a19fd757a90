"""Collects the rows that the scheduler picks for a step, and writes the plan for them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.constraints.states import GrammarState
from engine.scheduling.kv.manager import KVManager
from engine.scheduling.planning.image_tiles import ImageTileBuilder
from engine.scheduling.planning.scoring import ScoredTokens, find_scored_tokens
from engine.scheduling.sampling import sampler_setups
from engine.scheduling.searches import Search
from engine.scheduling.sequence import Sequence
from engine.scheduling.slots import DROPPED, SlotTable
from engine.step.limits import Limits
from engine.step.plan import (
    NO_ADAPTER,
    BeamRows,
    DraftPlan,
    Indices,
    SearchPlan,
    StepPlan,
    no_indices,
)


class Proposal(NamedTuple):
    """The drafts for a step. The last two fields are as in a `DraftPlan`."""

    # By slot, as the tokens are.
    counts: dict[int, int]
    tokens: dict[int, Indices] | None
    steps: list[StepPlan]


class Draft(NamedTuple):
    """One sequence's draft tokens in a step."""

    slot: int
    admission_id: int
    # The sample of its last real token, which those of the draft tokens follow.
    first_sample: int
    # Where they are among the step's draft tokens.
    tokens: slice

    @property
    def samples(self) -> range:
        first = self.first_sample + 1
        return range(first, first + self.tokens.stop - self.tokens.start)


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
    # Of the constrained sequences, by index into the plan's `sample_rows`, but for drafts.
    grammars: dict[int, GrammarState]
    drafts: list[Draft]
    has_prompts: bool
    # One for each of the result's `vectors`.
    embedded: list[Sequence]

    @property
    def decides_the_next(self) -> bool:
        """Whether it must be committed before another step is scheduled."""
        # Only a head drafts without the tokens that the host has yet to see.
        needs_tokens = self.plan.drafts is not None and self.plan.drafts.tokens is not None
        return needs_tokens or any(search.host_chooses for search in self.searches)

    @property
    def needs_masks(self) -> bool:
        return bool(self.grammars) or any(search.sequence.grammar for search in self.searches)

    @property
    def all_grammars(self) -> list[GrammarState]:
        """Those of its sequences and of its searches."""
        of_searches = (search.sequence.grammar for search in self.searches)
        return [*self.grammars.values(), *filter(None, of_searches)]

    def drop_samples(self, samples: Indices) -> None:
        self.admission_ids[samples] = DROPPED
        if self.scored:
            self.scored.drop_samples(samples)


class StepBuilder:
    def __init__(
        self,
        running: SlotTable,
        limits: Limits,
        slots: Indices,
        positions: Indices,
        searches: dict[Search, int],
        proposal: Proposal | None,
    ) -> None:
        """Start from the decode rows: those of sequences, and so many levels of each search."""
        # These get a chunk even without a draft, since only a chunk's position can be corrected.
        self._ahead = slots[running.num_unverified[slots] > 0]
        counts = dict.fromkeys(self._ahead.tolist(), 0) | (proposal.counts if proposal else {})
        if counts:
            is_plain = ~np.isin(slots, list(counts))
            slots, positions = slots[is_plain], positions[is_plain]
        self._running, self._limits, self._proposal = running, limits, proposal
        self._slots, self._positions = [slots], [positions]
        self._num_decoding_sequences = len(slots)
        self._starting: list[Sequence] = []
        self._embedded: list[Sequence] = []
        # The row and the slot of each token that is sampled from a chunk.
        self._chunk_samples: list[tuple[int, int]] = []
        self._drafts: list[Draft] = []
        self._searches: list[Search] = []
        self._search_plans: list[SearchPlan] = []
        self._beam_rows: list[BeamRows] = []
        self._beam_tokens, self._beam_states = [no_indices()], [no_indices()]
        self.num_rows = len(slots)
        self.image_tiles = ImageTileBuilder()

        for search, levels in searches.items():
            for level in range(levels):
                self._add_beams(search, is_known=level > 0)
        # All the decode rows are the first part, and each chunk is another.
        self._slots, self._positions = (
            [np.concatenate(self._slots)],
            [np.concatenate(self._positions)],
        )
        # Beams have a budget of their own, so that a wide search starves no prompt.
        self._max_rows = limits.max_step_tokens + self.num_rows - len(slots)
        for slot, count in counts.items():
            self._add_draft(slot, count)
        self._first_prompt_row = self.num_rows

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
        self._chunk_samples.append((self.num_rows - 1, sequence.slot))

    def add_level(self, search: Search, first_row: int) -> None:
        """Choose a search's next tokens from these rows, and any later ones that need no rows."""
        plans = search.plan_levels(first_row)
        self._search_plans += plans
        self._searches += [search] * len(plans)

    def embed(self, sequence: Sequence) -> None:
        """Make a vector of the chunk just added."""
        self._embedded.append(sequence)

    def finish(self, kv: KVManager, ended_searches: Indices) -> ScheduledStep:
        slots, positions = np.concatenate(self._slots), np.concatenate(self._positions)
        running, num_decodes = self._running, len(self._slots[0])
        chunk_tokens = running.tokens[slots[num_decodes:], positions[num_decodes:]].astype(np.int64)
        sample_rows, sample_slots = self._samples()
        drafts, has_grammar = self._draft_plan(), running.constrained[sample_slots]
        end = self._first_prompt_row
        chunk_tokens[: end - num_decodes] = ~slots[num_decodes:end]
        if drafts:
            chunk_tokens[sample_rows[drafts.samples] - num_decodes] = ~drafts.borrowed_slots
            has_grammar[drafts.samples] = False
        constrained = np.flatnonzero(has_grammar)
        holders = zip(constrained.tolist(), sample_slots[constrained].tolist(), strict=True)
        scored = find_scored_tokens(running, slots, positions, num_decodes, sample_slots)
        table_changes, block_copies = kv.take_changes()
        of_beams = np.concatenate(self._beam_states)
        plan = StepPlan(
            slots=slots,
            positions=positions,
            chunk_lengths=np.array([len(chunk) for chunk in self._slots[1:]], np.int64),
            chunk_token_ids=chunk_tokens,
            beam_token_ids=np.concatenate(self._beam_tokens),
            table_changes=table_changes,
            block_copies=block_copies,
            page_moves=kv.moves.take_runs(),
            image_tiles=self.image_tiles.finish(),
            states=kv.states.plan(slots, positions, num_decodes, of_beams) if kv.states else None,
            rope_positions=self._rope_positions(slots, positions),
            adapter_slots=self._adapter_slots(slots) if self._limits.max_adapters else None,
            input_prefixes=[(one.owner, one.request.shared_prefix) for one in self._embedded],
            sample_rows=sample_rows,
            sample_slots=sample_slots,
            sampler_setups=sampler_setups(self._starting),
            scores=scored.plan if scored else None,
            beam_rows=self._beam_rows,
            searches=self._search_plans,
            ended_searches=ended_searches,
            drafts=drafts,
            ahead_rows=np.isin(slots, self._ahead) if len(self._ahead) else None,
            next_token_ids=self._next_token_ids(slots, positions),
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
            drafts=self._drafts,
            has_prompts=self.num_rows > self._first_prompt_row,
            embedded=self._embedded,
        )

    def _add_draft(self, slot: int, count: int) -> None:
        """A chunk of the slot's last token, and of so many draft tokens that follow it."""
        running, before = self._running, self._drafts[-1].tokens.stop if self._drafts else 0
        first_sample = self._num_decoding_sequences + len(self._chunk_samples)
        if count:
            tokens = slice(before, before + count)
            self._drafts.append(Draft(slot, int(running.admission_id[slot]), first_sample, tokens))
        self._chunk_samples += [(self.num_rows + row, slot) for row in range(1 + count)]
        end_of_decode = int(running.num_computed[slot])
        self.add_chunk(slot, end_of_decode - 1, end_of_decode + count)
        running.add_draft(slot, count)

    def _draft_plan(self) -> DraftPlan | None:
        if not (proposal := self._proposal):
            return None
        drafts, tokens = self._drafts, None
        if proposal.tokens is not None:
            tokens = np.concatenate([no_indices(), *(proposal.tokens[one.slot] for one in drafts)])
        samples = np.array([sample for one in drafts for sample in one.samples], np.int64)
        return DraftPlan(
            first_samples=np.array([one.first_sample for one in drafts], np.int64),
            counts=np.array([len(one.samples) for one in drafts], np.int64),
            samples=samples,
            borrowed_slots=self._limits.draft_slots.start + np.arange(len(samples)),
            tokens=tokens,
            steps=proposal.steps,
        )

    def _next_token_ids(self, slots: Indices, positions: Indices) -> Indices | None:
        if not self._limits.max_tokens_ahead:
            return None
        last = self._limits.max_model_len - 1
        return self._running.tokens[slots, np.minimum(positions + 1, last)].astype(np.int64)

    def _add_beams(self, search: Search, is_known: bool) -> None:
        """`is_known` is for the token of a level that has no other, and is chosen in this step."""
        self._beam_rows.append(rows := search.plan_rows(self.num_rows))
        first = self._limits.beam_tokens.start + self.num_rows - self._num_decoding_sequences
        tokens = ~np.arange(first, first + rows.num_beams)
        if is_known:
            tokens[:] = search.only_tokens[search.num_planned - 1]
        self._beam_tokens.append(tokens)
        self._beam_states.append(search.pages.states.astype(np.int64))
        self._slots.append(np.full(rows.num_beams, rows.slot))
        self._positions.append(np.full(rows.num_beams, search.position))
        self._running.num_beam_cells[rows.slot] = search.pages.num_cells
        self.add_level(search, self.num_rows)
        self.num_rows += rows.num_beams

    def _rope_positions(self, slots: Indices, positions: Indices) -> Indices | None:
        if not self._limits.has_rope_offsets:
            return None
        return self.image_tiles.correct(positions + self._running.rope_offset[slots])

    def _adapter_slots(self, slots: Indices) -> Indices | None:
        of_rows = self._running.adapter_slot[slots]
        return of_rows if (of_rows != NO_ADAPTER).any() else None

    def _samples(self) -> tuple[Indices, Indices]:
        """The row and the slot of each token to sample."""
        rows = np.arange(self._num_decoding_sequences)
        slots = self._slots[0][: self._num_decoding_sequences]
        if not self._chunk_samples:
            return rows, slots
        chunk_rows, chunk_slots = zip(*self._chunk_samples, strict=True)
        return np.append(rows, chunk_rows), np.append(slots, chunk_slots)
