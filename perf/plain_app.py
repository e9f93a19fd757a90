"""The peer of perf.transport: a FastAPI app that streams a chunk for each token."""

import json

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from ray import serve

api = FastAPI()


@serve.deployment(max_ongoing_requests=4096, logging_config={"enable_access_log": False})
@serve.ingress(api)
class Plain:
    @api.get("/health")
    async def health(self) -> None:
        pass

    @api.post("/v1/completions")
    async def complete(self, request: Request) -> StreamingResponse:
        body = await request.json()
        envelope = {
            "id": "cmpl-0",
            "object": "text_completion",
            "created": 0,
            "model": body["model"],
        }
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}

        async def events():
            for _ in range(body["max_tokens"]):
                choice = {"index": 0, "text": " the", "finish_reason": None}
                yield f"data: {json.dumps(envelope | {'choices': [choice]})}\n\n"
            last = json.dumps(envelope | {"choices": [], "usage": usage})
            yield f"data: {last}\n\ndata: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")


app = Plain.bind()
