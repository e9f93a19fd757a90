"""`rayloom chat`: a streaming chat in the terminal, for trying a server."""

import contextlib
import json
import os
import re
import sys
import urllib.error
import urllib.request
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

# A model's text must not steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ServerError(OSError):
    pass


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="Default: %(default)s.")
    parser.add_argument("--model-name", help="Default: the first that the server lists.")
    parser.add_argument("--api-key", help="Default: OPENAI_API_KEY.")
    parser.add_argument("--system-prompt", help="The chat's first message.")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="Answer this, and exit.")


def chat(options: Namespace) -> int:
    if not options.url.startswith(("http://", "https://")):
        raise ServerError("--url must look like http://127.0.0.1:8000/v1")
    if not (model := options.model_name):
        with _open(options, "models") as listing:
            model = json.load(listing)["data"][0]["id"]
    system = {"role": "system", "content": options.system_prompt}
    history, status = [system] if options.system_prompt else [], 0
    for line in [options.quick] if options.quick else _lines(model):
        question = {"role": "user", "content": line}
        try:
            answer = _stream(options, {"model": model, "messages": [*history, question]})
        except ServerError as error:
            print(f"rayloom: {error}", file=sys.stderr)
            status = 1
        else:
            history += question, {"role": "assistant", "content": answer}
    return status


def _lines(model: str) -> Iterator[str]:
    if typed := sys.stdin.isatty():
        import readline  # noqa: F401 - loading it gives `input` line editing

        print(f"Chatting with {_shown(model)}. Ctrl-C cuts an answer short, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " * typed).strip():
                yield line


def _stream(options: Namespace, body: dict[str, Any]) -> str:
    pieces = []
    with (
        _open(options, "chat/completions", body | {"stream": True}) as events,
        contextlib.suppress(KeyboardInterrupt),
    ):
        for line in events:
            if line.startswith(b"data: {"):
                if "error" in (chunk := json.loads(line[6:])):
                    raise ServerError(_shown(chunk["error"]["message"]))
                for delta in (choice["delta"] for choice in chunk["choices"]):
                    pieces.append(delta.get("content") or "")
                    print(_shown(delta.get("reasoning") or ""), end="", file=sys.stderr, flush=True)
                    print(_shown(pieces[-1]), end="", flush=True)
    print()
    return "".join(pieces)


def _open(options: Namespace, route: str, body: dict[str, Any] | None = None) -> Any:
    url = f"{options.url.rstrip('/').removesuffix('/v1')}/v1/{route}"
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    if key := (options.api_key or os.environ.get("OPENAI_API_KEY", "")).strip():
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        return urllib.request.urlopen(request, timeout=600)
    except urllib.error.HTTPError as error:
        raise ServerError(
            _shown(f"{error.code} {error.read(600).decode(errors='replace')}")
        ) from None
    except urllib.error.URLError as error:
        raise ServerError(f"cannot reach {options.url}: {error.reason}") from None


def _shown(text: str) -> str:
    return _CONTROL.sub("", text)
