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
from ray.experimental import get_object_locations
from ray.util import list_named_actors, placement_group_table

from deployments.kv import store
from deployments.transport.endpoint import NAMESPACE, new_address
from engine.messages import Generate, SamplingParams


def live_actors():
    for name in list_named_actors():
        with contextlib.suppress(RayError, ValueError):
            actor = ray.get_actor(name)
            yield actor, ray.get(actor.stats.remote(), timeout=5)


def actors():
    return [stats for _, stats in live_actors()]


def deployments():
    """The status of each, as Serve gives it."""
    # Imported late, because it takes seconds and few tests ask.
    from ray import serve

    [app] = serve.status().applications.values()
    return {name: one.status for name, one in app.deployments.items()}


def app_status():
    from ray import serve

    [app] = serve.status().applications.values()
    return " ".join([app.status, app.message, *(one.message for one in app.deployments.values())])


def reservations():
    """For each placement group that has not been removed, its id and the node of each bundle."""
    live = (group for group in placement_group_table().values() if group["state"] != "REMOVED")
    return {one["placement_group_id"]: list(one["bundles_to_node_id"].values()) for one in live}


def memory_report(*flags):
    command = [str(Path(sys.executable).with_name("ray")), "memory", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def parts_in_the_kv_store():
    [name] = (one for one in list_named_actors(True) if one["namespace"] == store.NAMESPACE)
    return ray.get(
        ray.get_actor(**name).__ray_call__.remote(
            lambda actor: [part for one in actor._parcels for part in one.parcel.parts]
        )
    )


def stored_objects():
    """How many the object store holds by its own account, less the KV store's.

    A popular prefix may go to the KV store at any moment, so the count is taken between two.
    """
    while True:
        of_kv, report = len(parts_in_the_kv_store()), memory_report("--stats-only")
        if of_kv == len(parts_in_the_kv_store()):
            return int(re.search(r"Plasma memory usage .*?, (\d+) objects", report)[1]) - of_kv


def objects_of_actors():
    """How many of 1 KiB or more the engine and pool actors refer to, as they do to token batches.

    The store's own count includes Serve's objects, whose number changes when its controller dies.
    """
    pids = {stats["pid"] for stats in actors()}
    rows = re.findall(
        r"^[\d.]+ *\| *(\d+) *\|.*\| *([\d.]+) B *\|", memory_report("--no-format"), re.M
    )
    assert rows, "Serve always has some"
    return sum(int(pid) in pids and float(size) >= 1024 for pid, size in rows)


def spilled_by_a_flood():
    """Puts twice what the object store holds, and counts the spilled objects by their owner."""
    size = 8 * 2**20
    flood = [
        ray.put(np.full(size, 1, np.uint8))
        for _ in range(2 * int(ray.cluster_resources()["object_store_memory"]) // size)
    ]
    return {
        owner: sum(one["did_spill"] for one in get_object_locations(references).values())
        for owner, references in (("flood", flood), ("store", parts_in_the_kv_store()))
    }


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
    ray.init(namespace=NAMESPACE, log_to_driver=False, logging_level="ERROR")
    questions = {
        question.__name__: question
        for question in (
            actors,
            deployments,
            app_status,
            reservations,
            stored_objects,
            objects_of_actors,
            spilled_by_a_flood,
            busy_step,
        )
    }
    for line in sys.stdin:
        print("answer", json.dumps(questions[line.strip()]()), flush=True)
