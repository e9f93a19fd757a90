import os
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests import models, vision

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def smollm():
    return models.Reference(models.SMOLLM)


@pytest.fixture(scope="session")
def tiny_vision_models(tmp_path_factory):
    return cache(lambda family: vision.save_tiny_vision(tmp_path_factory.mktemp(family), family))


@pytest.fixture(params=["idefics3", "llava", "gemma3"])
def tiny_vision(request, tiny_vision_models):
    return tiny_vision_models(request.param)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return models.save_servable(tmp_path_factory.mktemp("small"))
