"""A search's life in the table. tests/engine/test_beams.py checks its results."""

from dataclasses import replace

import numpy as np
import pytest

from engine.messages import ALTERNATIVE, CANDIDATE, BeamStep, BeamSteps, Finish, TokenBatch
from harness.models.decoding import KINDS, encode, vocabulary_of
from postprocess.messages import Open, RankingParams, TextParams
from postprocess.search import FinishedBeams, TextSearch
from postprocess.table import StreamTable

ENGINE, INGRESS = 7, 8
ONE, TWO, END = encode("byte-level", " one two.")


def opening(number=0, **text):
    ranking = RankingParams(width=2, max_tokens=9, length_penalty=0)
    return Open(
        first_id=number,
        n=1,
        prompt_tail=[ONE],
        text=TextParams(**text),
        engine=ENGINE,
        reply_to=INGRESS,
        ranking=ranking,
    )


def batch(length, *candidates, numbers=(0,), attempt=0, survivors=None):
    rows = [
        (parent, token, score, 0, 0, Finish.STOP_TOKEN * (token == END), 0)
        for parent, token, score in candidates
    ]
    ranked = np.array(rows, CANDIDATE)
    ranked["survives"][survivors or np.flatnonzero(ranked["finish"] == 0)[:2]] = True
    fields = {"attempt": attempt, "length": length, "alternatives": np.empty((2, 0), ALTERNATIVE)}
    steps = [BeamStep(sequence_id=number, candidates=ranked, **fields) for number in numbers]
    return replace(TokenBatch.aborted([]), beams=BeamSteps.pack(steps))


FIRST = batch(1, (0, ONE, -1), (0, TWO, -2))
SETTLING = batch(2, (1, END, -2.5), (0, END, -3), (0, ONE, -4), (1, ONE, -5))


def results(table):
    outgoing = table.take_outgoing()
    beams = [beam for delta in outgoing.deltas_by_ingress[INGRESS] for beam in delta.beams]
    return [(beam.text, beam.score) for beam in beams], outgoing.aborts_by_engine[ENGINE]


def test_steps_may_come_before_the_search_opens_and_after_it_ends():
    table = StreamTable(vocabulary_of("byte-level"))
    table.process(TokenBatch.concatenate([FIRST, SETTLING, batch(3, (0, END, -4))]), ENGINE, 0)
    table.open(opening())
    assert results(table) == ([(" two", -2.5), (" one", -3)], [0])
    late = TokenBatch.concatenate([batch(4, (0, END, -5)), TokenBatch.aborted([0])])
    table.process(late, ENGINE, 0)
    assert (results(table), table.streams, table.unclaimed) == (([], []), {}, {})


def test_a_new_attempt_starts_with_empty_books():
    table = StreamTable(vocabulary_of("byte-level"))
    table.open(opening())
    for step in (batch(1, (0, END, -0.1), (0, TWO, -2)), FIRST, SETTLING):
        table.process(step, ENGINE, 0)
    assert results(table) == ([(" two", -2.5), (" one", -3)], [0])


def test_the_pool_follows_the_survivors_that_the_engine_has_marked():
    table = StreamTable(vocabulary_of("byte-level"))
    table.open(opening())
    first = batch(1, (0, TWO, -0.5), (0, ONE, -1), (0, TWO, -2), survivors=[1, 2])
    table.process(first, ENGINE, 0)
    table.process(SETTLING, ENGINE, 0)
    assert results(table) == ([(" two", -2.5), (" one", -3)], [0])


def test_only_searches_with_stop_strings_answer_the_engine():
    table = StreamTable(vocabulary_of("byte-level"))
    for number, stop in enumerate([(), ("on",), ("tw",)]):
        table.open(opening(number, stop=stop))
    table.process(batch(1, (0, ONE, -1), (0, TWO, -2), numbers=range(3), attempt=5), ENGINE, 0)
    answers = table.take_outgoing().survivors_by_engine[ENGINE]
    found = [(one.sequence_id, one.attempt, one.ranks.tolist()) for one in answers]
    assert found == [(1, 5, [1]), (2, 5, [0])]


def test_a_search_that_the_engine_drops_is_an_error():
    table = StreamTable(vocabulary_of("byte-level"))
    table.open(opening())
    table.process(TokenBatch.concatenate([FIRST, TokenBatch.aborted([0])]), ENGINE, 0)
    [delta] = table.take_outgoing().deltas_by_ingress[INGRESS]
    assert (delta.finish_reason, table.streams) == ("error", {})


@pytest.mark.parametrize("kind", KINDS)
def test_beams_that_are_described_together_have_the_text_of_each_alone(kind):
    rng, vocabulary = np.random.default_rng(0), vocabulary_of(kind)
    size = min(vocabulary.tokenizer.get_vocab_size(), 600)
    whole = [token for token in range(size) if vocabulary[token].whole]
    special = [token for token in whole if vocabulary[token].special]
    for case in range(40):
        flags = {"skip_special_tokens": case % 2, "include_stop_str_in_output": case % 3 == 0}
        request = replace(
            opening(**flags, eos_token_ids=tuple(special)), prompt_tail=whole[: case % 5]
        )
        search, paths = (
            TextSearch(vocabulary, request, request.ranking),
            np.zeros((9, 4), CANDIDATE),
        )
        paths["token"] = rng.choice(special * 40 + whole, paths.shape)
        lengths = rng.integers(1, 5, len(paths))
        paths["finish"][range(9), lengths - 1] = rng.integers(1, 4, len(paths))
        search._finished = FinishedBeams(list(range(9)), lengths, paths, np.zeros((9, 4, 0)))
        together = search._describe_together(search._finished)
        assert bool(together) != vocabulary.looks_back
        for rank, beam in enumerate(together):
            assert beam._replace(token_ids=beam.token_ids.tolist()) == search._describe(rank)
