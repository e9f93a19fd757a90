from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deployments.transport import routing
from deployments.transport.routing import KnownPrefixes, choose, hash_prefixes, worth_remembering

TOKENS = np.random.default_rng(0).integers(0, 200_000, 5000).astype(np.int32)


def engine(load, *prompts):
    prefixes = KnownPrefixes()
    for prompt in prompts:
        prefixes.add(worth_remembering(hash_prefixes(prompt)))
    return SimpleNamespace(load=load, prefixes=prefixes)


@given(st.integers(1, 2500), st.integers(1, 2500))
def test_the_next_turn_finds_all_of_the_last_and_a_sibling_half_of_what_it_shares(shared, more):
    prefix_hashes = hash_prefixes(TOKENS[: shared + more])
    assert engine(0, TOKENS[:shared]).prefixes.longest(prefix_hashes) == shared // 16
    sibling = np.append(TOKENS[:shared], TOKENS[shared:][:more] + 1)
    assert shared // 16 / 2 <= engine(0, sibling).prefixes.longest(prefix_hashes) <= shared // 16


def test_a_prefix_outweighs_load_until_its_engine_is_overloaded():
    prefix_hashes, stranger = hash_prefixes(TOKENS[:200]), engine(40, TOKENS[:32])
    familiar = engine(54, TOKENS[:100])
    assert choose([stranger, familiar], prefix_hashes) is familiar
    familiar.load += 1
    assert choose([stranger, familiar], prefix_hashes) is stranger


def test_with_no_prefix_known_the_lightest_is_chosen():
    engines = [engine(3), engine(2), engine(2)]
    assert choose(engines, hash_prefixes(TOKENS)) is engines[1]


def test_the_least_recent_prefix_hashes_are_forgotten():
    known = KnownPrefixes()
    known.add([1, 2, 1])
    known.add(range(3, routing.PREFIXES_REMEMBERED + 2))
    assert (known.longest([1]), known.longest([2])) == (1, 0)
