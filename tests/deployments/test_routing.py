from collections import Counter
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from deployments.transport import contents, routing
from deployments.transport.contents import Changes, Contents, Holdings
from deployments.transport.routing import Needs

HASHES = [b"%d" % block for block in range(250)]
NEEDS = Needs(HASHES, 16)
HOLDINGS, _places = Holdings(), count()


def engine(blocks=0, load=0, queued_tokens=0, others=()):
    HOLDINGS.update(bit := 1 << next(_places), Changes(1, [*HASHES[:blocks], *others], []))
    return SimpleNamespace(load=load, queued_tokens=queued_tokens, num_slots=128, bit=bit)


def choose(candidates, needs, sources=()):
    return routing.choose(candidates, needs, HOLDINGS, sources)


_SOME = st.lists(st.sampled_from(HASHES[:9]))


@given(st.lists(st.tuples(st.sampled_from([1, 2, 2**70]), _SOME, st.none() | _SOME)))
def test_the_shared_index_tells_what_a_copy_for_each_engine_would(updates):
    holdings, copies = Holdings(), {}
    for bit, gained, lost in updates:
        holdings.update(bit, changes := Changes(1, gained, lost))
        changes.apply_to(copies.setdefault(bit, set()))
        longest = {bit: max(map(HASHES.index, keys)) + 1 for bit, keys in copies.items() if keys}
        assert holdings.longest(HASHES[:9]) == longest
    for bit in copies:
        holdings.forget(bit)
    assert not holdings._holders


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["gain", "lose", "tell"]))))
def test_a_copy_equals_the_contents_however_much_it_has_missed(events):
    with patch.object(contents, "_CHANGES_KEPT", 4):
        truth, held = Contents(), Counter()
    copies, versions = [set(), set()], [0, 0]
    for key, event in events:
        if event == "tell":
            changes = truth.since(versions[key % 2])
            changes.apply_to(copies[key % 2])
            versions[key % 2] = changes.version
            assert copies[key % 2] == set(+held)
        elif event == "gain" or held[key]:
            truth.change(key, by := 1 if event == "gain" else -1)
            held[key] += by


def test_a_prefix_that_was_lost_or_never_came_attracts_nothing(monkeypatch):
    monkeypatch.setattr(contents, "_EXPECTED_S", 0)
    (holdings := Holdings()).update(1, Changes(1, HASHES[:100], []))
    holdings.expect(1, HASHES)
    holdings.update(1, Changes(2, [], HASHES[40:]))
    assert holdings.longest(HASHES) == {1: 250}
    holdings.update(1, Changes(2, [], []))
    assert holdings.longest(HASHES) == {1: 40}


def test_a_state_or_a_window_needs_no_page_of_the_start():
    assert choose([engine(others=[HASHES[99]])], NEEDS).cached_tokens == 1600


def test_a_prefix_outweighs_a_short_queue_and_not_a_long_one():
    stranger, familiar = engine(2), engine(250, load=3, queued_tokens=3000)
    assert choose([stranger, familiar], NEEDS) == (familiar, None, 4000)
    familiar.queued_tokens = 40_000
    assert choose([stranger, familiar], NEEDS) == (stranger, None, 32)


def test_a_popular_prefix_spreads_and_sooner_if_it_can_be_fetched():
    def load_at_which_it_spreads(can_fetch):
        stranger, familiar = engines = [engine(), engine(250)]
        while (route := choose(engines, NEEDS, engines * can_fetch)).engine is familiar:
            familiar.load += 1
        assert route == ((stranger, familiar, 4000) if can_fetch else (stranger, None, 0))
        return familiar.load

    assert 4 < load_at_which_it_spreads(True) < 16 < load_at_which_it_spreads(False) < 128


def test_an_engine_that_takes_no_work_is_a_source_but_not_of_a_few_blocks():
    leaving, staying = engine(250), engine(100)
    assert choose([staying], NEEDS, [leaving, staying]) == (staying, leaving, 4000)
    assert choose([near := engine(247)], NEEDS, [leaving, near]).source is None


def test_with_no_prefix_known_the_lightest_is_chosen():
    engines = [engine(load=3), engine(load=2), engine(load=2)]
    assert choose(engines, NEEDS).engine is engines[1]


def test_a_short_prompt_goes_where_its_adapter_is_loaded():
    engines = [engine(others=[b"theirs"]), engine(load=2, others=[b"ours"])]
    assert choose(engines, Needs(adapters=[b"ours"])).engine is engines[1]
