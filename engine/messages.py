"""What crosses process boundaries into and out of an engine. Needs only NumPy.

Those that each request or step sends have no slots, which would make pickling them run Python code.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]
# What a sampler gives in place of a token if the scores have a NaN or a positive infinity.
NO_TOKEN = -1


@dataclass(frozen=True, eq=False, kw_only=True)
class Trie:
    """A catalogue's codes, which are its items as token ids. No code starts another.

    A node is a prefix of some codes, and node 0 is the empty one. Nodes are numbered level by
    level, in the order of their tokens. Items are numbered in the order of their codes, so those
    under a node are a span.
    """

    # It stands for the EOS that follows each item, if they need one. Each request has its own.
    END: ClassVar[int] = -1

    version: str
    # For each node: its last token, and its first item and the one past its last.
    tokens: TokenIds
    spans: NDArray[np.int32]
    # A node's children end where those of the next one begin.
    first_child: NDArray[np.int32]
    # The items of each subset in order, end to end.
    members: NDArray[np.int32]
    # The distinct tokens of each level in order, end to end, and where each level's begin.
    level_tokens: TokenIds
    level_starts: list[int]
    # For each level, the most tokens that one prefix can go on with.
    fanouts: list[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class AllowedItems:
    """The part of a catalogue that one request chooses from."""

    # On the way to an engine, a named catalogue's is a reference to it in the object store.
    trie: Trie
    # The token that `Trie.END` stands for.
    ending: int
    # The part of `trie.members` that it keeps to, and the items that it leaves out of that.
    subset: slice | None
    excluded: NDArray[np.int32]
    # Whether a search's scores are normalized over each level's tokens, and not over all tokens.
    is_normalized: bool = False

    def with_ending(self, tokens: TokenIds) -> TokenIds:
        return np.where(tokens == Trie.END, self.ending, tokens)

    def tokens_of(self, level: int) -> TokenIds:
        start, end = self.trie.level_starts[level : level + 2]
        return np.sort(self.with_ending(self.trie.level_tokens[start:end]))

    def count(self, spans: NDArray[np.int32]) -> NDArray[np.int64]:
        """How many of the items in each span are allowed."""
        places = self.trie.members[self.subset].searchsorted(spans) if self.subset else spans
        return np.diff(places - self.excluded.searchsorted(spans))[..., 0]


@dataclass(frozen=True, slots=True, kw_only=True)
class ThinkingBudget:
    """After so many tokens of reasoning, the model must close it."""

    tokens: int
    # What the output opens with if it reasons. Empty if the prompt has opened the reasoning.
    opener: bytes
    closer: bytes
    closing_tokens: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Constraint:
    """Rules for the next token that depend on the output so far."""

    # In llguidance's own format.
    grammar: str | None = None
    # A catalogue excludes all the other rules.
    items: AllowedItems | None = None
    # The stop token that may follow a whole text of the grammar.
    ending: int = 0
    bad_words: tuple[bytes, ...] = ()
    thinking_budget: ThinkingBudget | None = None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How tokens are chosen and when a sequence ends. The sender has validated the values."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: TokenIds | None = None
    # Every id that ends the sequence, EOS included.
    stop_token_ids: tuple[int, ...] = ()
    constraint: Constraint | None = None
    # If set, tokens are scored, each with this many alternatives. Only sample 0 scores the prompt.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def adjusted(self) -> bool:
        """Whether anything but a constraint changes the model's scores."""
        listed = self.allowed_token_ids is not None
        return bool(self.penalised or self.min_tokens or self.logit_bias or listed)


@dataclass(frozen=True, slots=True)
class SearchParams:
    """Makes a request a beam search, in which temperature, its filters and seed play no part."""

    # The most beams that it has in one step.
    width: int
    # How many of each beam's likeliest next tokens to report.
    alternatives: int = 0
    # Whether each step waits for `Survivors`. Only the pool can see a stop string.
    pool_chooses: bool = False
    # How many candidates count at each level, if that is not `width`. The last holds from then on.
    widths: tuple[int, ...] = ()

    def width_at(self, level: int) -> int:
        """Level 0 chooses the first token."""
        return self.widths[min(level, len(self.widths) - 1)] if self.widths else self.width


@dataclass(frozen=True, slots=True, kw_only=True)
class VisionSpec:
    """How a model sees.

    An image is one or more tiles, each of which the tower encodes by itself. A tile is a grid of
    square patches. A model that takes any resolution has one tile of many patches, each a token.
    A model with tiles of one size has one patch in each, which stands for all the tile's tokens.
    """

    patch_size: int
    patch_tokens: int
    # Of one tile.
    max_patches: int
    # A pixel becomes (value * scale - mean) / std.
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # Whether a tile's tokens attend to its later ones too.
    two_way: bool = False
    # If positions have three axes, which one each of RoPE's frequencies follows: 0 for time, 1 for
    # rows and 2 for columns. Those past the end follow time. Text is at one place on all three.
    rope_axes: tuple[int, ...] = ()

    def pixels_shape(self, positions: NDArray[np.int32]) -> tuple[int, int, int, int]:
        """Of the `tiles` of an `Image` that has these positions."""
        tiles, rows, columns, _ = positions.shape
        return tiles, 3, rows * self.patch_size, columns * self.patch_size


@dataclass(frozen=True, slots=True)
class Image:
    # [tiles, 3, height, width]. On the way to an engine, a reference to them in the object store.
    tiles: NDArray[np.uint8]
    # A hash of each tile.
    hashes: Sequence[bytes]
    # [tiles, rows, columns, a patch's tokens]: each embedding's place in the prompt. They ascend.
    positions: NDArray[np.int32]

    @property
    def starts(self) -> list[int]:
        """The first position of each tile."""
        return self.positions[:, 0, 0, 0].tolist()

    @property
    def saved_positions(self) -> int:
        """On three axes, text goes on past an image's longer side. That is so much earlier."""
        return self.positions.size - max(self.positions.shape)


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter. An engine reads it when a request first names it."""

    name: str
    # A folder, or a name on the hub.
    path: str
    # Of its files. An engine that finds others there fails the request.
    digest: bytes
    # The commit of one on the hub.
    revision: str | None = None


class Team(NamedTuple):
    """Whose a request is. Teams share an engine by their weights."""

    name: str
    weight: float


@dataclass(frozen=True, kw_only=True)
class Generate:
    """Asks for `n` samples of one prompt, as the sequences numbered from `first_id`."""

    first_id: int
    n: int
    prompt: TokenIds
    sampling: SamplingParams
    # The address of the postprocess actor that fetches the tokens.
    destination: int
    # Set for a request that began elsewhere: its unfinished samples, and the output of each.
    outputs: Mapping[int, Sequence[int]] | None = None
    # A search is one sequence, however wide it is.
    search: SearchParams | None = None
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None
    # Lower goes first.
    priority: int = 0
    # Only requests with the same salt share cached prefixes.
    salt: bytes = b""
    # The same for all prompts of one client request, which get one share of an engine between them.
    # They must have the same priority. By default, `first_id`.
    shared_owner: int | None = None
    team: Team | None = None
    # Whether to report how long its queueing and its prefill took.
    is_timed: bool = False
    # How long it has waited on its way to this engine, which counts as time in the queue.
    waited_s: float = 0.0
    # Whether it is one input of an `Embed`, which ends with its prefill.
    is_embedding: bool = False
    # How many of such an input's first tokens all the others have too, if it is worth knowing.
    shared_prefix: int = 0
    # The addresses of an engine that has more of its KV, and of one that is to compute the rest.
    kv_source: int | None = None
    prefill_engine: int | None = None

    @property
    def owner(self) -> int:
        return self.first_id if self.shared_owner is None else self.shared_owner

    def samples(self) -> dict[int, Sequence[int]]:
        """The index of each sample to generate, and its output so far.

        Those of a resumed request come in reverse, because each is put at the head of the queue.
        """
        if self.outputs is None:
            return dict.fromkeys(range(self.n), ())
        return dict(sorted(self.outputs.items(), reverse=True))

    def dropped(self) -> "Batches":
        """Tells the pool that an engine will not run it."""
        return {
            self.destination: TokenBatch.aborted([self.first_id + one for one in self.samples()])
        }

    @property
    def resumed(self) -> bool:
        """Whether it began on other actors, and goes on here."""
        return self.outputs is not None

    @property
    def width(self) -> int:
        """The number of beams, which is 0 unless it is a search."""
        return self.search.width if self.search else 0

    @property
    def items(self) -> AllowedItems | None:
        return self.sampling.constraint.items if self.sampling.constraint else None

    @property
    def is_masked(self) -> bool:
        """Whether the host must say which tokens may come. A search walks a catalogue itself."""
        return self.sampling.constraint is not None and not (self.search and self.items)


# In an `Embed`, this bit of a token's id says that its type is 1, as in the second text of a pair.
SECOND_TEXT = 2**30
# A shorter prefix saves less than a pass of its own costs.
_SHORTEST_SHARED_PREFIX = 16


@dataclass(frozen=True, slots=True)
class Classifier:
    """Describes a model whose vector has a logit for each label."""

    labels: tuple[str, ...]
    # What makes scores of the logits: identity, sigmoid or softmax.
    activation: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Embed:
    """Asks for a vector of each input. An input is the sequence numbered `id` plus its index."""

    id: int
    # Each input's place in the client's request, and its length. Their tokens are end to end.
    indices: NDArray[np.int64]
    lengths: NDArray[np.int64]
    token_ids: TokenIds
    # The address that fetches the vectors. They need no text work, so it is an ingress replica's.
    destination: int
    # Lower goes first.
    priority: int = 0
    team: Team | None = None
    waited_s: float = 0.0

    def inputs(self) -> Iterator[Generate]:
        """Longest first, so that a step has inputs of similar lengths."""
        prompts = np.split(self.token_ids, self.lengths.cumsum()[:-1])
        no_output = SamplingParams(max_tokens=0)
        shortest = self.lengths.min()
        openings = np.stack([prompt[:shortest] for prompt in prompts])
        shared = int((openings == openings[0]).all(axis=0).cumprod().sum())
        is_worth_it = len(prompts) > 1 and shared >= _SHORTEST_SHARED_PREFIX
        for number in np.argsort(-self.lengths, kind="stable").tolist():
            yield Generate(
                first_id=self.id + int(self.indices[number]),
                n=1,
                prompt=prompts[number],
                sampling=no_output,
                destination=self.destination,
                priority=self.priority,
                shared_owner=self.id,
                team=self.team,
                waited_s=self.waited_s,
                is_embedding=True,
                shared_prefix=shared if is_worth_it else 0,
            )


@dataclass(frozen=True, slots=True)
class Abort:
    """Ends sequences wherever they are. Ids that have ended already are ignored."""

    sequence_ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class Survivors:
    """The pool's answer to a `BeamStep`, if it chooses: the ranks of the candidates that go on."""

    sequence_id: int
    attempt: int
    ranks: NDArray[np.int64]


class Finish(IntEnum):
    RUNNING = 0
    STOP_TOKEN = 1
    LENGTH = 2
    # The token is the last of a catalogue's item that needs no ending.
    WHOLE_ITEM = 3
    # From here on, the row holds no token. It tells the pool that nothing more will come.
    ABORTED = 4
    # Its constraint allows no token, or has run into a limit.
    STUCK = 5
    # The model's logits for it have a NaN or an infinity.
    NOT_FINITE = 6
    # The engine could not load its adapter.
    NO_ADAPTER = 7


class ScoreKind(IntEnum):
    """What a row of `TokenScores` reports."""

    # `position` tokens of the prompt were in the prefix cache.
    CACHED = 0
    # The score of the prompt's token at `position`. After a preemption they start again.
    PROMPT_TOKEN = 1
    # The score of the next output token that has none.
    OUTPUT_TOKEN = 2
    # One of the likeliest tokens in the place of the last one scored.
    ALTERNATIVE = 3
    # These two come with the first token of a timed request. `logprob` holds the seconds.
    QUEUE_TIME = 4
    PREFILL_TIME = 5


TOKEN_SCORE = np.dtype(
    [
        ("sequence", "i8"),
        ("kind", "i4"),
        ("position", "i4"),
        ("token", "i4"),
        ("logprob", "f4"),
        ("rank", "i4"),
    ]
)
# Rows of TOKEN_SCORE. A token's alternatives follow its own row.
TokenScores = NDArray[np.void]


# The node of a candidate that has completed an item.
LEAF = -1
# A candidate is a beam plus one more token.
CANDIDATE = np.dtype(
    [
        ("parent", "i4"),  # the beam's index among the survivors of the step before
        ("token", "i4"),
        ("score", "f4"),  # the sum of the adjusted log-probabilities of all its tokens
        ("logprob", "f4"),  # the model's own, for this token
        ("node", "i4"),  # its place in the catalogue's trie, if there is one
        ("finish", "i2"),
        ("survives", "i2"),  # whether the engine has made it a beam of the next step
    ]
)
ALTERNATIVE = np.dtype([("token", "i4"), ("logprob", "f4")])
Candidates = NDArray[np.void]


@dataclass(frozen=True, slots=True, kw_only=True)
class BeamStep:
    """One step of one search. A preempted search starts again, at length 1 of a new attempt."""

    sequence_id: int
    attempt: int
    length: int
    # Best first. If the pool is to choose the survivors, none is marked as one.
    candidates: Candidates
    alternatives: NDArray[np.void]  # [beams, alternatives]


@dataclass(frozen=True, slots=True)
class BeamSteps:
    """Many `BeamStep`s as three flat arrays."""

    # For each step: sequence id, attempt, length, number of candidates, shape of alternatives.
    headers: NDArray[np.int64]
    candidates: Candidates
    alternatives: NDArray[np.void]

    @classmethod
    def pack(cls, steps: Sequence[BeamStep]) -> Self | None:
        if not steps:
            return None
        headers = [
            (one.sequence_id, one.attempt, one.length, len(one.candidates), *one.alternatives.shape)
            for one in steps
        ]
        return cls(
            np.array(headers),
            # As bytes, because NumPy joins structured arrays through Python, field by field.
            np.frombuffer(b"".join(one.candidates.tobytes() for one in steps), CANDIDATE),
            np.frombuffer(b"".join(one.alternatives.tobytes() for one in steps), ALTERNATIVE),
        )

    def __iter__(self) -> Iterator[BeamStep]:
        candidates, alternatives = self.candidates, self.alternatives
        for sequence_id, attempt, length, count, beams, each in self.headers.tolist():
            yield BeamStep(
                sequence_id=sequence_id,
                attempt=attempt,
                length=length,
                candidates=candidates[:count],
                alternatives=alternatives[: beams * each].reshape(beams, each),
            )
            candidates, alternatives = candidates[count:], alternatives[beams * each :]

    @property
    def nbytes(self) -> int:
        return self.headers.nbytes + self.candidates.nbytes + self.alternatives.nbytes


@dataclass(frozen=True, kw_only=True)
class TokenBatch:
    """One row per generated token, in order within each sequence."""

    sequence_ids: NDArray[np.int64]
    token_ids: TokenIds
    finishes: NDArray[np.uint8]
    # A search has no rows but the one that confirms its abort, which follows its steps.
    beams: BeamSteps | None = None
    # Log-probabilities, cache hits and times. They are to be read before the rows and steps.
    scores: TokenScores | None = None

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        scores = b"".join(batch.scores.tobytes() for batch in batches if batch.scores is not None)
        return cls(
            sequence_ids=np.concatenate([batch.sequence_ids for batch in batches]),
            token_ids=np.concatenate([batch.token_ids for batch in batches]),
            finishes=np.concatenate([batch.finishes for batch in batches]),
            beams=BeamSteps.pack([step for batch in batches for step in batch.beams or ()]),
            scores=np.frombuffer(scores, TOKEN_SCORE) if scores else None,
        )

    @classmethod
    def aborted(
        cls, sequence_ids: Sequence[int], why: Finish | list[Finish] = Finish.ABORTED
    ) -> Self:
        count = len(sequence_ids)
        return cls(
            sequence_ids=np.array(sequence_ids, np.int64),
            token_ids=np.zeros(count, np.int32),
            finishes=np.full(count, why, np.uint8),
        )

    @property
    def nbytes(self) -> int:
        parts = self.sequence_ids, self.token_ids, self.finishes, self.beams, self.scores
        return sum(part.nbytes for part in parts if part is not None)


@dataclass(frozen=True, slots=True, kw_only=True)
class VectorBatch:
    """One row for each input that has been embedded."""

    request_ids: NDArray[np.int64]
    indices: NDArray[np.int64]
    queue_seconds: NDArray[np.float64]
    vectors: NDArray[np.float32]

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(
            request_ids=np.concatenate([batch.request_ids for batch in batches]),
            indices=np.concatenate([batch.indices for batch in batches]),
            queue_seconds=np.concatenate([batch.queue_seconds for batch in batches]),
            vectors=np.concatenate([batch.vectors for batch in batches]),
        )

    def take(self, rows: NDArray[np.bool | np.int64]) -> "VectorBatch":
        return VectorBatch(
            request_ids=self.request_ids[rows],
            indices=self.indices[rows],
            queue_seconds=self.queue_seconds[rows],
            vectors=self.vectors[rows],
        )

    @property
    def nbytes(self) -> int:
        parts = self.request_ids, self.indices, self.queue_seconds, self.vectors
        return sum(part.nbytes for part in parts)


# By destination, which is the address of the actor that fetches each.
Batches = Mapping[int, TokenBatch | VectorBatch]
