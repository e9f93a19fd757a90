import gc
import os
import shutil
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

# Ray runs its workers at a low priority, at which a test server starves on a busy machine.
os.environ.setdefault("RAY_worker_niceness", "0")

# Triton reads this when it is imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from tests import interpreter

        interpreter.install()

from harness.models import text, vision
from tests import families

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Or the collector walks through all of torch and transformers again and again.
    gc.freeze()


def pytest_sessionfinish():
    # Triton reports a leak if its objects are never collected.
    gc.unfreeze()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return text.save_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    return cache(lambda name: families.save_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def smollm():
    return text.Reference(text.SMOLLM)


@pytest.fixture(scope="session")
def tiny_vision_models(tmp_path_factory):
    return cache(lambda family: vision.save_tiny_vision(tmp_path_factory.mktemp(family), family))


@pytest.fixture(
    params=[
        *families.SEEING,
        *(pytest.param(one, marks=pytest.mark.long) for one in families.ALSO_SEEING),
    ]
)
def tiny_vision(request, tiny_vision_models):
    return tiny_vision_models(request.param)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return text.save_servable(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def retrained_model(small_model, tmp_path_factory):
    """`small_model` with other weights."""
    folder = shutil.copytree(small_model.name, tmp_path_factory.mktemp("retrained") / "model")
    text.save_shaken(text.Reference(folder).model, folder)
    return text.Reference(folder)


@pytest.fixture(scope="session")
def broken_model(small_model, tmp_path_factory):
    """Only its weights are damaged, so the app can be built and its engine cannot start."""
    folder = shutil.copytree(small_model.name, tmp_path_factory.mktemp("broken") / "model")
    for file in folder.glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:100])
    return str(folder)
