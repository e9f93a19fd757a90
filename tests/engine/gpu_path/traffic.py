"""Requests that between them take every path of a step."""

import numpy as np

from engine.messages import Constraint, SearchParams
from harness.engine.driving import random_prompts, request

_PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {3: 1.0}}
_ENDINGS = {"min_tokens": 2, "stop_token_ids": (7,)}
_CONSTRAINED = {"constraint": Constraint(ending=7, bad_words=(b"5",))}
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
            engine.receive(request(prompt, max_tokens, first_id=10 * number, adapter=own, **fields))
        while not engine.idle:
            steps += bool(engine.step())
    assert not engine.scheduler.sequences
    return steps
