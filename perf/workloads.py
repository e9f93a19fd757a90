"""The loads under which `perf.peers` compares two servers, and the targets against vLLM."""

import json
from dataclasses import dataclass, replace

from harness.models.text import SMOLLM
from perf.measuring import GREEDY_IDS

STOPS = json.dumps({"stop": ["\n\nUser:", "</answer>", "###", "Observation:"]})
SAMPLED_CHAT = f"--backend openai-chat --temperature 1 --top-p 0.9 --extra-body '{STOPS}'"
TOKENS, REQUESTS = "output_throughput", "request_throughput"
FIRST, SLOW_FIRST = "median_ttft_ms", "p99_ttft_ms"
PACE, WHOLE = "median_tpot_ms", "median_e2el_ms"


@dataclass(frozen=True, kw_only=True)
class Workload:
    users: int
    requests: int
    tokens_in: int
    tokens_out: int
    # How many times better than the peer each figure should be. None: it is only shown.
    targets: dict[str, float | None]
    flags: str = GREEDY_IDS


@dataclass(frozen=True, kw_only=True)
class Suite:
    """Workloads that share one start of each server."""

    # A model's name, or a key of `shapes.SHAPES`.
    model: str
    flags: str
    workloads: dict[str, Workload]


def _tokens(users, requests, lengths, targets, flags=GREEDY_IDS) -> Workload:
    tokens_in, tokens_out = lengths
    return Workload(
        users=users,
        requests=requests,
        tokens_in=tokens_in,
        tokens_out=tokens_out,
        targets=targets,
        flags=flags,
    )


def _search(*, width: int, users: int, requests: int, tokens: int, times: float) -> Workload:
    targets = {WHOLE if users == 1 else REQUESTS: times}
    return _tokens(users, requests, (512, tokens), targets, f"{GREEDY_IDS} --beam-width {width}")


_CPU_FLAGS = "--max-model-len 2048"
_CPU_BUSY = _tokens(32, 64, (64, 64), {TOKENS: 1.35})
CPU_SUITES = {
    "high-qps": Suite(
        model="one-layer",
        flags=f"{_CPU_FLAGS} --load-format dummy",
        workloads={
            "lone": _tokens(1, 50, (32, 16), {WHOLE: 1, FIRST: None}),
            "short": _tokens(256, 1024, (32, 16), {REQUESTS: 1.8}),
            "stream": _tokens(256, 256, (32, 200), {TOKENS: 1.6}),
        },
    ),
    "135m": Suite(
        model=SMOLLM,
        flags=_CPU_FLAGS,
        workloads={
            "single": _tokens(1, 3, (64, 64), {TOKENS: 1.6}),
            "busy": _CPU_BUSY,
            "chat-sampled": _tokens(32, 32, (64, 64), {TOKENS: 2.5}, SAMPLED_CHAT),
            "long-prompt": _tokens(2, 4, (1500, 16), {REQUESTS: 1.15}),
            "beam30": _search(width=30, users=1, requests=3, tokens=8, times=2.5),
            "beam128": _search(width=128, users=1, requests=2, tokens=8, times=3.5),
        },
    ),
    "135m-float32": Suite(
        model=SMOLLM,
        flags=f"{_CPU_FLAGS} --dtype float32",
        workloads={"busy": replace(_CPU_BUSY, targets={TOKENS: 1})},
    ),
    "1.7b": Suite(
        model="HuggingFaceTB/SmolLM2-1.7B-Instruct",
        flags=_CPU_FLAGS,
        workloads={
            "single": _tokens(1, 2, (32, 32), {TOKENS: 1}),
            "8-users": _tokens(8, 8, (32, 32), {TOKENS: 1.15}),
            "long-prompt": _tokens(1, 1, (1000, 1), {WHOLE: 1.15}),
        },
    ),
    "granite": Suite(
        model="ibm-granite/granite-3.1-1b-a400m-instruct",
        flags=_CPU_FLAGS,
        workloads={
            "single": _tokens(1, 2, (64, 64), {TOKENS: None}),
            "busy": replace(_CPU_BUSY, targets={TOKENS: 1}),
        },
    ),
}

_GPU_FLAGS = "--load-format dummy"
_CHAT = (220, 200)
_GPU_SINGLE = _tokens(1, 6, _CHAT, {PACE: 1, FIRST: None})
_GPU_BEAMS = {
    "beam30": _search(width=30, users=1, requests=8, tokens=8, times=5),
    "beam30-busy": _search(width=30, users=16, requests=64, tokens=8, times=10),
    "beam128": _search(width=128, users=1, requests=4, tokens=8, times=10),
    "beam4-long": _search(width=4, users=16, requests=32, tokens=64, times=5),
}
GPU_SUITES = {
    "135m": Suite(
        model="135m",
        flags=_GPU_FLAGS,
        workloads={
            "high-qps": _tokens(512, 6000, _CHAT, {TOKENS: 1.5}),
            "short": _tokens(512, 10_000, (32, 16), {REQUESTS: 1.5}),
        },
    ),
    "1b": Suite(
        model="1b",
        flags=_GPU_FLAGS,
        workloads={
            "single": _GPU_SINGLE,
            "high-qps": _tokens(512, 6000, _CHAT, {TOKENS: 1.2, SLOW_FIRST: 1}),
            "chat-sampled": _tokens(512, 3000, _CHAT, {TOKENS: 1.2, SLOW_FIRST: 1}, SAMPLED_CHAT),
            **{
                f"{users}-users": _tokens(users, max(4 * users, 32), _CHAT, {TOKENS: None})
                for users in (8, 64, 2048)
            },
            **_GPU_BEAMS,
        },
    ),
    "8b": Suite(
        model="8b",
        flags=_GPU_FLAGS,
        workloads={
            "single": _GPU_SINGLE,
            "high-qps": _tokens(256, 1024, _CHAT, {TOKENS: 1}),
            "long-prompt": _tokens(128, 256, (1024, 256), {TOKENS: 1}),
            **_GPU_BEAMS,
        },
    ),
}
