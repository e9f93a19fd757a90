"""Starts Ray's workers as forks of a template, a process that has its imports done.

A worker would otherwise spend seconds on imports, and keep its own copy of them in memory.
docs/starting.md describes the templates. `rayloom.pth` runs this file by its path before each
worker starts, so it imports only the standard library, and little of that.
"""

import contextlib
import gc
import hashlib
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import struct
import sys
import time

# This names the template that a worker is forked from. If it is unset or "off", none is.
VARIABLE = "RAYLOOM_PRELOAD"
# This marks a worker as ours. A user's workers may inherit the variable above from Serve.
OURS_VARIABLE = "RAYLOOM_WORKER"
# Templates end with the process that this names, or else with their node's raylet.
OWNER_VARIABLE = "RAYLOOM_PRELOAD_OWNER"
# Each template is a fork of the one before it, and adds these modules. None may start a thread or
# initialise CUDA on import, since neither survives a fork.
TEMPLATES = {
    "ray": ("ray.serve", "deployments.engines.replica", "deployments.postprocess"),
    "torch": (
        "engine.core",
        "deployments.app",
        # Most of what one model's config imports is needed by every other's too.
        "transformers.models.llama.configuration_llama",
    ),
}
# An engine's libraries read these when they load, which may be in a template.
LIBRARY_SETTINGS = {
    # Its threads would spin for milliseconds after each operation, on cores that our kernels need.
    "GOMP_SPINCOUNT": "2000",
    # Two caches keep a kernel for each shape that a transformers class multiplies, and would grow
    # past 300 MiB.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
    # transformers would draw its bars into the log.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_TEMPLATE_SETTINGS = {
    # Ray sets this too before an actor imports anything. NumPy would start a thread for each core.
    "OMP_NUM_THREADS": "1",
    # Serve imports pandas if there is one, and with it Arrow, whose allocator would start a thread.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    # With this, a library that asks on import whether there is a GPU does not initialise CUDA.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
# These differ between the processes of one node, and no import depends on them.
_VOLATILE_VARIABLES = {
    *(VARIABLE, OURS_VARIABLE, "SHLVL", "PWD", "_", "SPT_NOENV"),
    *("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_CLIENT_MODE", "RAY_LD_PRELOAD_ON_WORKERS"),
}
_OWN_IMPORTS = runpy.run_path(os.path.join(os.path.dirname(__file__), "own_imports.py"))
# The raylet gives up on a worker that has not started after 60 s.
_PATIENCE_S = 20
_IDLE_LIFETIME_S = 3600
_STDIO = [0, 1, 2]


def runtime_env(template: str) -> dict[str, dict[str, str]]:
    """Ray's option for an actor that is to be forked from this template."""
    template = "off" if os.environ.get(VARIABLE) == "off" else template
    return {"env_vars": {VARIABLE: template, OURS_VARIABLE: "1"}}


def fork_from_template(name: str, modules: tuple[str, ...], owner: int) -> None:
    """Returns in a fork of the named template, which has this one's arguments, variables and stdio.

    The calling process ends, unless there is no such template yet: then it becomes the template.
    If the template fails or does not answer, the caller goes on without the modules.
    """
    address = f"\0rayloom-{name}"  # An abstract socket leaves no file behind.
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError:
            pass  # Another process is the template.
        else:
            listener.listen(socket.SOMAXCONN)
            # The parent stays, so that Ray's workers remain descendants of whoever started it.
            if os.fork():
                _take_over(_serve_forks(listener, modules, owner))
                return
            os.setpgid(0, 0)
    with contextlib.suppress(OSError):
        _hand_over(address)


def _hand_over(address: str) -> None:
    """Ends this process once a fork has taken its place."""
    state = {
        "argv": sys.argv,
        "environment": dict(os.environ),
        "most_open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "blocked_signals": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "ignores_children": signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN,
    }
    with socket.socket(socket.AF_UNIX) as template:
        template.settimeout(_PATIENCE_S)
        template.connect(address)
        if _is_same_user(template):
            socket.send_fds(template, [b"\0"], _STDIO)
            template.sendall(json.dumps(state).encode() + b"\n")
            if template.recv(1):
                os._exit(0)


def _take_over(caller: socket.socket) -> None:
    try:
        with caller, caller.makefile("rb") as incoming:
            descriptors = socket.recv_fds(caller, 1, len(_STDIO))[1]
            state = json.loads(incoming.readline())
            caller.sendall(b"\0")
    except (OSError, ValueError):
        os._exit(0)  # The caller has died, or has gone on by itself.
    # When a worker ends, the raylet kills its whole process group.
    os.setpgid(0, 0)
    for descriptor, standard in zip(descriptors, _STDIO, strict=True):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    sys.argv = state["argv"]
    # Only what differs is written, as Ray finds a process's title by its first variable's address.
    for name in os.environ.keys() - state["environment"].keys():
        del os.environ[name]
    os.environ.update(state["environment"].items() - os.environ.items())
    # `ray.init` raises this limit, and a template may be older than that.
    resource.setrlimit(resource.RLIMIT_NOFILE, state["most_open_files"])
    signal.pthread_sigmask(signal.SIG_SETMASK, state["blocked_signals"])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN if state["ignores_children"] else signal.SIG_DFL)
    # Python reseeds its own generator after a fork, but these libraries do not.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _serve_forks(listener: socket.socket, modules: tuple[str, ...], owner: int) -> socket.socket:
    """Returns only in a fork, with the connection of the process that it is to replace."""
    # Whoever started the first caller may be waiting for its input to be closed.
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.environ.update(
        (LIBRARY_SETTINGS | _TEMPLATE_SETTINGS | os.environ).items() - os.environ.items()
    )
    # A collection writes to every object, and so would copy the pages that the forks share.
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    # Nobody waits for a fork, so this keeps them from becoming zombies.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    needed_at = time.monotonic()
    # A process loses this link when it ends, even if its parent has not yet waited for it.
    while os.path.exists(f"/proc/{owner}/exe") and time.monotonic() < needed_at + _IDLE_LIFETIME_S:
        if select.select([listener], [], [], 1)[0]:
            caller, _ = listener.accept()
            if _is_same_user(caller) and os.fork() == 0:
                return caller
            caller.close()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)  # This raises if no fork is alive.
            needed_at = time.monotonic()
    os._exit(0)


def _is_same_user(connection: socket.socket) -> bool:
    """Any user can bind an abstract socket, or connect to one."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _pid, user, _group = struct.unpack("iII", credentials)
    return bool(user == os.geteuid())


def fingerprint(owner: int, root: str) -> str:
    """A digest of all that imports depend on, so that no fork has old code or other settings."""
    files = [folder for folder in sys.path if folder.endswith("-packages")]
    for package in (*_OWN_IMPORTS["PACKAGES"], "rayloom"):
        for folder, _, names in os.walk(os.path.join(root, package)):
            files += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    times = sorted((file, os.stat(file).st_mtime_ns) for file in files if os.path.exists(file))
    variables = sorted(item for item in os.environ.items() if item[0] not in _VOLATILE_VARIABLES)
    facts = owner, sys.executable, os.getcwd(), variables, times
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _run_script() -> None:
    """Does what `python SCRIPT ...` would, in a fork of the template that the variable names."""
    del sys.argv[0]
    _OWN_IMPORTS["claim"]()
    if sys.platform == "linux" and os.environ.get(VARIABLE) in TEMPLATES:
        owner = int(os.environ.get(OWNER_VARIABLE) or os.environ["RAY_RAYLET_PID"])
        digest = fingerprint(owner, root=_OWN_IMPORTS["ROOT"])
        for template, modules in TEMPLATES.items():
            fork_from_template(f"{template}-{digest}", modules, owner)
            # From here on, the variable is that of whichever process has asked for this fork.
            if template == os.environ[VARIABLE]:
                break
    # No other code asks for the template with torch.
    if OURS_VARIABLE not in os.environ and os.environ.get(VARIABLE) != "torch":
        _OWN_IMPORTS["release"]()
    runpy.run_path(sys.argv[0], run_name="__main__")


def _restart_worker() -> None:
    """Has Python run this file in place of Ray's worker, since `site` must finish before a fork."""
    command, environment = sys.argv, dict(os.environ)
    if command[0].endswith("/setup_worker.py"):
        # That script imports Ray to apply a runtime_env, and then starts the worker with the other
        # arguments. If there are only plain variables to set, doing so here saves the import.
        flags = dict(word.partition("=")[::2] for word in command)
        context = json.loads(flags.get("--serialized-runtime-env-context", "{}"))
        variables = context.pop("env_vars", {})
        is_plain = context.pop("py_executable", None) == sys.executable and not any(
            context.values()
        )
        if not is_plain or flags["--language"] != "PYTHON" or "$" in "".join(variables.values()):
            return
        own_flags = "--serialized-runtime-env-context=", "--language="
        command = [word for word in command[1:] if not word.startswith(own_flags)]
        environment |= variables
    if OURS_VARIABLE in os.environ:
        _OWN_IMPORTS["claim"]()
    if sys.platform == "linux" and environment.get(VARIABLE) in TEMPLATES:
        options = sys.orig_argv[1 : -len(sys.argv)]
        os.execve(sys.executable, [sys.executable, *options, "-P", __file__, *command], environment)


if __name__ == "__main__":
    _run_script()
elif __name__ == "ray worker":
    _restart_worker()
