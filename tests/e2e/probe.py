"""A driver that joins a test server's Ray, and answers a question per line of input."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import ray
from ray.exceptions import RayError
from ray.util import list_named_actors

from deployments.transport.endpoint import NAMESPACE, new_address
from engine.messages import Generate, SamplingParams


def live_actors():
    for name in list_named_actors():
        with contextlib.suppress(RayError, ValueError):
            actor = ray.get_actor(name)
            yield actor, ray.get(actor.stats.remote(), timeout=5)


def actors():
    return [stats for _, stats in live_actors()]


def stored_objects():
    """How many objects the store holds, by its own account."""
    command = [str(Path(sys.executable).with_name("ray")), "memory", "--stats-only"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Plasma memory usage .*?, (\d+) objects", report)[1])


def busy_step():
    """Act as a pool actor for one step of 100 sequences, and see how its batch arrives."""
    [engine] = [actor for actor, stats in live_actors() if "kv_blocks" in stats]
    address, before = new_address(), stored_objects()
    request = Generate(
        first_id=address,
        n=100,
        prompt=np.array([5, 6], np.int32),
        sampling=SamplingParams(max_tokens=1),
        destination=address,
    )
    ray.get(engine.deliver.remote([request]))
    while (parcel := ray.get(engine.fetch.remote(address))) is None:
        pass
    batch = ray.get(parcel)
    seen = {
        "rows": len(batch.token_ids),
        "copied": batch.token_ids.flags.writeable,
        "objects_while_held": stored_objects() - before,
    }
    del parcel, batch
    return seen | {"objects_after": stored_objects() - before}


if __name__ == "__main__":
    ray.init(address="auto", namespace=NAMESPACE, log_to_driver=False, logging_level="ERROR")
    questions = {question.__name__: question for question in (actors, stored_objects, busy_step)}
    for line in sys.stdin:
        print("answer", json.dumps(questions[line.strip()]()), flush=True)
