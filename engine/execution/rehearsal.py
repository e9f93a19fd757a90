"""Made-up steps for a start: to compile kernels, to measure memory, and to try graphs."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from engine.layers.shape import ModelShape
from engine.messages import CANDIDATE
from engine.step.limits import Limits
from engine.step.plan import (
    Adjustments,
    BeamRows,
    BlockCopies,
    BlockTableChanges,
    DraftPlan,
    Indices,
    SamplerSetup,
    SearchPlan,
    StatePlan,
    StepPlan,
    TokenBias,
    no_indices,
)

# In a random step, one context is long enough for attention to split. The others are short, or
# they would drown a row's own token.
_LONG_CONTEXT, _SHORT_CONTEXT, _SHORTEST_CHUNK = 600, 24, 100
# All that comes before a sequence's rows in such a step is this block, over and over.
_CONTEXT_BLOCK = 1
_PENALTY = Adjustments(
    bias=TokenBias(tokens=no_indices(), values=np.empty(0, np.float32)),
    repetition_penalty=1.0,
    presence_penalty=1.0,
    frequency_penalty=0.0,
    prompt_tokens=no_indices(),
    stop_tokens=no_indices(),
    min_length=0,
)


def rehearsal_plan(
    limits: Limits, decodes: int, prefill_tokens: int, samples: int, beams: int
) -> StepPlan:
    """All its rows use the spare slot, so it writes only to the scratch block."""
    whole, rest = divmod(prefill_tokens, limits.max_model_len)
    chunk_lengths = [limits.max_model_len] * whole + ([rest] if rest else [])
    positions = np.concatenate(
        [np.repeat([0, 1], [decodes, beams]), *map(np.arange, chunk_lengths)]
    )
    # The last two samples share a row, because spreading logits over forks takes memory too.
    last_sampled_row = min(max(samples - 2, 0), len(positions) - 1)
    scratch = np.zeros(min(beams, 1), np.int64)
    cells = np.zeros((len(limits.windows), beams), np.int32)
    return StepPlan(
        slots=np.full(len(positions), limits.spare_slot),
        positions=positions,
        chunk_lengths=np.array(chunk_lengths, np.int64),
        chunk_token_ids=np.zeros(prefill_tokens, np.int64),
        block_copies=BlockCopies(sources=scratch, targets=scratch),
        sample_rows=np.minimum(np.arange(samples), last_sampled_row),
        sample_slots=np.full(samples, limits.spare_slot),
        beam_rows=[_first_beams(limits.spare_slot, decodes, cells)] if beams else [],
        searches=[_costliest_search(limits.spare_slot, decodes, beams)] if beams else [],
        ended_searches=np.array([limits.spare_slot]),
        next_token_ids=np.zeros_like(positions),
    )


def draft_rehearsal_plan(limits: Limits, count: int) -> StepPlan:
    """So many drafts of one token, for a draft head to make in the spare slot."""
    rows = np.arange(2 * count)
    slots = np.full_like(rows, limits.spare_slot)
    drafts = DraftPlan(
        first_samples=rows[::2],
        counts=np.ones(count, np.int64),
        samples=rows[1::2],
        borrowed_slots=slots[:count],
        tokens=None,
        steps=[],
    )
    return StepPlan(
        slots=slots,
        positions=np.ones_like(rows),
        chunk_lengths=np.full(count, 2),
        chunk_token_ids=np.zeros_like(rows),
        sample_rows=rows,
        sample_slots=slots,
        drafts=drafts,
    )


def _first_beams(slot: int, first_row: int, cells: NDArray[np.int32]) -> BeamRows:
    """After a prompt of one token."""
    return BeamRows(
        slot=slot,
        first_row=first_row,
        num_shared_tokens=1,
        num_own_tokens=1,
        cells=cells,
        chosen=np.zeros(cells.shape[1], CANDIDATE),
    )


def _costliest_search(slot: int, first_row: int, beams: int) -> SearchPlan:
    return SearchPlan(
        slot=slot,
        level=1,
        first_row=first_row,
        num_beams=beams,
        position=1,
        num_candidates=2 * beams,
        width=beams,
        num_alternatives=1,
        stop_tokens=(0,),
        adjustments=_PENALTY,
    )


class RandomSteps:
    """Steps of random tokens at random positions, in which each sequence has pages of its own.

    Each step is the first rows of the largest, so a row has the same result in all of them.
    """

    def __init__(
        self, limits: Limits, shape: ModelShape, num_blocks: int, decodes: int, max_rows: int
    ) -> None:
        """The first sequences decode, and the others each have a chunk."""
        self._limits, self._shape, self._decodes = limits, shape, decodes
        rng, sequences = np.random.default_rng(0), np.arange(limits.max_sequences)
        starts = np.where(
            sequences == 1, _LONG_CONTEXT, rng.integers(1, _SHORT_CONTEXT, len(sequences))
        )
        starts = starts.clip(max=limits.max_model_len // 2)
        chunk = max(max_rows // max(len(sequences) - decodes, 1) + 1, _SHORTEST_CHUNK)
        lengths = np.where(sequences < decodes, 1, np.minimum(chunk, limits.max_model_len - starts))
        self._slots = slots = sequences.repeat(lengths)[:max_rows]
        offsets = np.arange(len(slots)) - (lengths.cumsum() - lengths)[slots]
        self._positions = starts[slots] + offsets
        self._tokens = rng.integers(shape.vocab_size, size=len(slots))
        # For each row, the block that it writes to in each group of layers.
        opened = np.cumsum((offsets == 0) | (self._positions % limits.block_size == 0))
        groups = len(limits.windows)
        self._blocks = _CONTEXT_BLOCK + groups * opened[:, None] - np.arange(groups)[::-1]
        self.max_rows = int(np.count_nonzero(self._blocks[:, -1] <= num_blocks))

    def count_pages(self, rows: int) -> tuple[int, int]:
        """The blocks and the states that a step of this size uses, counted from page 1."""
        return int(self._blocks[rows - 1, -1]), int(self._slots[rows - 1]) + 1

    def last_tokens(self) -> tuple[Indices, Indices]:
        """The slots that decode, and the token that each must have on the device."""
        return self._slots[: self._decodes], self._tokens[: self._decodes]

    def plan(self, rows: int) -> StepPlan:
        slots, positions, tokens = self._slots[:rows], self._positions[:rows], self._tokens[:rows]
        limits, decodes = self._limits, min(self._decodes, rows)
        columns, groups = positions // limits.block_size, len(limits.windows)
        table = np.full((slots[-1] + 1, groups, columns.max() + 1), _CONTEXT_BLOCK)
        table[slots, :, columns] = self._blocks[:rows]
        slot, group, column = np.indices(table.shape).reshape(3, -1)
        cells = (slot * groups + group) * limits.group_columns + column
        states = StatePlan(copies=BlockCopies(), states=slots + 1, checkpoints=np.zeros_like(slots))
        return StepPlan(
            slots=slots,
            positions=positions,
            chunk_lengths=np.bincount(slots)[decodes:],
            chunk_token_ids=tokens[decodes:],
            table_changes=BlockTableChanges(cells=cells, blocks=table.ravel()),
            states=states if self._shape.has_states else None,
            sample_rows=no_indices(),
            sample_slots=no_indices(),
        )

    def beam_plan(self, rows: int) -> StepPlan:
        """So many of the decode rows as beams of slot 0, each with a cell in its own block."""
        plan, tokens = self.plan(rows), self._tokens[:rows]
        cells = (self._blocks[:rows].T * self._limits.block_size + 1).astype(np.int32)
        return replace(
            plan,
            slots=np.zeros_like(tokens),
            positions=np.ones_like(tokens),
            beam_token_ids=tokens,
            beam_rows=[_first_beams(0, 0, cells)],
            ended_searches=np.zeros(1, np.int64),
        )

    def sampling_plan(self, samples: int, top_k: int, top_p: float) -> StepPlan:
        """If there are more samples than rows, some rows have several."""
        plan = self.plan(count := min(samples, self.max_rows))
        bias = TokenBias(tokens=self._tokens[:1], values=np.full(1, 100, np.float32))
        setups = [
            SamplerSetup(
                slot=slot,
                temperature=0 if slot % 3 == 1 else 1,
                top_k=top_k,
                top_p=top_p,
                min_p=0,
                seed=slot,
                sample_index=0,
                adjustments=replace(_PENALTY, bias=bias) if slot % 3 == 2 else None,
                masked=False,
                output_tokens=no_indices(),
            )
            for slot in np.unique(plan.slots).tolist()
        ]
        rows = np.sort(np.arange(samples) % count)
        return replace(plan, sample_rows=rows, sample_slots=plan.slots[rows], sampler_setups=setups)
