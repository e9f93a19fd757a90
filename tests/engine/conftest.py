import pytest

from engine.execution.outputs.pending import PendingResult
from tests.engine.driving import capture_stand_in_graphs, start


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
