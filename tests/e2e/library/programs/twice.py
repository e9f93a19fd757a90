"""It has no guard, and calls from inside an event loop as a notebook's cell does."""

import asyncio
import sys

from rayloom import LLM, SamplingParams


async def cell():
    first, second = (LLM(sys.argv[1], device="cpu") for _ in range(2))
    params = SamplingParams(seed=0)
    assert first.generate("A", params)[0].outputs == second.generate("A", params)[0].outputs
    assert not {"ray", "torch", "deployments"} & sys.modules.keys()
    print("Both have answered.", flush=True)
    first.generate(["A"] * 10000, SamplingParams(max_tokens=None, ignore_eos=True))


asyncio.new_event_loop().run_until_complete(cell())
