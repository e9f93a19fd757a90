"""Gathers the masks of a step whose forward pass is under way.

A sequence or search whose mask is late is taken out of the step. It has lost nothing but a row:
the next step that it joins feeds the same token again, which writes the same KV.
"""

import numpy as np

from engine.masks import Masks
from engine.scheduling.planning.builder import ScheduledStep
from engine.scheduling.searches import Phase, Search, SearchTable
from engine.scheduling.slots import DROPPED, SlotTable
from engine.step.plan import MaskPlan


def plan_masks(step: ScheduledStep, running: SlotTable, searches: SearchTable) -> MaskPlan:
    slots = step.plan.sample_slots
    samples = np.fromiter(step.grammars, np.int64)
    still_running = running.admission_id[slots[samples]] == step.admission_ids[samples]
    ready = np.array([grammar.ready for grammar in step.grammars.values()], bool)

    late = slots[samples[still_running & ~ready]]
    running.num_computed[late] -= 1
    running.can_decode[late] = False
    masked, skipped = samples[still_running & ready], samples[~(still_running & ready)]
    step.admission_ids[skipped] = DROPPED
    if step.scored:
        step.scored.drop_samples(skipped)
    return MaskPlan(
        slots=slots[masked],
        masks=[step.grammars[sample].masks[0] for sample in masked.tolist()],
        skipped_samples=skipped,
        beam_masks=[_beam_masks(search, searches) for search in step.searches],
    )


def _beam_masks(search: Search, searches: SearchTable) -> list[Masks]:
    grammar = search.sequence.grammar
    if grammar is None or not searches.is_running(search):
        return []
    if not grammar.ready:
        search.phase = Phase.MASK_LATE
        return []
    return grammar.masks
