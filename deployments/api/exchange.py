"""One HTTP request and what is known of it so far, for its reply, its log line and its trace."""

import time
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request

from deployments.api.keys import ANYONE, Key
from deployments.api.reading.versions import VERSION_HEADER
from deployments.api.replies.reply import Reply
from deployments.api.routes import Route
from deployments.api.served import ServedModel
from deployments.transport.in_flight import InFlightRequest
from engine.messages import Adapter

_LONGEST_ID = 200


def client_id_of(http: Request) -> str | None:
    """Serve makes one up for a client that has sent none, and returns it with the reply."""
    given = http.headers.get("x-request-id", "")
    return given.encode("latin-1").decode(errors="replace")[:_LONGEST_ID] or None


@dataclass(slots=True, eq=False)
class Exchange:
    route: Route
    http: Request
    id: str
    arrived_at: float = field(default_factory=time.monotonic)
    ended_at: float = 0.0
    key: Key = ANYONE
    model: ServedModel | None = None
    # None while it waits for whichever version is ready first.
    version: str | None = None
    adapter: Adapter | None = None
    reply: Reply | None = None
    in_flight: InFlightRequest[Any] | None = None
    # This is what nginx and Serve call a request whose client left before its end. An error in the
    # middle of a stream counts too, though its client has had a 200.
    status: int = 499

    @property
    def served_name(self) -> str | None:
        served = self.adapter or (self.model and self.model.card)
        return served.name if served else None

    @property
    def client_id(self) -> str | None:
        return client_id_of(self.http)

    @property
    def label(self) -> str:
        return f"{self.id} (x-request-id {self.client_id!r})" if self.client_id else self.id

    @property
    def version_header(self) -> dict[str, str]:
        return {VERSION_HEADER: self.version} if self.version else {}

    def log_line(self) -> str:
        """It has no text that the client sent, but for its id."""
        parts = [f"{self.status} from {self.route.path} in {self.ended_at - self.arrived_at:.3f} s"]
        if self.key.name:
            parts.append(f"key {self.key.name}")
        if name := self.served_name:
            parts.append(f"model {name!r}")
        if self.version:
            parts.append(f"version {self.version}")
        if in_flight := self.in_flight:
            parts += f"{in_flight.prompt_tokens} tokens in", f"{in_flight.output_tokens} out"
            if in_flight.first_output_at:
                parts.append(f"first after {in_flight.first_output_at - self.arrived_at:.3f} s")
            if in_flight.finish_reasons:
                parts.append(f"finished by {' and '.join(sorted(in_flight.finish_reasons))}")
        return f"Request {self.label}: {', '.join(parts)}."
