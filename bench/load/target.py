"""The server under test: where it is, and what it says of its model."""

import asyncio
import os
import time
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from bench import BenchError


@dataclass(frozen=True)
class TargetServer:
    url: str
    metrics_url: str
    headers: dict[str, str] = field(repr=False)
    timeout_s: float
    model: str
    tokenizer: str
    context: int | None
    # Other servers may refuse a request that has a `cache_salt`.
    takes_salt: bool
    checks_certificate: bool
    request_id_prefix: str | None


def find_target(options: Namespace) -> TargetServer:
    host = f"[{options.host}]" if ":" in options.host else options.host
    # OpenAI's clients take a base URL that ends in /v1, and vLLM's benchmark one that does not.
    base = (options.base_url or f"http://{host}:{options.port}").rstrip("/").removesuffix("/v1")
    chat = options.backend == "openai-chat"
    endpoint = options.endpoint or ("/v1/chat/completions" if chat else "/v1/completions")
    if endpoint.endswith("chat/completions") and not chat:
        raise BenchError(f"--endpoint {endpoint} needs --backend openai-chat")
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY", "").strip():
        headers["Authorization"] = f"Bearer {key}"
    headers |= dict(options.header)

    cards = asyncio.run(_list_models(f"{base}/v1/models", headers, options))
    if not (model := options.served_model_name or options.model or next(iter(cards), None)):
        raise BenchError("the server lists no model; set --model")
    card = cards.get(model, {})
    tokenizer = options.tokenizer or options.model or card.get("root") or model
    return TargetServer(
        url=f"{base}/{endpoint.lstrip('/')}",
        metrics_url=f"{base}/metrics",
        headers=headers,
        timeout_s=options.request_timeout,
        model=model,
        tokenizer=tokenizer,
        context=card.get("max_model_len"),
        takes_salt=card.get("owned_by") in ("rayloom", "vllm"),
        checks_certificate=not options.insecure,
        request_id_prefix=options.request_id_prefix,
    )


async def _list_models(url: str, headers: dict[str, str], options: Namespace) -> dict[str, Any]:
    """By their ids. Empty for a server that answers but lacks the route."""
    patience_s = options.ready_check_timeout_sec
    deadline = time.monotonic() + patience_s
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=30)) as session:
        while True:
            try:
                async with session.get(url, headers=headers, ssl=not options.insecure) as reply:
                    if reply.status in (401, 403):
                        raise BenchError(f"the server answers {reply.status}; set OPENAI_API_KEY")
                    if reply.status < 500 and (reply.ok or not patience_s):
                        return await _cards(reply)
                    problem = f"it answers {reply.status}"
            except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
                raise BenchError("--base-url must look like http://127.0.0.1:8000") from None
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = str(error) or "it does not answer"
            if time.monotonic() >= deadline:
                raise BenchError(f"the server is not ready: {problem}")
            await asyncio.sleep(0.5)


async def _cards(reply: aiohttp.ClientResponse) -> dict[str, Any]:
    try:
        return {card["id"]: card for card in (await reply.json(content_type=None))["data"]}
    except (ValueError, LookupError, TypeError):
        return {}
