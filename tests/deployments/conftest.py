import pytest

from engine.execution.outputs.pending import PendingResult
from harness.engine.driving import capture_stand_in_graphs
from tests.pipeline import Pipeline


@pytest.fixture(scope="session")
def pipeline(small_model):
    return Pipeline(small_model.name)


@pytest.fixture(params=["in step", "as on a GPU"])
def cramped(request, small_model, monkeypatch):
    """Small chunks, and so few blocks that a crowd is preempted."""
    settings = {"max_num_batched_tokens": 13, "num_gpu_blocks_override": 128, "max_num_beams": 64}
    pipeline = Pipeline(small_model.name, **settings)
    if request.param == "as on a GPU":
        monkeypatch.setattr(PendingResult, "ready", lambda _: False)
        capture_stand_in_graphs(pipeline.engine)
    return pipeline
