import logging
from contextlib import nullcontext

import pytest
import torch

from engine.execution.outputs.pending import PendingResult
from engine.kernels.reference.backend import TorchKernels
from engine.kernels.reference.verification import Verdict
from harness.engine.driving import capture_stand_in_graphs, start


@pytest.fixture(params=["in step", "running ahead", "padded as for graphs"])
def engine_of(request, tiny_llama, monkeypatch):
    """The last two take the host's side of the GPU path, with the CPU's kernels."""
    if request.param != "in step":
        monkeypatch.setattr(PendingResult, "ready", lambda _: False)

    def make(**settings):
        engine = start(tiny_llama.name, **{"max_num_beams": 80} | settings)
        if request.param == "padded as for graphs":
            capture_stand_in_graphs(engine)
        return engine

    return make


@pytest.fixture
def card(request):
    """The interpreter stands in for sm_90, or for the capability that a test gives indirectly."""
    interpreter = pytest.importorskip("tests.interpreter")
    capability = getattr(request, "param", 90)
    with nullcontext() if torch.cuda.is_available() else interpreter.as_card(capability):
        yield


@pytest.fixture
def like_a_gpu(card, monkeypatch):
    """Engines on the CPU choose their kernels as a GPU's do, and interpret those of Triton."""
    monkeypatch.setattr("engine.execution.startup.runner.first_kernels", TorchKernels)


@pytest.fixture
def triton_unchecked(like_a_gpu, monkeypatch):
    """Every Triton kernel is adopted, so that no reference can stand in for one that is wrong."""
    monkeypatch.setattr(
        "engine.execution.startup.kernels.verify_kernel", lambda *_: Verdict(True, "")
    )


@pytest.fixture
def caplog(caplog):
    """Only warnings, unless a test asks for the lines that tell of a start's progress too."""
    caplog.set_level(logging.WARNING, "rayloom")
    return caplog
