"""Keeps a job to one version of a catalogue."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from engine.messages import AllowedItems, Constraint, Trie
from preprocess.catalogues.catalogue import Catalogue
from preprocess.catalogues.rows import CatalogueError, Speller
from preprocess.errors import invalid
from preprocess.job import Job, Prompt, WantedItems

# More than either of these takes over a millisecond.
_FEW_EXCLUDED, _FEW_PROMPTS = 256, 32


def is_quick(job: Job, catalogue: Catalogue) -> bool:
    """Whether `with_catalogue` takes a millisecond or so, however large the catalogue is."""
    assert job.wanted_items is not None
    fits = all(prompt.sampling.max_tokens >= catalogue.longest for prompt in job.prompts)
    is_small = len(job.wanted_items.exclude) <= _FEW_EXCLUDED and len(job.prompts) <= _FEW_PROMPTS
    return fits and is_small and not job.wanted_items.barred


def with_catalogue(
    job: Job, catalogue: Catalogue, speller: Speller, stand_in: Trie | None = None
) -> Job:
    """`stand_in` goes to the engines in place of the trie."""
    wanted = job.wanted_items
    assert wanted is not None
    if catalogue.needs_ending and wanted.ending is None:
        raise invalid(wanted.field, "needs a model with an EOS token")

    # The prompts of a request mostly have the same room, and then share the work.
    @cache
    def allowed_in(max_tokens: int) -> AllowedItems:
        allowed = _allowed(wanted, catalogue, speller, max_tokens)
        return replace(allowed, trie=stand_in) if stand_in else allowed

    prompts = []
    for prompt in job.prompts:
        max_tokens = min(prompt.sampling.max_tokens, len(catalogue.trie.fanouts))
        try:
            allowed = allowed_in(max_tokens)
        except CatalogueError as error:
            raise invalid(wanted.field, f"the catalogue {error}") from None
        sampling = replace(
            prompt.sampling, max_tokens=max_tokens, constraint=Constraint(items=allowed)
        )
        # An item is a text of its own, so nothing is ahead of it unless its space needs that.
        tail = catalogue.trie.tokens[1:2].tolist() if catalogue.loses_space else []
        prompts.append(_by_level(replace(prompt, sampling=sampling, tail=tail), catalogue.trie))
    # Whatever a prompt has no room for is never among its outputs.
    widest = allowed_in(max(prompt.sampling.max_tokens for prompt in prompts))
    ids_of = None if catalogue.ids is None else partial(catalogue.ids_of, allowed=widest)
    return replace(job, prompts=prompts, wanted_items=None, item_ids_of=ids_of)


def _allowed(
    wanted: WantedItems, catalogue: Catalogue, speller: Speller, max_tokens: int
) -> AllowedItems:
    """Only the items that can be finished, so that no beam is spent on another."""
    trie, subset, excluded = catalogue.trie, None, catalogue.unreachable(wanted.barred, max_tokens)
    if wanted.exclude:
        excluded = np.append(excluded, catalogue.find(wanted.exclude, speller))
    excluded = np.unique(excluded)
    if wanted.subset is not None:
        if (subset := catalogue.subsets.get(wanted.subset)) is None:
            raise CatalogueError(f"has no item in a subset {wanted.subset!r}")
        members = trie.members[subset]
        excluded = excluded[members.take(members.searchsorted(excluded), mode="clip") == excluded]
    allowed = AllowedItems(
        trie=trie,
        ending=wanted.ending or 0,
        subset=subset,
        excluded=excluded,
        is_normalized=wanted.normalize,
    )
    if not allowed.count(trie.spans[0]):
        raise CatalogueError(
            "has no item left that fits max_tokens, is not excluded and has no bad word"
        )
    return allowed


def _by_level(prompt: Prompt, trie: Trie) -> Prompt:
    """A request gives a width for each level that offers a choice. The others keep all beams."""
    search, ranking, levels = prompt.search, prompt.ranking, prompt.sampling.max_tokens
    if search is None or ranking is None:
        return prompt
    ranking = replace(ranking, max_tokens=levels)
    if search.widths:
        choices = (np.diff(trie.level_starts[: levels + 1]) > 1).cumsum().tolist()
        *_, last = search.widths
        widths = tuple(
            last if count == choices[-1] else search.width_at(max(count - 1, 0))
            for count in choices
        )
        # The beams of the last level are never fed to the model.
        search = replace(search, width=max(widths[:-1], default=1), widths=widths)
        ranking = replace(ranking, widths=widths)
    return replace(prompt, search=search, ranking=ranking)
