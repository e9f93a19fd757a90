"""The public names of this checkout. `python -m tests.releases.surface` prints them as JSON."""

import contextlib
import inspect
import io
import json
import re

import rayloom
from deployments import cli
from deployments.api.routes import ROUTES
from deployments.config import Config
from deployments.metrics.catalogue import METRICS

COMMANDS = ("serve", "chat", "run-batch", "bench serve", "bench sweep", "bench plot")


def routes():
    # Starlette answers HEAD wherever it answers GET.
    methods = {"GET": ("GET", "HEAD"), "POST": ("POST",)}
    return [f"{method} {path}" for path, one in ROUTES.items() for method in methods[one.method]]


def fields(path):
    return ROUTES[path].body.model_fields


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as manual, contextlib.suppress(SystemExit):
        cli.make_parser().parse_args([*command.split(), "--help"])
    usage, _ = manual.getvalue().split("\n\n", 1)
    short_or_long = re.findall(r"^  (?:-\w[^,\n]*, )?(--[\w-]+)", manual.getvalue(), re.MULTILINE)
    return [*re.findall(r"[\[ ](--?[a-z][\w-]*)", usage), *short_or_long]


def metrics():
    return [
        f"{metric.kind} {name}" + (f" by {metric.label}" if metric.label else "")
        for name, metric in METRICS.items()
    ]


def python_names(name, value):
    """Its own, and those of its members and its arguments."""
    yield name
    if inspect.isfunction(value):
        yield from (f"{name}({one})" for one in inspect.signature(value).parameters)
    elif inspect.isclass(value):
        members = {*dir(value), *getattr(value, "__annotations__", ())}
        for member in members - {*dir(dict), *dir(Exception), "read", "followed_by"}:
            if not member.startswith("_"):
                yield from python_names(f"{name}.{member}", getattr(value, member, None))


def package():
    found = {name: getattr(rayloom, name) for name in rayloom.__all__}
    found |= {f"data.{name}": getattr(rayloom.data, name) for name in ("generate", "embed")}
    return [name for item in found.items() for name in python_names(*item)]


def public_names():
    names = {
        "routes": routes(),
        "completion fields": fields("/v1/completions"),
        "chat fields": fields("/v1/chat/completions"),
        "response fields": fields("/v1/responses"),
        "message fields": fields("/v1/messages"),
        "embedding fields": fields("/v1/embeddings"),
        "config keys": Config.model_fields,
        "metrics": metrics(),
        "python": package(),
    }
    names |= {f"flags of {command}": flags(command) for command in COMMANDS}
    return {kind: sorted(set(found)) for kind, found in names.items()}


if __name__ == "__main__":
    print(json.dumps(public_names(), indent=1))
