"""The heaviest request of each kind that the default limits allow, or a part of that size."""

import json
from collections.abc import Callable
from itertools import islice, product
from typing import NamedTuple

from harness.inputs.deep_grammars import SHAPES, chained_refs, chained_rules

CONTEXT = 131072
_BODY = 2**25 - 500
_ENDLESS = {"prompt": "a", "max_tokens": 16000, "ignore_eos": True}


class Heavy(NamedTuple):
    # From the part of the full size to the body.
    make: Callable[[float], dict | bytes]
    route: str = "/v1/completions"
    # For one that would run for long: its client hangs up after this.
    seconds: float | None = None

    def body(self, part: float) -> bytes:
        made = self.make(part)
        return made if isinstance(made, bytes) else json.dumps(made).encode()


def _ignored(item: bytes, size: float) -> bytes:
    return b'{"prompt": "a", "ignored": [%b0]}' % (item * int(size // len(item)))


def _structured(structure: dict, **fields: object) -> dict:
    return {"prompt": "a", "max_tokens": 4, "structured_outputs": structure} | fields


def _ids(count: float) -> list[int]:
    # No size is a prefix of another, or the prefix cache would answer.
    return [20 + (at * 7 + int(count)) % 4000 for at in range(int(count))]


def _catalogue(count: float) -> dict:
    numbers = islice(product(range(512), repeat=2), int(count))
    return _structured({"choice": [f"{first} {second}" for first, second in numbers]}, max_tokens=9)


def _required(count: int) -> dict:
    schema = SHAPES["optional properties"](count)["json"]
    closed = {"required": list(schema["properties"]), "additionalProperties": False}
    return _structured({"json": schema | closed})


def _repeated(part: float, tokens: int, n: int, **fields: object) -> dict:
    return {"prompt": _ids(tokens), "n": int(n * part), "max_tokens": 1} | fields


HEAVY = {
    "32 MiB of [],": Heavy(lambda part: _ignored(b"[],", _BODY * part)),
    "128 KiB of messages": Heavy(
        lambda part: {"messages": [{"role": "user"}] * int(7000 * part)}, "/tokenize"
    ),
    "32 MiB of 1000,": Heavy(lambda part: _ignored(b"1000,", _BODY * part)),
    "2 MB of text to tokenize": Heavy(
        lambda part: {"prompt": "some words " * int(180_000 * part)}, "/tokenize"
    ),
    "130,000 messages to tokenize": Heavy(
        lambda part: {"messages": [{"role": "user", "content": "a"}] * int(130_000 * part)},
        "/tokenize",
    ),
    "10,000 chained $refs": Heavy(lambda part: _structured(chained_refs(int(10_000 * part)))),
    "30,000 chained rules": Heavy(lambda part: _structured(chained_rules(int(30_000 * part)))),
    "490 optional properties": Heavy(
        lambda part: _structured(SHAPES["optional properties"](int(490 * part)))
    ),
    "10,000 required properties": Heavy(lambda part: _required(int(10_000 * part))),
    "a choice of 262,144": Heavy(lambda part: _catalogue(2**18 * part)),
    "a bias for 1,024 prompts": Heavy(
        lambda part: {
            "prompt": ["a"] * int(1024 * part),
            "max_tokens": 1,
            "logit_bias": dict.fromkeys(range(4096), 1),
        }
    ),
    "256 MiB of prompt ids": Heavy(
        lambda part: _repeated(part, 2300, 16384, return_token_ids=True)
    ),
    "256 MiB of echo": Heavy(
        lambda part: _repeated(part, 0, 16384, echo=True, prompt="some words " * 1460)
    ),
    "the same, streamed": Heavy(
        lambda part: _repeated(part, 0, 16384, echo=True, prompt="some words " * 1460, stream=True)
    ),
    "a million prompt scores": Heavy(
        lambda part: {
            "prompt": [_ids(4900)] * int(10 * part),
            "max_tokens": 1,
            "prompt_logprobs": 20,
        }
    ),
    "256 MiB of output scores": Heavy(
        lambda part: _ENDLESS | {"n": int(120 * part), "max_tokens": 1000, "logprobs": 20}
    ),
    "1,024 beams of 256 tokens": Heavy(
        lambda part: (
            _ENDLESS
            | {"use_beam_search": True, "n": int(1024 * part), "max_tokens": 256, "logprobs": 0}
        )
    ),
    "a prompt of 100,000 tokens": Heavy(
        lambda part: {"prompt": _ids(100_000 * part), "max_tokens": 1}
    ),
    "n 16,384, endless": Heavy(lambda _: _ENDLESS | {"n": 16384, "ignore_eos": False}, seconds=8),
    "an ambiguous grammar, n 64": Heavy(
        lambda _: _structured(SHAPES["ambiguous"](0), n=64, max_tokens=9000, logit_bias={2: -100}),
        seconds=20,
    ),
}
