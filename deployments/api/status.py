"""The data of the status page: what an ingress replica adds to it, and what each key may see."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from deployments.api.exchange import Exchange
from deployments.api.keys import Key
from deployments.api.served import ServedModel
from deployments.metrics.catalogue import ModelKey
from deployments.metrics.overview import (
    FIRST_TOKEN,
    OpenRequestRow,
    Overview,
    Replica,
    quantile,
)

_REQUESTS_LISTED, _RECENT_POINTS = 10, 5
# A lost replica is part of the verdict for so long, and a first token is slow past the second.
_NEWS_S, _SLOW_S = 300.0, 5.0
_LOSSES = {"died": "died", "froze": "froze", "failed": "failed", "failed_start": "failed to start"}


def oldest_requests(exchanges: Iterable[Exchange]) -> list[OpenRequestRow]:
    """They must be in order of arrival. Each key has its own few, as it may see no others."""
    now, counts, rows = time.monotonic(), Counter[str](), []
    for exchange in exchanges:
        counts[exchange.key.name] += 1
        if counts[exchange.key.name] <= _REQUESTS_LISTED:
            in_flight = exchange.in_flight
            row = OpenRequestRow(
                id=exchange.id,
                client_id=exchange.client_id,
                key=exchange.key.name,
                model=exchange.model.config.label if exchange.model else None,
                phase=_phase(exchange),
                age_s=now - exchange.arrived_at,
                prompt_tokens=in_flight.prompt_tokens if in_flight else None,
                output_tokens=in_flight.output_tokens if in_flight else None,
            )
            rows.append(row)
    return rows


def _phase(exchange: Exchange) -> str:
    if (request := exchange.in_flight) is None:
        has_no_engine = exchange.model and not exchange.model.dispatcher.ready
        return "waiting for an engine" if has_no_engine else "being read"
    if not request.load:
        return "being sent"
    if not request.assignment:
        return "moving to another replica" if request.attempts else "in line"
    if request.claim.beams:
        return "beam search"
    return "decoding" if request.has_started else "queued or prefilling"


def status_for(key: Key, overview: Overview, served: Sequence[ServedModel]) -> dict[str, Any]:
    models = [_model(key, overview, model) for model in served]
    models = [model for model in models if model["may_use"] or model["adapters"]]
    if not key.is_admin:
        overview = _narrowed(overview, key, {model["label"] for model in models})
    requests = sorted(overview.oldest_requests, key=lambda row: -row.age_s)
    return {
        "at": overview.at,
        "since": overview.since,
        "key": {"name": key.name, "is_admin": key.is_admin},
        "problems": [
            {"severity": severity, "text": text}
            for severity, text in sorted(_problems(overview, models))
        ],
        "models": models,
        "replicas": list(map(_replica, overview.replicas)),
        "starting": overview.starting,
        "requests": [row._asdict() for row in requests[:_REQUESTS_LISTED]],
        "usage": [row for row in _usage(overview) if key.is_admin or row["key"] == key.name],
        "events": [
            event._asdict() | {"model": overview.model_of.get(event.deployment)}
            for event in reversed(overview.events)
        ],
    }


def _narrowed(overview: Overview, key: Key, labels: set[str]) -> Overview:
    """To one team's requests and models. Causes and hosts go too, as they tell of the machines."""
    owners = {None, *labels}
    seen = {deployment for deployment, model in overview.model_of.items() if model in owners}
    return overview._replace(
        last_minute={name: n for name, n in overview.last_minute.items() if name[0] in owners},
        replicas=[one._replace(process="") for one in overview.replicas if one.deployment in seen],
        starting={name: count for name, count in overview.starting.items() if name in seen},
        troubles=dict.fromkeys(overview.troubles.keys() & seen, ""),
        events=[one._replace(detail="") for one in overview.events if one.deployment in seen],
        oldest_requests=[row for row in overview.oldest_requests if row.key == key.name],
    )


def _model(key: Key, overview: Overview, model: ServedModel) -> dict[str, Any]:
    """Each version has an entry of its own."""
    card, points = model.card, overview.points.get(model.config.label, [])
    return {
        "label": model.config.label,
        "name": card.name,
        "version": model.version,
        "share": model.share,
        "root": model.config.model,
        "may_use": key.may_use(*model.config.model_names),
        "adapters": list(filter(key.may_use, model.adapters.names)),
        "takes": "embeddings" if card.embedding else "chat" if card.has_chat_template else "text",
        "state": _state(model, is_awaited=bool(points and points[-1]["waiting"])),
        "points": points,
    }


def _state(model: ServedModel, is_awaited: bool) -> str:
    if model.dispatcher.ready:
        return "serving"
    if not any(version.dispatcher.can_answer for version in model.versions):
        return "down"
    if model.dispatcher.has_failed:
        return "failed_start"
    if not model.dispatcher.can_answer:
        return "no_engine"
    return "waking" if is_awaited else "asleep"


def _replica(replica: Replica) -> dict[str, Any]:
    level = replica.levels.get

    def share(part: tuple[str, str], whole: tuple[str, str]) -> float | None:
        return level(part, 0) / size if (size := level(whole)) else None

    return {
        "deployment": replica.deployment,
        "process": replica.process,
        "state": replica.state,
        "load": replica.load,
        "running": level(("vllm:num_requests_running", ""), level(("rayloom:open_requests", ""))),
        "waiting": level(("vllm:num_requests_waiting", "")),
        "kv_used": share(("rayloom:kv_blocks_used", ""), ("rayloom:kv_blocks", "")),
        "host_kv_used": share(
            ("rayloom:kv_tier_bytes", "host"), ("rayloom:kv_tier_capacity_bytes", "host")
        ),
    }


def _usage(overview: Overview) -> list[dict[str, Any]]:
    total, recent = _usage_by_key(overview.totals), _usage_by_key(overview.last_minute)
    return [
        {
            "key": name,
            "open": overview.open_by_key[name],
            "total": total[name],
            "last_minute": recent[name],
        }
        for name in sorted({*total, *overview.open_by_key})
    ]


def _usage_by_key(counts: Mapping[ModelKey, float]) -> dict[str, dict[str, float]]:
    fields = "requests", "refused", "failed", "prompt", "output"
    usage: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(fields, 0))
    for (_, (metric, labels)), count in counts.items():
        name, _, label = str(labels).partition(",")
        if metric == "rayloom:key_tokens":
            usage[name][label] += count
        elif metric == "rayloom:key_requests":
            usage[name]["requests"] += count
            usage[name]["refused"] += count * (label == "429")
            usage[name]["failed"] += count * label.startswith("5")
    return usage


def _stands_still(point: dict[str, Any]) -> bool:
    has_work = point["running"] or point["waiting"]
    return bool(has_work) and not (point["output_tokens"] or point["requests"])


def _problems(overview: Overview, models: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for model in models:
        name, points = model["label"], model["points"][-_RECENT_POINTS:]
        if model["state"] == "down":
            yield "critical", f"{name} lacks an engine or a postprocess replica, so requests wait."
        elif model["state"] == "no_engine":
            yield "warning", f"{name} has no engine, so its requests go to another version."
        elif model["state"] == "failed_start":
            yield "warning", f"{name} has no engine, as the last one failed to start."
        elif len(points) == _RECENT_POINTS and all(map(_stands_still, points)):
            yield "warning", f"{name} has had requests for some seconds, and gives no output."
        recent = {key: n for (of, key), n in overview.last_minute.items() if of == name}
        if (first_token_s := quantile(recent, FIRST_TOKEN, 0.95) or 0) > _SLOW_S:
            yield "warning", f"{name} is slow: its p95 first token takes {first_token_s:.0f} s."
        # Without a queue, a 429 is a key that is held to its limit, which is as it should be.
        if any(point["refused"] and point["waiting"] for point in points):
            yield "warning", f"{name} has a queue, and requests are being refused with a 429."
    failed = 0.0
    for (of, (metric, label)), count in overview.last_minute.items():
        if metric == "rayloom:engine_fallbacks" and count:
            yield "warning", f"An engine of {of} runs without {label}, and so is slower."
        if metric == "rayloom:request_errors" and str(label).startswith("5"):
            failed += count
    if failed:
        yield "warning", f"Requests that failed with a 5xx in the last minute: {failed:.0f}."
    for deployment, cause in overview.troubles.items():
        yield "warning", f"{deployment} is short of replicas. {cause}".strip()
    for replica in overview.replicas:
        if replica.state == "silent":
            yield "warning", f"A replica of {replica.deployment} does not answer."
    losses = Counter(
        (event.deployment, _LOSSES[event.kind])
        for event in overview.events
        if event.kind in _LOSSES and overview.at - event.at < _NEWS_S
    )
    for (deployment, fate), count in losses.items():
        replicas = "A replica" if count == 1 else f"{count} replicas"
        yield "warning", f"{replicas} of {deployment} {fate} in the last five minutes."
