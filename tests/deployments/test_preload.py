"""Scripts that run in forks of real templates, as Ray's workers do."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from deployments import preload
from harness.serving.server import ROOT, living, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="templates need Linux")

REPORT = """
import json, os, resource, signal, sys
facts = {
    "modules": [name for name in ("ray.serve", "torch") if name in sys.modules],
    "argv": sys.argv[1:],
    "job": os.environ.get("RAY_JOB_ID"),
    "omp": os.environ.get("OMP_NUM_THREADS"),
    "leads_a_group": os.getpgid(0) == os.getpid(),
    "parent": os.getppid(),
    "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "ignores_children": signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN,
}
if "torch" in sys.modules:
    import numpy, random, ray, torch
    draws = random.random(), numpy.random.rand(), torch.rand(4), ray.NodeID.from_random()
    facts["draws"] = list(map(repr, draws))
print(json.dumps(facts), flush=True)
"""
# A fork cannot use CUDA if its parent has. A library might hide the exception, but not the exit.
NO_CUDA = """
import os, torch
for name in ("is_available", "device_count", "init", "_lazy_init"):
    setattr(torch.cuda, name, lambda: os._exit(1))
"""


class Node:
    """It stands in for a raylet: it starts workers, and owns their templates."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        self.owner = subprocess.Popen(["sleep", "600"])
        self.environment = os.environ | {"RAY_RAYLET_PID": str(self.owner.pid)}
        self.environment.pop("OMP_NUM_THREADS", None)
        (folder / "workers").mkdir()
        (folder / "workers" / "default_worker.py").write_text(REPORT)

    def run(self, template, *arguments, before=None, **variables):
        process = subprocess.Popen(
            [sys.executable, "-P", preload.__file__, "workers/default_worker.py", *arguments],
            cwd=self.folder,
            env=self.environment | {preload.VARIABLE: template} | variables,
            stdout=subprocess.PIPE,
            preexec_fn=before,
        )
        self.started.append(process)
        with process.stdout:
            return json.loads(process.stdout.readline())


@pytest.fixture
def node(tmp_path):
    yield (node := Node(tmp_path))
    for process in node.owner, *node.started:
        process.kill()
        process.wait()


def test_a_fork_is_like_the_process_that_asked_for_it(node):
    def differ():
        resource.setrlimit(resource.RLIMIT_NOFILE, (321, 321))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    first = node.run("ray", "one", RAY_JOB_ID="1")
    assert (first["modules"], first["argv"], first["job"]) == (["ray.serve"], ["one"], "1")
    assert (first["parent"], first["leads_a_group"]) == (node.started[0].pid, True)
    assert (first["omp"], first["ignores_children"]) == (None, False)
    changes = {"argv": ["two"], "job": None, "open_files": 321, "ignores_children": True}
    assert node.run("ray", "two", before=differ) == first | changes
    assert node.started[1].wait() == 0


def test_only_those_that_ask_get_torch_and_each_draws_its_own_numbers(node):
    one, other, light = node.run("torch"), node.run("torch"), node.run("ray")
    assert (one["modules"], light["modules"]) == (["ray.serve", "torch"], ["ray.serve"])
    assert one["parent"] == other["parent"]
    assert psutil.Process(one["parent"]).ppid() == light["parent"]
    assert [psutil.Process(each["parent"]).num_threads() for each in (one, light)] == [1, 1]
    assert not set(one["draws"]) & set(other["draws"])


def test_no_import_of_a_template_touches_cuda():
    imports = "".join(f"import {name}\n" for names in preload.TEMPLATES.values() for name in names)
    subprocess.run([sys.executable, "-c", NO_CUDA + imports], check=True)


def test_other_settings_get_another_template_and_off_gets_none(node):
    assert node.run("ray")["parent"] != node.run("ray", RAY_SERVE_LOG_TO_STDERR="0")["parent"]
    assert node.run("off")["modules"] == []


def test_changed_code_changes_the_fingerprint(tmp_path, monkeypatch):
    for folder in "engine", "site-packages":
        (tmp_path / folder).mkdir()
    (tmp_path / "engine" / "core.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    seen = {preload.fingerprint(1, str(tmp_path)) for _ in range(2)}
    for changed in "engine/core.py", "site-packages":
        os.utime(tmp_path / changed, (1, 1))
        seen.add(preload.fingerprint(1, str(tmp_path)))
    assert len(seen) == 3


def test_a_killed_template_is_replaced_and_a_template_ends_with_its_owner(node):
    node.run("ray")
    node.started[0].kill()
    node.started[0].wait()
    assert node.run("ray")["parent"] == node.started[1].pid
    template = psutil.Process(node.started[1].pid)
    node.owner.kill()
    wait_until(lambda: not living([template]))


def test_a_worker_starts_as_usual_if_the_templates_imports_fail(node):
    (node.folder / "ray.py").write_text("raise ImportError")
    assert node.run("ray", PYTHONPATH=str(node.folder))["modules"] == []


@pytest.mark.parametrize(
    ("context", "is_forked"),
    [
        ({}, True),
        ({"env_vars": {preload.VARIABLE: "off"}}, False),
        ({"env_vars": {preload.VARIABLE: "ray", "PATH": "${PATH}:/more"}}, False),
        ({"command_prefix": ["cd", "/tmp", "&&"]}, False),
        ({"py_executable": "another"}, False),
    ],
)
def test_the_pth_file_does_the_work_of_rays_setup_script_only_if_that_is_plain(
    node, context, is_forked
):
    context = {"env_vars": {preload.VARIABLE: "ray"}, "py_executable": sys.executable} | context
    argv = ["ray/workers/setup_worker.py", "workers/default_worker.py", "--node-id=1"]
    argv += [f"--serialized-runtime-env-context={json.dumps(context)}", "--language=PYTHON"]
    script = f"import sys; sys.argv = {argv}; sys.orig_argv = ['python', *sys.argv]\n"
    script += Path(ROOT, "rayloom.pth").read_text() + "print('null')"
    options = {"cwd": node.folder, "env": node.environment, "stdout": subprocess.PIPE}
    node.started.append(process := subprocess.Popen([sys.executable, "-c", script], **options))
    with process.stdout:
        facts = json.loads(process.stdout.readline())
    expected = (["ray.serve"], ["--node-id=1"]) if is_forked else None
    assert (facts and (facts["modules"], facts["argv"])) == expected
