import subprocess
import sys

from deployments.own_imports import PACKAGES, ROOT


def run(program, folder):
    """The folder has a module of each of our names, and comes first on the path."""
    for name in PACKAGES:
        (folder / f"{name}.py").write_text("IS_THE_USERS = True")
    program = f"import sys; sys.path.insert(1, {ROOT!r})\n{program}"
    return subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True).split()


def test_the_package_imports_nothing_heavy_and_none_of_our_other_folders(tmp_path):
    modules = run("import rayloom; print(*sys.modules)", tmp_path)
    heavy = {"torch", "transformers", "ray", "numpy", "aiohttp", "pyarrow", "pydantic"}
    assert not {*heavy, *PACKAGES} & set(modules)


def test_a_process_of_ours_gets_our_folders_until_it_lets_go_of_them(tmp_path):
    program = f"""
import runpy
own = runpy.run_path({ROOT!r} + "/deployments/own_imports.py")
for step in "claim", "release":
    own[step]()
    print(*{{hasattr(__import__(name), "IS_THE_USERS") for name in own["PACKAGES"]}})
"""
    assert run(program, tmp_path) == ["False", "True"]
