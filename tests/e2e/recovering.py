"""Requests of every kind that must come through the death of a process unchanged."""

import contextlib

import psutil

from harness.serving.load import completion, in_background, run_users
from harness.serving.server import wait_until

SECRET = "a prompt that must stay out of the log"
SEEDED = {"temperature": 1, "seed": 7}
# Random tokens often end inside a character, and often look like the start of these stops.
BODIES = [
    completion(SECRET, 900, return_token_ids=True),
    completion([9, 8, 7], 900, stop=[" the end", "e" * 9, "s t!"], min_tokens=20),
    completion([[5], [6, 7]], 900, n=2, return_token_ids=True, **SEEDED),
    completion([4], 900, allowed_token_ids=list(range(100, 260)), presence_penalty=1, **SEEDED),
    completion([3] * 40, 900, repetition_penalty=1.3, stream=False),
    completion([2, 3], 600, n=3, use_beam_search=True, return_token_ids=True),
]


def undisturbed_answers(server, reference, users):
    outcomes = run_users(server.url, BODIES, users)
    assert [one.error for one in outcomes] == [None] * len(BODIES)
    assert outcomes[0].token_ids[0] == reference.greedy(reference.tokenizer.encode(SECRET), 900)
    return [one.answer for one in outcomes]


@contextlib.contextmanager
def in_mid_stream(server, undisturbed):
    """The streams are under way when the block runs, and must end as if nothing had happened."""
    recoveries = server.metric("rayloom:recoveries_total")
    with in_background(server.url, BODIES, len(BODIES)) as outcomes:
        wait_until(lambda: sum(len(one.texts.get(0, "")) > 20 for one in outcomes) == 4)
        yield
    assert [one.error for one in outcomes] == [None] * len(BODIES)
    assert [one.answer for one in outcomes] == undisturbed
    wait_until(lambda: server.metric("rayloom:recoveries_total") > recoveries, 10)
    server.wait_until_idle()


def busiest(actors, work):
    return psutil.Process(max(actors, key=lambda actor: actor[work])["pid"])
