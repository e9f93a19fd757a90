"""An OpenTelemetry collector on loopback, which takes spans by gRPC and by HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = {"traceparent": f"00-{TRACE}-{CALLER}-01"}


class Span(NamedTuple):
    name: str
    trace: str
    id: str
    parent: str
    began: float
    ended: float
    is_error: bool
    # With those of its resource.
    attributes: dict


def _value(any_value):
    value = getattr(any_value, kind := any_value.WhichOneof("value"))
    return list(map(_value, value.values)) if kind == "array_value" else value


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                collector.Export(messages.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.endpoints = {
            "grpc": f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}",
            "http/protobuf": f"http://127.0.0.1:{self._http.server_port}/v1/traces",
        }

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, _):
        self.spans += [
            Span(
                span.name,
                *(one.hex() for one in (span.trace_id, span.span_id, span.parent_span_id)),
                *(one / 1e9 for one in (span.start_time_unix_nano, span.end_time_unix_nano)),
                span.status.code == span.status.STATUS_CODE_ERROR,
                {one.key: _value(one.value) for one in (*of.resource.attributes, *span.attributes)},
            )
            for of in request.resource_spans
            for scope in of.scope_spans
            for span in scope.spans
        ]
        return messages.ExportTraceServiceResponse()

    def request_and_stages(self, trace=TRACE):
        """The request's span, and its children in order. Both must be under the caller's."""
        spans = [span for span in self.spans if span.trace == trace]
        [request] = [span for span in spans if span.name == "llm_request"]
        stages = sorted((span for span in spans if span is not request), key=lambda one: one.began)
        assert request.parent == CALLER
        assert {stage.parent for stage in stages} <= {request.id}
        times = [request.began, *(time for one in stages for time in (one.began, one.ended))]
        assert [*times, request.ended] == sorted([*times, request.ended])
        return request, stages
