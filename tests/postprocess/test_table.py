import codecs
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.messages import Finish, TokenBatch
from harness.models.decoding import KINDS, after_any_text, any_ids, encode, vocabulary_of
from postprocess.messages import Close, Open, TextParams
from postprocess.stops import StopStrings
from postprocess.table import StreamTable

ENGINE, INGRESS = 7, 8


def opened(kind="byte-level", n=1, **params):
    table = StreamTable(vocabulary_of(kind))
    text = TextParams(**params)
    table.open(
        Open(
            first_id=0,
            n=n,
            prompt_tail=encode(kind, "ab")[-2:],
            text=text,
            engine=ENGINE,
            reply_to=INGRESS,
        )
    )
    return table


def batch(tokens, last=Finish.RUNNING, sequence_id=0):
    finishes = np.zeros(len(tokens), np.uint8)
    finishes[-1] = last
    return TokenBatch(
        sequence_ids=np.full(len(tokens), sequence_id),
        token_ids=np.array(tokens, np.int32),
        finishes=finishes,
    )


def feed(table, tokens, cuts=(), last=Finish.LENGTH):
    bounds = sorted({0, len(tokens), *(cut % len(tokens) for cut in cuts)})
    for start, end in pairwise(bounds):
        finish = last if end == len(tokens) else Finish.RUNNING
        table.process(batch(tokens[start:end], finish), ENGINE, now=0)
    outgoing = table.take_outgoing()
    return outgoing.deltas_by_ingress[INGRESS], outgoing.aborts_by_engine[ENGINE]


def reference(kind, tokens, stops, min_tokens, include):
    """Text, tokens used and stop string, by searching all the text after each token."""
    raw = [vocabulary_of(kind)[token] for token in tokens]
    raw = [b"" if token.special else token.bytes for token in raw]
    decoder, texts = codecs.getincrementaldecoder("utf-8")("replace"), [""]
    for count, piece in enumerate(raw, start=1):
        texts.append(texts[-1] + decoder.decode(piece, final=count == len(raw)))
    assert texts[-1] == after_any_text(kind, tokens)
    for count in range(min_tokens + 1, len(texts)):
        for end in range(len(texts[count - 1]) + 1, len(texts[count]) + 1):
            for stop in stops:
                if texts[count][:end].endswith(stop):
                    return texts[count][: end if include else end - len(stop)], count, stop
    return texts[-1], len(tokens), None


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=600)
@given(
    data=st.data(),
    cuts=st.lists(st.integers(0, 40), max_size=12),
    min_tokens=st.integers(0, 6),
    include=st.booleans(),
)
def test_stops_match_a_plain_search_however_batches_are_cut(kind, data, cuts, min_tokens, include):
    tokens = data.draw(any_ids(kind).filter(bool))
    # "ab" is the prompt, which no match may reach into.
    source = "ab" + after_any_text(kind, tokens)
    found = st.builds(
        lambda start, length, extra: source[start:][:length] + extra,
        st.integers(0, len(source) - 1),
        st.integers(1, 8),
        st.sampled_from(["", "", "a", "~"]),
    )
    stops = tuple(data.draw(st.lists(found, max_size=4)))
    table = opened(kind, stop=stops, min_tokens=min_tokens, include_stop_str_in_output=include)

    deltas, _ = feed(table, tokens, cuts)

    text, count, stop = reference(kind, tokens, stops, min_tokens, include)
    assert "".join(delta.text for delta in deltas) == text
    assert [token for delta in deltas for token in delta.token_ids] == tokens[:count]
    assert [delta.finish_reason for delta in deltas[:-1]] == [None] * (len(deltas) - 1)
    assert deltas[-1][3:6] == (count, "stop" if stop else "length", stop)
    assert not table.streams


@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=6), max_size=5))
def test_only_the_start_of_a_stop_string_is_held_back(text, stops):
    starts = {stop[:length] for stop in stops for length in range(len(stop))} | {""}
    longest = max((start for start in starts if text.endswith(start)), key=len)
    assert StopStrings(tuple(stops)).open_ending(text) == longest


def test_held_text_is_released_as_soon_as_it_cannot_match():
    tokens = encode("byte-level", " one two three two four")
    deltas, _ = feed(opened(stop=("two four!",)), tokens, cuts=range(5))
    assert [delta.text for delta in deltas] == [" one", " ", "two three", " ", "two four"]


def test_the_most_and_longest_stop_strings_work():
    stops = tuple("a" * 1023 + chr(0x4E00 + index) for index in range(64))
    deltas, _ = feed(opened(stop=stops), encode("byte-level", "a" * 3000 + "\u4e3f more"))
    assert (deltas[-1].text, deltas[-1].stop_reason) == ("a" * 1977, stops[63])


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({}, " one", True),
        ({"include_stop_str_in_output": True}, " one two", True),
        ({"eos_token_ids": (827,)}, " one", False),
        ({"stop": ("one two",)}, " one", True),
    ],
)
def test_a_stop_token_is_counted_and_shown_only_on_request(params, text, reason):
    tokens = encode("byte-level", " one two")
    [delta], aborts = feed(opened(**params), tokens, last=Finish.STOP_TOKEN)
    assert delta[1:6] == (text, tokens, 2, "stop", tokens[1] if reason else None)
    assert aborts == []


def test_a_stop_string_aborts_the_engine_and_late_tokens_are_dropped():
    table = opened(stop=("two",))
    tokens = encode("byte-level", " one two three four")
    deltas, aborts = feed(table, tokens, cuts=[3], last=Finish.RUNNING)
    assert [(delta.text, delta.total_tokens) for delta in deltas] == [(" one ", 2)]
    assert aborts == [0]
    table.process(TokenBatch.aborted([0]), ENGINE, now=0)
    assert not table.take_outgoing().deltas_by_ingress
    assert table.dropped_tokens == 2
    assert not table.streams
    assert not table.unclaimed


def test_tokens_that_outrun_their_request_are_kept_for_it():
    table = StreamTable(vocabulary_of("byte-level"))
    table.process(batch(encode("byte-level", " one two"), Finish.LENGTH), ENGINE, now=0)
    table.open(
        Open(first_id=0, n=1, prompt_tail=[], text=TextParams(), engine=ENGINE, reply_to=INGRESS)
    )
    [delta] = table.take_outgoing().deltas_by_ingress[INGRESS]
    assert (delta.text, delta.finish_reason) == (" one two", "length")
    assert not table.unclaimed


def test_tokens_that_nobody_claims_expire_and_are_aborted():
    table = StreamTable(vocabulary_of("byte-level"))
    table.process(batch([500], sequence_id=1), ENGINE, now=10)
    table.process(batch([500], sequence_id=2), ENGINE, now=30)
    table.expire(before=20)
    assert table.take_outgoing().aborts_by_engine == {ENGINE: [1]}
    assert list(table.unclaimed) == [2]


def test_every_other_way_out_frees_the_stream():
    table = opened(n=4)
    table.close(Close([0]))
    table.process(TokenBatch.aborted([1]), ENGINE, now=0)
    table.process(batch([-1], sequence_id=2), ENGINE, now=0)
    assert list(table.streams) == [3]
    table.fail_where(lambda request: request.engine == ENGINE, "gone")
    outgoing = table.take_outgoing()
    endings = [(one.sequence_id, one.finish_reason) for one in outgoing.deltas_by_ingress[INGRESS]]
    assert endings == [(1, "error"), (2, "error"), (3, "error")]
    assert outgoing.aborts_by_engine == {ENGINE: [0, 2, 3]}
    assert not table.streams


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=300)
@given(data=st.data(), include=st.booleans(), min_tokens=st.integers(0, 4))
def test_a_stream_that_moves_to_another_table_loses_and_repeats_nothing(
    kind, data, include, min_tokens
):
    tokens = data.draw(any_ids(kind).filter(lambda ids: len(ids) > 1))
    cut = data.draw(st.integers(1, len(tokens) - 1))
    text = after_any_text(kind, tokens)
    start = data.draw(st.integers(0, len(text)))
    stops = (text[start:][:6] + data.draw(st.sampled_from(["", "~"])) or "~",)
    params = {"stop": stops, "include_stop_str_in_output": include, "min_tokens": min_tokens}
    [whole], _ = feed(opened(kind, **params), tokens)

    first = opened(kind, **params)
    request = first.streams[0].request
    deltas, _ = feed(first, tokens[:cut], last=Finish.RUNNING)
    if not deltas[0].finish_reason:
        second = StreamTable(vocabulary_of(kind))
        second.open(replace(request, outputs={0: deltas[0].token_ids}))
        deltas += feed(second, tokens[cut:])[0]
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert deltas[-1][3:] == whole[3:]


def test_output_that_breaks_its_parser_ends_only_its_own_stream():
    def overflow(_):
        raise RecursionError

    table = opened(n=2)
    table.streams[0]._parser = SimpleNamespace(sort=overflow)
    tokens = encode("byte-level", "ab")
    both = [batch(tokens), batch(tokens, Finish.LENGTH, sequence_id=1)]
    table.process(TokenBatch.concatenate(both), ENGINE, now=0)
    outgoing = table.take_outgoing()
    deltas = outgoing.deltas_by_ingress[INGRESS]
    assert [(one.finish_reason, one.text) for one in deltas] == [("broken", ""), ("length", "ab")]
    assert (outgoing.aborts_by_engine[ENGINE], table.streams) == ([0], {})


def test_logits_that_are_not_finite_end_a_stream_for_good():
    [delta], aborts = feed(opened(), [0], last=Finish.NOT_FINITE)
    assert (delta.finish_reason, delta.token_ids, aborts) == ("broken", [], [])
