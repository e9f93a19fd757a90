"""A validated request, as the engines and the pool are to run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.messages import Adapter, Classifier, Image, SamplingParams, SearchParams, TokenIds
from postprocess.messages import EventTemplate, RankingParams, TextParams
from preprocess.catalogues.catalogue import ItemName


class WantedItems(NamedTuple):
    """What a request says of the catalogue that it chooses from."""

    # The field that says so, and the catalogue's name unless the request has sent its items.
    field: str
    name: str | None
    subset: str | None
    exclude: Sequence[ItemName]
    # An item is left out if it has any of these runs of tokens.
    barred: list[list[int]]
    normalize: bool
    # The EOS that is to follow an item, if the model has one.
    ending: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    token_ids: TokenIds
    tail: list[int]
    sampling: SamplingParams
    # Both are set for a beam search.
    search: SearchParams | None = None
    ranking: RankingParams | None = None
    images: tuple[Image, ...] = ()
    # The `positions` of each image, which are known before its pixels are.
    image_positions: Sequence[NDArray[np.int32]] = ()
    # What each of its choices starts with.
    echo: str = ""
    # What its ids spell, if the request has asked for that.
    text: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A validated request. Choice `i` is sample or beam `i % n` of prompt `i // n`."""

    prompts: list[Prompt]
    n: int
    text: TextParams
    priority: int = 0
    salt: bytes = b""
    adapter: Adapter | None = None
    # The model's place among those whose vocabularies the pool has.
    vocabulary: int = 0
    is_timed: bool = False
    # Set until `with_catalogue` has given its prompts their items. If those have ids, it leaves a
    # function that finds the ids of some outputs.
    wanted_items: WantedItems | None = None
    item_ids_of: Callable[[list[Sequence[int]]], list[list[int | str]]] | None = None
    # The reply, which is made from the job, adds one for each choice if the pool can form events.
    event_templates: list[EventTemplate] = field(default_factory=list)

    @property
    def sequences_per_prompt(self) -> int:
        return 1 if self.prompts[0].search else self.n

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.sequences_per_prompt

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbeddingJob:
    # The inputs, end to end.
    token_ids: TokenIds
    lengths: NDArray[np.int64]
    # How much of each vector is wanted, and whether that is to have length 1.
    dimensions: int
    normalizes: bool
    priority: int = 0
    # Set if the vectors are logits.
    classifier: Classifier | None = None
    # How many pairs were cut to fit.
    num_cut: int = 0

    @property
    def prompt_tokens(self) -> int:
        return len(self.token_ids)
