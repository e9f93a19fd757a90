"""Has a process of ours import our folders, whatever comes first on its path.

Ray puts a user's folder there, which may have an `engine.py` or a `deployments/` of its own. So
others run this file by its path, and it imports only the standard library. As a script, it runs the
module of ours that its argument names.
"""

import os
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder

PACKAGES = "bench", "deployments", "engine", "postprocess", "preprocess"
ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class RayloomFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [ROOT]) if name in PACKAGES else None


def claim() -> None:
    sys.meta_path[:] = RayloomFinder(), *_other_finders()


def release() -> None:
    """Forgets our modules, so that their names mean what the path says again."""
    sys.meta_path[:] = _other_finders()
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]


def _other_finders() -> list:
    # Each run of this file makes a class of its own.
    return [one for one in sys.meta_path if type(one).__name__ != RayloomFinder.__name__]


if __name__ == "__main__":
    claim()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
