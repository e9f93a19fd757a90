"""Holds a Ray cluster of several nodes on this machine, and obeys a command per line of input."""

import json
import os
import subprocess
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

SMALL_STORE = {"object_store_memory": 100 * 2**20}

if __name__ == "__main__":
    head = {"num_cpus": 0, "include_dashboard": False, **SMALL_STORE}
    cluster, workers = Cluster(initialize_head=True, head_node_args=head), {}
    of_the_head = os.environ.copy()
    for line in sys.stdin:
        match json.loads(line):
            case ["add", name, resource, cpus, variables]:
                os.environ.update(variables)
                # Room for one engine, as with one GPU.
                resources = {resource: 1 if resource == "engine_worker" else 100}
                workers[name] = cluster.add_node(
                    num_cpus=cpus, resources=resources, node_name=name, **SMALL_STORE
                )
            case ["remove", name]:
                cluster.remove_node(workers.pop(name), allow_graceful=False)
            case ["serve", file]:
                serve = Path(sys.executable).with_name("serve")
                subprocess.Popen(
                    [serve, "run", file, "--address", cluster.address], env=of_the_head
                )
        print("done", line.strip(), flush=True)
