"""A loopback server whose timings and faults are known: python -m tests.bench.scripted PORT

A request's `script` field sets them. It counts a prompt's words as its tokens.
Its /metrics has a gauge of replicas only for requests that have the header `x-replicas`.
"""

import asyncio
import contextlib
import json
import socket
import ssl
import subprocess
import sys
from itertools import count, cycle

from aiohttp import web


@contextlib.contextmanager
def scripted_server(*certificate_and_key):
    from harness.serving.server import free_port, wait_until

    port = free_port()

    def answers():
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", port)).close()
            return True

    with subprocess.Popen(
        [sys.executable, "-P", __file__, str(port), *certificate_and_key]
    ) as process:
        try:
            wait_until(answers)
            yield port
        finally:
            process.kill()


def event(body):
    return b"data: %b\r\n\r\n" % json.dumps(body).encode()


async def generate(request):
    body, number = await request.json(), next(NUMBERS)
    script, chat = body["script"], "messages" in body
    faults = script.get("faults", [None])
    fault = faults[number % len(faults)]
    if script.get("refuses_repeats"):
        fault = "refuse" if (seen := (body.get("cache_salt"), body["prompt"])) in SEEN else None
        SEEN.add(seen)
    if script.get("refuses_by_id"):
        return web.json_response(
            {"error": {"message": request.headers["x-request-id"]}}, status=400
        )
    if fault == "refuse":
        return web.json_response({"error": {"message": f"full \x1b[2J #{number}"}}, status=429)
    reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await reply.prepare(request)
    if chat:
        await reply.write(event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}))
    async with ONE_AT_A_TIME if script.get("serial") else contextlib.nullcontext():
        await asyncio.sleep(script["first_s"])
    tokens, clock = (
        body.get("max_tokens") or body["max_completion_tokens"],
        asyncio.get_event_loop(),
    )
    began, per_chunk = clock.time(), script.get("tokens_per_chunk", 1)
    for index in range(tokens // per_chunk):
        await asyncio.sleep(began + index * script.get("gap_s", 0) - clock.time())
        text = " the" * per_chunk
        chunk = event({"choices": [{"delta": {"content": text}} if chat else {"text": text}]})
        await reply.write(b": comment\n" + chunk[:9])
        await reply.write(chunk[9:])
        if fault == "cut":
            return reply
        if fault:
            await reply.write(FAULTS[fault])
    await asyncio.sleep(script.get("usage_s", 0))
    if script.get("usage", True):
        prompt = body.get("prompt", "")
        words = len(prompt.split() if isinstance(prompt, str) else prompt)
        usage = {"prompt_tokens": words, "completion_tokens": tokens}
        await reply.write(event({"choices": [], "usage": usage}))
    await reply.write(b"data: [DONE]\n\n")
    return reply


async def models(_):
    return web.json_response({"data": [{"id": "scripted"}, {"id": "salted", "owned_by": "vllm"}]})


async def metrics(request):
    """The header lists the engines of one scrape after another. A dash is a scrape that fails."""
    text = 'vllm:num_requests_running{engine="0"} 0.0\n'
    if script := request.headers.get("x-replicas"):
        engines = next(SCRAPES.setdefault(script, cycle(script.split(","))))
        if engines == "-":
            return web.Response(status=503)
        for model, name, replicas in (
            ("a", "Engine", engines),
            ("b", "Engine", 1),
            ("", "Ingress", 1),
        ):
            text += f'rayloom:replicas{{deployment="{name}",model_name="{model}"}} {replicas}.0\n'
    return web.Response(text=text)


SCRAPES = {}
NUMBERS, ONE_AT_A_TIME, SEEN = count(), asyncio.Lock(), set()
FAULTS = {"error": event({"error": {"message": "lost"}}), "garbage": b"data: [1\n\n"}

if __name__ == "__main__":
    app = web.Application(client_max_size=2**24)
    app.add_routes([web.get("/v1/models", models), web.post("/v1/{route:.*}", generate)])
    app.add_routes([web.get("/metrics", metrics)])
    tls = None
    if files := sys.argv[2:]:
        (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*files)
    address = {"host": "127.0.0.1", "port": int(sys.argv[1]), "ssl_context": tls}
    web.run_app(app, **address, print=None, handler_cancellation=True)
