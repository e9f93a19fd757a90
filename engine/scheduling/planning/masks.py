"""Gathers the masks of a step whose forward pass is under way.

A sequence or search whose mask is late is taken out of the step. It has lost nothing but a row:
the next step that it joins feeds the same token again, which writes the same KV.

The row of a guess needs the mask that follows that guess. One that has none counts as wrong.
"""

from collections.abc import Callable

import numpy as np

from engine.constraints.states import Grammars
from engine.masks import Masks
from engine.scheduling.planning.builder import ScheduledStep
from engine.scheduling.searches import Phase, Search, SearchTable
from engine.scheduling.slots import SlotTable
from engine.step.plan import MaskPlan


def plan_masks(
    step: ScheduledStep,
    running: SlotTable,
    searches: SearchTable,
    grammars: Grammars,
    forward_is_over: Callable[[], bool],
) -> MaskPlan:
    slots = step.plan.sample_slots
    samples = np.fromiter(step.grammars, np.int64)
    still_running = running.admission_id[slots[samples]] == step.admission_ids[samples]
    ready = np.array([grammar.ready for grammar in step.grammars.values()], bool)

    late = slots[samples[still_running & ~ready]]
    running.num_computed[late] -= 1
    running.can_decode[late] = False
    on_time, skipped = samples[still_running & ready], samples[~(still_running & ready)]
    masks = {sample: step.grammars[sample].masks[0] for sample in on_time.tolist()}
    if guesses := step.plan.guesses:
        masks |= _guess_masks(step, set(masks), grammars, forward_is_over)
        constrained = [one for one in step.guessed if one.first_sample in step.grammars]
        needy = (one.first_sample + 1 + at for one in constrained for at in range(len(one.tokens)))
        skipped = np.append(skipped, np.fromiter(set(needy) - masks.keys(), np.int64))
        slots = slots.copy()
        slots[guesses.samples] = guesses.borrowed_slots
    step.drop_samples(skipped)
    return MaskPlan(
        slots=slots[np.fromiter(masks, np.int64)],
        masks=list(masks.values()),
        skipped_samples=skipped,
        beam_masks=[_beam_masks(search, searches) for search in step.searches],
    )


def _guess_masks(
    step: ScheduledStep, on_time: set[int], grammars: Grammars, forward_is_over: Callable[[], bool]
) -> dict[int, Masks]:
    """By sample. `on_time` has the samples whose grammars are ready."""
    guessed = [one for one in step.guessed if one.first_sample in on_time]
    paths = [(step.grammars[one.first_sample], one.tokens) for one in guessed]
    return {
        sample: mask
        for one, masks in zip(guessed, grammars.look_ahead(paths, forward_is_over), strict=True)
        for sample, mask in enumerate(masks, start=one.first_sample + 1)
    }


def _beam_masks(search: Search, searches: SearchTable) -> list[Masks]:
    grammar = search.sequence.grammar
    if grammar is None or not searches.is_running(search):
        return []
    if not grammar.ready:
        search.phase = Phase.MASK_LATE
        return []
    return grammar.masks
