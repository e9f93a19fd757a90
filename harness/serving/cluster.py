"""The production Serve config on several Ray nodes, with CPU engines standing in for GPUs."""

import contextlib
import json
import subprocess
import sys

import psutil
import yaml

from harness.serving import poison
from harness.serving.server import ROOT, Server, wait_until

TITLES = {
    "engine actor": "ray::EngineActor",
    "follower": "ray::FollowerActor",
    "engine replica": "ray::ServeReplica:rayloom:Engine",
    "pool actor": "ray::PostprocessActor",
    "pool replica": "ray::ServeReplica:rayloom:Postprocess",
    "ingress": "ray::ServeReplica:rayloom:Ingress",
    "ledger": "ray::Ledger",
    "controller": "ray::ServeController",
    "proxy": "bin/haproxy",
}


class Cluster(Server):
    def start(self, engine_nodes, poisonous=False, **args):
        self.environment["RAY_AUTH_MODE"] = "token"
        self.config = yaml.safe_load((ROOT / "serve.production.yaml").read_text())
        self.config["http_options"] = {"host": "127.0.0.1", "port": self.port}
        settings = self.config["controller_options"]["runtime_env"]["env_vars"]
        settings["RAY_SERVE_HAPROXY_MAXCONN"] = "4096"
        settings["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "30"
        settings["RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S"] = "1"
        settings["RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"] = "3"
        [app] = self.config["applications"]
        app["args"] = {"device": "cpu", "engine_threads": 1, "num_gpu_blocks_override": 2048} | args
        # A node has a CPU for each rank, so only an engine's node has room for several ranks.
        self._ranks = args.get("tensor_parallel_size", 1)
        for deployment in app["deployments"]:
            if deployment["name"] == "Engine" and self._ranks > 1:
                continue
            kind = "engine_worker" if deployment["name"] == "Engine" else "cpu_worker"
            deployment["ray_actor_options"] = {"num_cpus": 0.1, "resources": {kind: 1}}
        if poisonous:
            self.run_in_every_process(poison)

        self._nodes_added = 0
        self.launch(sys.executable, "-m", "harness.serving.nodes", stdin=subprocess.PIPE)
        self.add_node("cpu_worker")
        for _ in range(engine_nodes):
            self.add_node("engine_worker")
        self._command("serve", str(self._write_config()))
        self.wait_until_healthy()

    def add_node(self, resource):
        self._nodes_added += 1
        cpus = self._ranks if resource == "engine_worker" else 1
        self._command("add", f"{resource}-{self._nodes_added}", resource, cpus)

    def node_of(self, pid):
        """The node's raylet."""
        return next(one for one in psutil.Process(pid).parents() if one.name() == "raylet")

    def kill_node_of(self, pid):
        raylet = self.node_of(pid)
        [name] = [word for word in raylet.cmdline() if word.startswith("--node-name=")]
        inhabitants = raylet.children(recursive=True)
        for process in inhabitants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._command("remove", name.removeprefix("--node-name="))

    def processes(self, kind):
        return self.descendants(TITLES[kind])

    def wait_until_whole(self, replicas):
        """Until each deployment has this many replicas, and every ingress knows every actor."""

        def whole():
            holds = [actor["holds"] for actor in self.ask_probe("actors") if not actor["draining"]]
            return holds == [replicas] * 2 * replicas and self.is_healthy()

        wait_until(whole, 240)

    def _command(self, *words):
        line = json.dumps(words)
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()
        wait_until(lambda: f"done {line}" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
