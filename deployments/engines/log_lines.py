"""What an engine says in the log: a summary once it is ready, and its traffic from then on."""

from collections import Counter
from typing import NamedTuple

from engine.progress import gib
from engine.snapshot import EngineSnapshot, EngineSummary

TRAFFIC_PERIOD_S = 10.0


class ModelLabel(NamedTuple):
    """What an engine is told of its model, for the log alone."""

    name: str
    # Empty for a model that gives embeddings.
    tool_format: str = ""


def summary_lines(label: ModelLabel, pid: int, summary: EngineSummary, seconds: float) -> str:
    context = f"{summary.max_model_len:,} tokens"
    rows = {
        "Device": summary.device,
        "dtype": summary.dtype,
        "Weights": gib(summary.weight_bytes),
        "Context": context,
    }
    if summary.kv_tokens:
        fitting = summary.full_length_requests
        requests = f"{fitting:,} request{'s' * (fitting != 1)}"
        rows["KV cache"] = f"{summary.kv_tokens:,} tokens, enough for {requests} of {context}"
    if summary.host_tier_bytes:
        rows["KV on host"] = gib(summary.host_tier_bytes)
    if label.tool_format:
        rows["Tool calls"] = label.tool_format
    heading = f"Engine {pid} of {label.name} is ready after {seconds:.0f} s."
    return "\n".join([heading, *(f"  {name:<12}{value}" for name, value in rows.items())])


def traffic_line(before: EngineSnapshot, now: EngineSnapshot, seconds: float) -> str | None:
    """Gives None if the engine has had nothing to do between the two."""
    gained = Counter(now.counters) - Counter(before.counters)
    if not (gained or now.num_running or now.num_waiting):
        return None
    queue = [f"{now.num_running} running", f"{now.num_waiting} waiting"]
    if not now.kv_blocks:
        return ", ".join([f"{gained['embedded_inputs'] / seconds:.1f} inputs/s", *queue])
    parts = [
        f"{gained['prefilled_tokens'] / seconds:.1f} prompt tokens/s",
        f"{gained['generated_tokens'] / seconds:.1f} output tokens/s",
        *queue,
        f"KV cache {now.kv_blocks_used / now.kv_blocks:.1%} used",
    ]
    for name, part, whole in (
        ("prefix cache hits", "prefix_cache_hits", "prefix_cache_queries"),
        ("draft tokens accepted", "accepted_tokens", "draft_tokens"),
    ):
        if gained[whole]:
            parts.append(f"{name} {gained[part] / gained[whole]:.1%}")
    if gained["preemptions"]:
        parts.append(f"{gained['preemptions']} preempted")
    return ", ".join(parts)
