"""Made-up steps of a given shape, for compiling kernels and measuring memory at start."""

import numpy as np

from engine.step.limits import Limits
from engine.step.plan import Adjustments, BlockCopies, SearchPlan, StepPlan, TokenBias, no_indices


def rehearsal_plan(
    limits: Limits, decodes: int, prefill_tokens: int, samples: int, beams: int
) -> StepPlan:
    """All its rows use the spare slot, so it writes only to the scratch block."""
    whole, rest = divmod(prefill_tokens, limits.max_model_len)
    chunk_lengths = [limits.max_model_len] * whole + ([rest] if rest else [])
    positions = np.concatenate(
        [np.zeros(decodes + beams, np.int64), *map(np.arange, chunk_lengths)]
    )
    # The last two samples share a row, because spreading logits over forks takes memory too.
    last_sampled_row = min(max(samples - 2, 0), len(positions) - 1)
    scratch = np.zeros(min(beams, 1), np.int64)
    return StepPlan(
        slots=np.full(len(positions), limits.spare_slot),
        positions=positions,
        chunk_lengths=np.array(chunk_lengths, np.int64),
        chunk_token_ids=np.zeros(prefill_tokens, np.int64),
        block_copies=BlockCopies(sources=scratch, targets=scratch),
        sample_rows=np.minimum(np.arange(samples), last_sampled_row),
        sample_slots=np.full(samples, limits.spare_slot),
        searches=[_costliest_search(beams)] if beams else [],
    )


def _costliest_search(beams: int) -> SearchPlan:
    adjustments = Adjustments(
        bias=TokenBias(tokens=no_indices(), values=np.empty(0, np.float32)),
        repetition_penalty=1.0,
        presence_penalty=1.0,
        frequency_penalty=0.0,
        prompt_tokens=no_indices(),
        stop_tokens=no_indices(),
        min_length=0,
    )
    return SearchPlan(
        first_row=0,
        num_prompt_tokens=1,
        scores=np.zeros(beams, np.float32),
        num_candidates=2 * beams,
        num_alternatives=1,
        adjustments=adjustments,
        output_tokens=np.zeros((beams, 1), np.int64),
    )
