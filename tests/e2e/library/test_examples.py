"""The examples as they are written, beside a user's own `engine.py` and `preprocess.py`."""

import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from harness.serving.programs import Program
from harness.serving.server import ROOT

EXAMPLES = ROOT / "examples" / "python"
OUTPUTS = {
    "script.py": ["The capital of France is Paris", "The opposite of hot is cold"],
    "retrieval.py": ["in the attic"],
    "dataset.py": ["France: Paris", "Spain: Madrid", "Japan: Tokyo"],
}


def check(example, python=sys.executable):
    with Program() as program:
        if python != sys.executable:
            program.environment.pop("PYTHONPATH", None)
        program.start(EXAMPLES / example, python=[python])
        output = program.finish()
    assert [line for line in OUTPUTS[example] if line not in output] == []


def test_the_readme_opens_with_the_script_and_each_example_has_a_test():
    first_screen = "\n".join((ROOT / "README.md").read_text().splitlines()[:24])
    [script] = re.findall(r"```python\n(.*?)```", first_screen, re.DOTALL)
    assert (EXAMPLES / "script.py").read_text().endswith(script)
    assert {file.name for file in EXAMPLES.glob("*.py")} == OUTPUTS.keys()


def test_the_script():
    check("script.py")


@pytest.fixture(scope="module", params=["wheel", "git"])
def python(request, tmp_path_factory):
    """It is of an environment that has Rayloom installed, and borrows only its dependencies."""
    folder = tmp_path_factory.mktemp(request.param)
    source, pip = folder / "source", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if request.param == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, source], check=True)
        [package] = folder.glob("*.whl")
    else:
        git = "git init -q && git add . && git -c user.name=a -c user.email=a@b.test commit -qm a"
        subprocess.run(git, shell=True, cwd=source, check=True)
        package = f"git+file://{source}"
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv" / "bin" / "python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", package], check=True)
    [site] = folder.glob("venv/lib/*/site-packages")
    borrowed = Path(pytest.__file__).parents[1], Path(torch.__file__).parents[1]
    (site / "borrowed.pth").write_text("\n".join(map(str, borrowed)))
    shutil.rmtree(source)
    return python


@pytest.mark.long
@pytest.mark.parametrize("example", OUTPUTS)
def test_an_example_from_an_install(python, example):
    check(example, python)
