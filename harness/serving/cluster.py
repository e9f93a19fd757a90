"""The production Serve config on several Ray nodes, with CPU engines standing in for GPUs."""

import contextlib
import json
import subprocess
import sys
import urllib.request

import psutil
import yaml

from harness.serving import poison
from harness.serving.server import ROOT, Server, wait_until

TITLES = {
    "engine actor": "ray::EngineActor",
    "follower": "ray::FollowerActor",
    "engine replica": "ray::ServeReplica:rayloom:Engine",
    "prefill actor": "ray::PrefillActor",
    "store": "ray::KVStore",
    "pool actor": "ray::PostprocessActor",
    "pool replica": "ray::ServeReplica:rayloom:Postprocess",
    "ingress": "ray::ServeReplica:rayloom:Ingress",
    "ledger": "ray::Ledger",
    "controller": "ray::ServeController",
    "proxy": "bin/haproxy",
}
_NODE_PORTS = "WORKER_PROXY_HTTP", "HAPROXY_METRICS"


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
        if prefills := args.get("prefill_replicas", 0):
            app["deployments"].append({"name": "Prefill"})
        self._prefills = prefills
        for deployment in app["deployments"]:
            if deployment["name"] == "Engine" and self._ranks > 1:
                continue
            kind = "engine_worker" if deployment["name"] == "Engine" else "cpu_worker"
            deployment["ray_actor_options"] = {"num_cpus": 0.1, "resources": {kind: 1}}
        if poisonous:
            self.run_in_every_process(poison)

        self.use_own_ports()
        # The nodes share one address, so each proxy needs ports of its own.
        self._spare_ports = iter(self.reserve_ports()[1])
        # Of each node's proxy, which runs while the node has a replica. The list is kept current.
        self.urls, self._url_of = [self.url], {}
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
        name = f"{resource}-{self._nodes_added}"
        ports = {f"RAY_SERVE_{kind}_PORT": str(next(self._spare_ports)) for kind in _NODE_PORTS}
        self._command("add", name, resource, cpus, ports)
        self._url_of[name] = f"http://127.0.0.1:{ports['RAY_SERVE_WORKER_PROXY_HTTP_PORT']}"
        self.urls.append(self._url_of[name])

    def node_of(self, pid):
        """The node's raylet."""
        return next(one for one in psutil.Process(pid).parents() if one.name() == "raylet")

    def kill_node_of(self, pid):
        raylet = self.node_of(pid)
        [flag] = [word for word in raylet.cmdline() if word.startswith("--node-name=")]
        inhabitants = raylet.children(recursive=True)
        for process in inhabitants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._command("remove", name := flag.removeprefix("--node-name="))
        self.urls.remove(self._url_of.pop(name))

    def proxy_at(self, url):
        """The newest HAProxy that listens there."""
        port = int(url.rpartition(":")[2])
        for process in sorted(self.processes("proxy"), key=psutil.Process.create_time)[::-1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                if any(one.laddr.port == port for one in process.net_connections()):
                    return process
        return None

    def wait_for_every_proxy(self):
        def all_answer():
            with contextlib.suppress(OSError):
                for url in self.urls:
                    urllib.request.urlopen(f"{url}/health", timeout=10).close()
                return True

        wait_until(all_answer, 240)

    def processes(self, kind):
        return self.descendants(TITLES[kind])

    def wait_until_whole(self, replicas):
        """Until each deployment has this many replicas, and every ingress knows every actor."""

        def whole():
            holds = [actor["holds"] for actor in self.ask_probe("actors") if not actor["draining"]]
            return holds == [replicas] * (2 * replicas + self._prefills) and self.is_healthy()

        wait_until(whole, 240)

    def _command(self, *words):
        line = json.dumps(words)
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()
        wait_until(lambda: f"done {line}" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
