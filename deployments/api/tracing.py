"""Sends OpenTelemetry spans. The request's own span has vLLM's name and attributes.

They are all made once the request is over, from its `Exchange`. So an engine never calls
OpenTelemetry, and every time is on this process's clock.
"""

import logging
import time
from collections.abc import Iterator
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from deployments.api.exchange import Exchange
from deployments.config import otlp_protocol
from deployments.log import include_in_log
from deployments.transport.generation import InFlightGeneration
from deployments.transport.in_flight import Attempt

# Its name, and when it began and ended.
_Stage = tuple[str, float, float]


class Tracing:
    def __init__(self, endpoint: str) -> None:
        # Its errors say such things as that the collector cannot be reached.
        include_in_log("opentelemetry", logging.ERROR)
        resource = Resource.create({SERVICE_NAME: "rayloom"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        # It sends from a thread, and drops spans when its queue is full.
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("rayloom")

    def trace(self, exchange: Exchange) -> None:
        epoch = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        client_id = exchange.client_id
        ids = {"http.request.header.x-request-id": [client_id]} if client_id else {}
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(exchange.http.headers),
            SpanKind.SERVER,
            ids,
            start_time=nanoseconds(exchange.arrived_at),
        )
        if not span.is_recording():
            return
        attempts = exchange.in_flight.attempts if exchange.in_flight else ()
        stages = [stage for attempt in attempts for stage in _stages(attempt)]
        span.set_attributes(_attributes(exchange, stages))
        if exchange.status >= 500:
            span.set_status(StatusCode.ERROR)
        inside = set_span_in_context(span)
        for name, began, ended in stages:
            stage = self._tracer.start_span(
                name, inside, attributes=ids, start_time=nanoseconds(began)
            )
            stage.end(nanoseconds(ended))
        span.end(nanoseconds(exchange.ended_at))

    def flush(self) -> None:
        self._provider.force_flush()


def _exporter(endpoint: str) -> SpanExporter:
    if otlp_protocol() == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(endpoint)


def _stages(attempt: Attempt) -> Iterator[_Stage]:
    """An engine tells its times with the first output. Until then, all counts as the queue."""
    began, ended = attempt.began_at, attempt.ended_at
    if attempt.queue_s is None:
        yield "queue", began, ended
        return
    admitted = began + attempt.queue_s
    prefilled = ended if attempt.prefill_s is None else admitted + attempt.prefill_s
    yield "queue", began, admitted
    yield "prefill", admitted, prefilled
    if attempt.prefill_s is not None:
        yield "decode", prefilled, ended


def _attributes(exchange: Exchange, stages: list[_Stage]) -> dict[str, Any]:
    found: dict[str, Any] = {
        "http.route": exchange.route.path,
        "http.response.status_code": exchange.status,
        "gen_ai.request.id": exchange.id,
        "rayloom.key": exchange.key.name or None,
        "gen_ai.response.model": exchange.served_name,
        "openai.response.system_fingerprint": exchange.version,
        "gen_ai.latency.e2e": exchange.ended_at - exchange.arrived_at,
    }
    if in_flight := exchange.in_flight:
        seconds = dict.fromkeys(("queue", "prefill", "decode"), 0.0)
        for name, began, ended in stages:
            seconds[name] += ended - began
        first = in_flight.first_output_at
        found |= {
            "gen_ai.usage.prompt_tokens": in_flight.prompt_tokens,
            "gen_ai.usage.completion_tokens": in_flight.output_tokens,
            "gen_ai.latency.time_to_first_token": first and first - exchange.arrived_at,
            "gen_ai.latency.time_in_queue": seconds["queue"],
            "gen_ai.latency.time_in_model_prefill": seconds["prefill"],
            "gen_ai.latency.time_in_model_decode": seconds["decode"],
            "gen_ai.latency.time_in_model_inference": seconds["prefill"] + seconds["decode"],
        }
    if isinstance(in_flight, InFlightGeneration):
        sampling = in_flight.job.prompts[0].sampling
        found |= {
            "gen_ai.request.n": in_flight.job.n,
            "gen_ai.request.max_tokens": sampling.max_tokens,
            "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p,
            "gen_ai.response.finish_reasons": sorted(in_flight.finish_reasons),
        }
    return {name: value for name, value in found.items() if value is not None}
