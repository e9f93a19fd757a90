"""A user's deployment beside ours, on a Serve that has the settings of our serve.yaml."""

import asyncio
import json
import sys
import time
import urllib.request

import ray
from fastapi import FastAPI
from ray import serve

import engine
import rayloom

model, port, settings, expected = sys.argv[1], int(sys.argv[2]), *map(json.loads, sys.argv[3:])
NAMES = "bench", "deployments", "engine", "postprocess", "preprocess"
GREEDY = rayloom.SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
ENDLESS = rayloom.SamplingParams(max_tokens=None, ignore_eos=True)
routes = FastAPI()


def has_own_modules():
    ours = [name for name in sys.modules if name.partition(".")[0] in NAMES and "." in name]
    return all(__import__(name).IS_THE_USERS for name in NAMES) and not ours


@serve.deployment
@serve.ingress(routes)
class Front:
    def __init__(self, handle):
        self.llm = rayloom.connect(handle, api_key="secret")

    @routes.get("/")
    async def answer(self):
        [whole] = await self.llm.aio.generate([5, 6], GREEDY)
        *_, last = [one async for one in self.llm.aio.stream([5, 6], GREEDY)]
        return [whole.outputs[0].token_ids, last.outputs[0].token_ids, has_own_modules()]

    async def keep_busy(self):
        await self.llm.aio.generate([[5]] * 16, ENDLESS)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def open_requests():
    return len(asyncio.run(llm._client.sender.ask("/status"))["requests"])


def engines():
    return serve.status().applications["mine"].deployments["Engine"].replica_states.get("RUNNING")


ray.init(num_cpus=2, include_dashboard=False)
serve.start(
    http_options={"host": "127.0.0.1", "port": port},
    controller_options={"runtime_env": {"env_vars": settings}},
)
sizes = {"max_num_seqs": 2, "engine_max_replicas": 2, "engine_threads": 1}
part = rayloom.bind(model, device="cpu", dtype="float32", api_key="secret", **sizes)
front = serve.run(Front.bind(part), name="mine")
assert json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/")) == [expected, expected, True]

llm = rayloom.connect("mine", api_key="secret")
with_grammar = rayloom.StructuredOutputsParams(regex="yes")
assert (
    llm.generate("A", rayloom.SamplingParams(structured_outputs=with_grammar))[0].outputs[0].text
    == "yes"
)
# This is over what Serve's gRPC carries.
[error] = llm.generate("word " * 2**20, return_exceptions=True)
assert "maximum context length" in error.cause

busy = front.keep_busy.remote()
wait_until(lambda: engines() == 2)
assert open_requests()
busy.cancel()
wait_until(lambda: not open_requests())

assert ray.get(ray.remote(has_own_modules).remote())
assert has_own_modules()
assert engine.IS_THE_USERS
assert "torch" not in sys.modules
print("All holds.")
