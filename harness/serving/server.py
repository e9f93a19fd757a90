"""Starts real servers for tests and benchmarks, each on a Ray of its own."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import Counter
from hashlib import sha256
from pathlib import Path

import anthropic
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from deployments.local.environment import isolated_environment, own_ports

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.1)
    return result


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.cmdline())
    return found


def write_keys(file, **teams):
    """A `keys_file`, in one step. A team's secret is its name and `-secret`, unless it has one."""
    entries = []
    for name, terms in teams.items():
        secret = (terms := terms.copy()).pop("secret", f"{name}-secret")
        entries.append({"name": name, "sha256": sha256(secret.encode()).hexdigest()} | terms)
    (draft := file.with_suffix(".draft")).write_text(yaml.safe_dump(entries))
    return draft.replace(file)


class Server:
    def __init__(self, show_log=True, api_key="none", host="127.0.0.1", tls=None):
        """`tls` is the clients' `SSLContext`, for a server that is to speak HTTPS."""
        self._show_log, self._tls = show_log, tls
        self._reservations = contextlib.ExitStack()
        self.host, self.port = host, free_port()
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key,
            max_retries=0,
            timeout=180,
            http_client=tls and openai.DefaultHttpxClient(verify=tls),
        )
        self.anthropic_client = anthropic.Anthropic(
            base_url=self.url, api_key=api_key, max_retries=0, timeout=180
        )
        # Not under pytest's folder, whose path is too long for Ray's Unix sockets.
        self._folder = tempfile.TemporaryDirectory(prefix="rl")
        self.home = Path(self._folder.name)
        self.environment = os.environ | isolated_environment(self.home)
        self.environment |= {"RAY_TMPDIR": str(self.home), "TRITON_INTERPRET": "0"}
        self.process = self._probe = None

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if self._probe is not None:
            self._probe.kill()
            self._probe.communicate()
        if self.process is not None:
            self.kill()
            if failure or self._show_log:
                print(self.log[-6000:])
        self._folder.cleanup()
        self._reservations.close()

    def reserve_ports(self):
        """Ray's variables for ports that no other server has, and the replicas' range of them."""
        settings = self._reservations.enter_context(own_ports())
        ends = (settings[f"RAY_SERVE_DIRECT_INGRESS_{end}_HTTP_PORT"] for end in ("MIN", "MAX"))
        return settings, range(*map(int, ends))

    def use_own_ports(self):
        ports, self.replica_ports = self.reserve_ports()
        self.environment |= ports

    def run_in_every_process(self, module):
        """Call before the launch. The module's file runs under the name `sitecustomize`."""
        with (self.home / "sitecustomize.py").open("a") as file:
            print(f"import runpy; runpy.run_path({module.__file__!r}, None, __name__)", file=file)
        folders = str(self.home), os.environ.get("PYTHONPATH")
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    def launch(self, *command, cwd=ROOT, stdin=None):
        with (self.home / "log").open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=cwd,
                env=self.environment,
                stdin=stdin,
                stdout=log,
                stderr=subprocess.STDOUT,
                # A shell that runs the tests in the background has them ignore SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def serve_run(self, fast_path=True, wait=True, ray_settings=(), **args):
        """`serve run` on the project's serve.yaml, with another port and these `args`."""
        self.config = yaml.safe_load((ROOT / "serve.yaml").read_text())
        self.config["http_options"]["port"] = self.port
        self.config["applications"][0]["args"] |= {"device": "cpu", **args}
        self.config["controller_options"]["runtime_env"]["env_vars"].update(ray_settings)
        self.use_own_ports()
        if not fast_path:
            del self.config["controller_options"]
            self.environment["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "30"
        self.launch(BIN / "serve", "run", self._write_config())
        if wait:
            self.wait_until_healthy()

    def scale(self, deployment, replicas):
        self.override(deployment, num_replicas=replicas)

    def override(self, deployment, **options):
        [app] = self.config["applications"]
        others = [one for one in app.get("deployments", []) if one["name"] != deployment]
        app["deployments"] = [*others, {"name": deployment, **options}]
        self.redeploy()

    def redeploy(self, **args):
        self.config["applications"][0]["args"] |= args
        command = [BIN / "serve", "run", self._write_config(), "--non-blocking"]
        subprocess.run(command, cwd=ROOT, env=self._joining(), check=True, capture_output=True)

    def is_healthy(self, model=""):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(OSError):
            return self.send(f"/health?model={model}")[0] == 200

    def wait_until_healthy(self):
        wait_until(self.is_healthy, seconds=300)

    def stop(self, signal_number, patience):
        """Signal the server, and return the processes that had to be killed after all."""
        if self.process.poll() is not None:
            return []
        family = [psutil.Process(self.process.pid), *self.descendants()]
        self.process.send_signal(signal_number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        survivors = []
        for process in psutil.wait_procs(family, timeout=5)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    survivors.append(process.cmdline())
                    process.kill()
        return survivors

    def kill(self):
        """End the server and all that it started, without the seconds that a clean stop takes."""
        if self.process.poll() is not None:
            return
        family = [psutil.Process(self.process.pid), *self.descendants()]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        psutil.wait_procs(family, timeout=5)

    def descendants(self, title=""):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def listening(self, title=""):
        """The address of each TCP port that its processes have open, and that process's title."""
        found, asked = {}, set()
        # A reload hands HAProxy's ports to a new process, which may start during the search. So the
        # older one is asked first: if it has let a port go, the newer one has it by then.
        while new := set(self.descendants(title)) - asked:
            asked |= new
            for process in sorted(new, key=psutil.Process.create_time):
                with contextlib.suppress(psutil.NoSuchProcess):
                    command = " ".join(process.cmdline())
                    sockets = (one for one in process.net_connections() if one.status == "LISTEN")
                    found |= {one.laddr: command for one in sockets}
        return found

    @property
    def log(self):
        return (self.home / "log").read_text(errors="replace")

    def send(self, path, body=None, headers=()):
        """Status, headers and body. A request body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {self.client.api_key}"} | dict(headers)
        try:
            reply = urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers),
                timeout=180,
                context=self._tls,
            )
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.headers, reply.read()

    def begin(self, body, headers=(), path="/v1/completions"):
        """A request's connection, unread. As from most clients, the body follows its headers."""
        data, connection = (
            json.dumps(body).encode(),
            http.client.HTTPConnection(self.host, self.port),
        )
        if self._tls:
            connection = http.client.HTTPSConnection(self.host, self.port, context=self._tls)
        connection.request("POST", path, headers={"Content-Length": len(data)} | dict(headers))
        time.sleep(0.1)
        connection.send(data)
        return connection

    def complete(self, prompt, max_tokens, **fields):
        """Greedy and through EOS unless the fields say otherwise, with token ids."""
        fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | fields
        stream = fields.pop("stream", False)
        return self.client.completions.create(
            model="", prompt=prompt, max_tokens=max_tokens, stream=stream, extra_body=fields
        )

    def ask_probe(self, question):
        if self._probe is None:
            self._probe = subprocess.Popen(
                [sys.executable, "-m", "harness.serving.probe"],
                cwd=ROOT,
                env=self._joining(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        print(question, file=self._probe.stdin, flush=True)
        answers = (line for line in self._probe.stdout if line.startswith("answer "))
        answer = next(answers, None)
        assert answer, "the probe has died, and its error is in the captured stderr"
        return json.loads(answer.removeprefix("answer "))

    def engines(self):
        return [stats for stats in self.ask_probe("actors") if "kv_blocks" in stats]

    def pool(self):
        return [stats for stats in self.ask_probe("actors") if "streams" in stats]

    def each(self, counter):
        return [stats[counter] for stats in self.ask_probe("actors") if counter in stats]

    def total(self, counter):
        return sum(self.each(counter))

    def samples(self):
        status, _, text = self.send("/metrics")
        assert status == 200, text
        families = text_string_to_metric_families(text.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        [value] = self.metrics(name, **labels)
        return value

    def metrics(self, *names, **labels):
        """From one scrape. An engine may report between two, and then their counts disagree."""
        matching = [one for one in self.samples() if one.labels.items() >= labels.items()]
        return [sum(one.value for one in matching if one.name == name) for name in names]

    def replicas(self):
        named = (sample for sample in self.samples() if sample.name == "rayloom:replicas")
        return Counter({sample.labels["deployment"]: int(sample.value) for sample in named})

    def wait_until_idle(self, seconds=20):
        state = ("running", "waiting", "kv_blocks_used", "streams")
        wait_until(lambda: not any(self.total(name) for name in state), seconds)

    def _joining(self):
        """For a process that joins this Ray. Left to itself, it takes any on the machine."""
        flags = self.descendants("raylet/raylet")[0].cmdline()
        [address] = {flag.partition("=")[2] for flag in flags if flag.startswith("--gcs-address=")}
        return self.environment | {"RAY_ADDRESS": address}

    def _write_config(self):
        file = self.home / "serve.yaml"
        file.write_text(yaml.safe_dump(self.config))
        return file
