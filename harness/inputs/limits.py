"""A request just past each default limit, and a cap on the memory that refusing it may take."""

import json
import resource

MEMORY_ALLOWANCE = 2**30
_COMPLETE, _CHAT = "/v1/completions", "/v1/chat/completions"


def over_the_limits():
    """Name, route, body and what the refusal says."""
    room, hello = 2**25 - 200, [{"role": "user", "content": "Hello"}]
    cases = [
        ("depth", _COMPLETE, b'{"a":' + b"[" * room, "nests deeper"),
        ("prompt text", _COMPLETE, {"prompt": "a " * (room // 2)}, "maximum context length"),
        ("prompt ids", _COMPLETE, {"prompt": [1] * (room // 3)}, "maximum context length"),
        ("prompts", _COMPLETE, {"prompt": ["a"] * 1025}, "1024 prompts"),
        ("messages", _CHAT, {"messages": hello * 500_000}, "maximum context length"),
        ("choices", _COMPLETE, {"prompt": ["a", "b"], "n": 9000}, "limit of"),
        ("stops", _COMPLETE, {"prompt": "a", "stop": ["a"] * 10**6}, "at most 64"),
        ("logprobs", _COMPLETE, {"prompt": "a", "logprobs": -1}, "limit of 20"),
        (
            "tools",
            _CHAT,
            {"messages": hello, "tools": [{"function": {"name": "f"}}] * 10**5},
            "at most 1024",
        ),
    ]
    for name, structure, words in [
        ("catalogue", {"choice": list(map(str, range(2**18 + 1)))}, "limit of 262144 items"),
        ("schema", {"json": {"enum": list(range(300_000))}}, "limit of 1048576 bytes"),
    ]:
        cases.append((name, _COMPLETE, {"prompt": "a", "structured_outputs": structure}, words))
    return [
        (name, route, body if isinstance(body, bytes) else json.dumps(body).encode(), words)
        for name, route, body, words in cases
    ]


def cap_memory(process):
    limit = process.memory_info().data + MEMORY_ALLOWANCE
    _, hard_limit = process.rlimit(resource.RLIMIT_DATA)
    process.rlimit(resource.RLIMIT_DATA, (limit, hard_limit))
