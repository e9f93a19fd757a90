"""Requests that between them take every path of a step."""

import numpy as np

from engine.messages import Constraint, SearchParams
from harness.engine.catalogues import allowed_items
from harness.engine.driving import random_prompts, request

_PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {3: 1.0}}
_ENDINGS = {"min_tokens": 2, "stop_token_ids": (7,)}
_CONSTRAINED = {"constraint": Constraint(ending=7, bad_words=(b"5",))}
# Its first, third and last levels have only one token.
_CODES = [[5, a, 6, b, 8] for a in range(10, 50) for b in range(60, 70)]
_NORMALIZED = {"constraint": Constraint(items=allowed_items(_CODES, is_normalized=True))}
_OF_A_SUBSET = {"constraint": Constraint(items=allowed_items(_CODES, range(200), [3, 4]))}
# The length of each one's prompt, and its other fields.
_KINDS = [
    (1, {}),
    (3000, {"n": 3, "temperature": 1, "top_p": 0.9, "top_k": 50} | _PENALTIES | _ENDINGS),
    (9, {"temperature": 1, "top_p": 0.9}),
    (7000, {"allowed_token_ids": np.array([0, 9])}),
    (300, {"logprobs": 2, "prompt_logprobs": 1}),
    (20, _CONSTRAINED),
    (500, {"search": SearchParams(30, 2)} | _PENALTIES | _ENDINGS),
    (21, {"search": SearchParams(300)} | _CONSTRAINED),
    (22, {"search": SearchParams(20), "max_tokens": 5} | _NORMALIZED),
    (23, {"search": SearchParams(20, 1), "max_tokens": 5} | _NORMALIZED | _PENALTIES),
    (24, {"search": SearchParams(20), "max_tokens": 5} | _OF_A_SUBSET),
]


def token_bytes(vocabulary):
    return [b"%d" % token for token in range(vocabulary)]


def run_every_kind(engine, adapter=None, max_tokens=3):
    """Each alone, and then all together. Returns how many steps gave a batch.

    Every other one has the adapter.
    """
    prompts, steps = random_prompts([length for length, _ in _KINDS]), 0
    jobs = [(prompt, fields) for prompt, (_, fields) in zip(prompts, _KINDS, strict=True)]
    for together in [*([job] for job in jobs), jobs]:
        for number, (prompt, fields) in enumerate(together):
            own = None if number % 2 else adapter
            fields = {"max_tokens": max_tokens} | fields
            engine.receive(request(prompt, first_id=10 * number, adapter=own, **fields))
        while not engine.idle:
            steps += bool(engine.step())
    assert not engine.scheduler.sequences
    return steps
