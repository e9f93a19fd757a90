"""Drives an engine with no Ray around it."""

from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from engine.config import EngineConfig
from engine.core import Engine
from engine.execution import graphs
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.gpu.attention.tiles import TileChoice
from engine.kv_cache import KVCacheSpec
from engine.messages import Generate, SamplingParams
from engine.step.limits import StepCosts
from harness.engine import recorded_graph

# Of a device on which rows cost nothing, so that a test does not depend on timings.
FLAT_COSTS = StepCosts((1, 4096), (1.0, 1.0))


def start(model, vision=None, token_bytes=(), **settings):
    return Engine.start(config_for(model, **settings), vision, token_bytes)


def config_for(model, **settings):
    defaults = {
        "device": "cpu",
        "dtype": "float32",
        "num_gpu_blocks_override": 200,
        "block_size": 8,
    }
    if settings.get("device") == "cuda":
        # Or a reference kernel could stand in for a kernel that is wrong.
        defaults["gpu_kernels"] = "triton"
    return EngineConfig(model=str(model), **defaults | settings)


def capture_stand_in_graphs(engine):
    capture_on(engine.executor.runner)


def capture_on(runner, replayed=lambda work: work):
    """Triton's kernels are recorded. With the CPU's, each replay does the padded work anew."""

    def capture(work, memory):
        if isinstance(runner.kernels, CpuKernels):
            return SimpleNamespace(replay=replayed(work), pool=int)
        return recorded_graph.capture(work, memory)

    # The CPU's kernels take every row for a decode, whatever is planned.
    caches = [one for one in runner.cache_layout.groups if isinstance(one, KVCacheSpec)]
    planner = TileChoice().planner(caches)
    with patch.object(graphs, "capture", capture), torch.inference_mode():
        runner.capture_graphs(planner)


def request(
    prompt,
    max_tokens,
    n=1,
    first_id=0,
    outputs=None,
    search=None,
    images=(),
    priority=0,
    salt=b"",
    owner=None,
    adapter=None,
    team=None,
    **sampling,
):
    params = SamplingParams(max_tokens=max_tokens, **{"temperature": 0} | sampling)
    return Generate(
        first_id=first_id,
        n=n,
        prompt=np.array(prompt, np.int32),
        sampling=params,
        destination=0,
        outputs=outputs,
        search=search,
        team=team,
        images=images,
        priority=priority,
        salt=salt,
        shared_owner=owner,
        adapter=adapter,
    )


def generate(engine, jobs):
    """The tokens of every sequence, for jobs given as keyword arguments of `request`."""
    next_id = 0
    for job in jobs:
        message = request(first_id=next_id, **job)
        engine.receive(message)
        next_id += message.n
    outputs = defaultdict(list)
    while not engine.idle:
        for batch in engine.step().values():
            for sequence_id, token in zip(batch.sequence_ids, batch.token_ids, strict=True):
                outputs[sequence_id].append(int(token))
    assert engine.snapshot.stats()["kv_blocks_used"] == 0
    return [outputs[sequence_id] for sequence_id in range(next_id)]


def logits_seen(engine, job):
    """The logits at every position of one job that runs alone, and its output."""
    runner, states = engine.executor.runner, []
    forward = runner._forward
    with patch.object(
        runner, "_forward", lambda *a: states.append(forward(*a).clone()) or states[-1]
    ):
        [output] = generate(engine, [job])
    with torch.inference_mode():
        return runner.model.logits(torch.cat(states)), output


def assert_every_row_equals(reference, engine, jobs, tolerance=3e-4):
    """Runs the jobs together, and compares the logits of each row of each step. Returns outputs.

    `reference` may be a list, with one for each sequence.
    """
    runner, scheduler, owners, states = engine.executor.runner, engine.scheduler, [], []
    run_rows, schedule = runner._run_rows, scheduler.schedule

    def noting_owners():
        if step := schedule():
            ids = scheduler.running.sequence_id[step.plan.slots]
            owners.extend(zip(ids.tolist(), step.plan.positions.tolist(), strict=True))
        return step

    def noting_states(plan):
        hidden, graph = run_rows(plan)
        states.append(hidden[: len(plan.slots)].clone())
        return hidden, graph

    with (
        patch.object(scheduler, "schedule", noting_owners),
        patch.object(runner, "_run_rows", noting_states),
    ):
        outputs = generate(engine, jobs)
    assert all(outputs), "a job that was refused has no rows to compare"
    prompts = [job["prompt"] for job in jobs for _ in range(job.get("n", 1))]
    references = reference if isinstance(reference, list) else [reference] * len(prompts)
    cases = zip(references, prompts, outputs, strict=True)
    expected = [truth.logits(prompt + output) for truth, prompt, output in cases]
    with torch.inference_mode():
        logits = runner.model.logits(torch.cat(states)).float()
    wanted = torch.stack([expected[sequence][position] for sequence, position in owners])
    torch.testing.assert_close(logits, wanted, atol=tolerance, rtol=1e-4)
    return outputs


def random_prompts(lengths, vocabulary=211, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(3, vocabulary, length).tolist() for length in lengths]
