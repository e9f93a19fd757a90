"""Runs a user's program of the `rayloom` package, in a folder that has modules of our names."""

import contextlib
import shutil
import sys

import psutil

from deployments.own_imports import PACKAGES
from harness.serving.server import Server, wait_until


class Program(Server):
    """Any Ray that it starts is as isolated as a server's."""

    def start(self, file, *arguments, python=(sys.executable,)):
        (folder := self.home / "project").mkdir(exist_ok=True)
        for name in PACKAGES:
            (folder / f"{name}.py").write_text("IS_THE_USERS = True\n")
        self.use_own_ports()
        self.environment["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"] = str(2**30)
        self.launch(*python, shutil.copy(file, folder), *map(str, arguments), cwd=folder)

    def wait_for(self, text, seconds=400):
        wait_until(lambda: text in self.log or self.process.poll() is not None, seconds)
        assert text in self.log

    def finish(self, seconds=500):
        """Its output. It must have left nothing running."""
        assert self.process.wait(seconds) == 0
        wait_until(lambda: not self.leftovers(), 20)
        return self.log

    def leftovers(self):
        """The processes that it has started, even those that are orphans now."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                # Ray's workers write their titles over their environment, but keep their log open.
                marks = (
                    process.environ().get("RAY_TMPDIR", ""),
                    *(one.path for one in process.open_files()),
                )
                if any(mark.startswith(str(self.home)) for mark in marks):
                    found.append(process)
        return found
